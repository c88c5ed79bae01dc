import pytest

from srzoo.runtime.tiling import plan_tiles, split_axis


@pytest.mark.parametrize("halo", [1, 7, 300])
@pytest.mark.parametrize("length", [1, 257, 271, 1009, 4099])
@pytest.mark.parametrize("shard_count", [None, 3])
def test_tiling_covers_axis_once_with_halo_inside_slice(length, halo, shard_count):
    if shard_count and length > 4 * halo * shard_count:
        size, ranges = split_axis(length, halo, shard_count)
    else:
        size, ranges = plan_tiles((1, length, 900), halo, 1, 2)[0]
    kept_indices = [index for tile in ranges for index in range(tile.keep_start, tile.keep_stop)]
    assert kept_indices == list(range(length))
    for start, keep_start, keep_stop in ranges:
        assert 0 <= start <= max(0, keep_start - halo)
        assert min(length, keep_stop + halo) <= start + size <= length


@pytest.mark.parametrize(("worker_count", "expected"), [(1, 9), (2, 12), (3, 9)])
def test_plan_tiles_balances_large_slice_between_workers(worker_count, expected):
    rows, columns = plan_tiles((1, 1100, 1100), 22, 1, worker_count)
    assert len(rows.ranges) * len(columns.ranges) == expected
