import dataclasses

import numpy as np
import pytest

from srzoo.errors import SrzooError
from srzoo.estimation.slice_axis import infer_slice_axis
from srzoo.io.reading import to_scan


def make_scan(shape, spacing, declared_axis=None):
    scan = to_scan(np.zeros(shape, np.float32), axis=2, spacing=spacing)
    return dataclasses.replace(scan, declared_axis=declared_axis)


@pytest.mark.parametrize(
    ("shape", "spacing", "expected"),
    [
        ((4, 20, 20), (1, 1, 1.5), (0, "much the shortest")),
        ((4, 20, 20), (1, 1, 5), (2, "whose spacing differs")),
        ((4, 1, 4), (1, 1, 1), (1, "much the shortest")),
        ((9, 9, 9), (1, 0.5, 1.005), (1, "whose spacing differs")),
        ((9, 9, 9), (3, 1, 2), (0, "the coarsest")),
        ((9, 9, 9), (1, 1.005, 1), (2, "the third")),
        ((9, 9), (1, 1), (2, "a single slice")),
    ],
)
def test_infer_slice_axis_from_grid(shape, spacing, expected):
    assert infer_slice_axis(make_scan(shape, spacing)) == expected


def test_infer_slice_axis_ranks_request_then_coarsest_then_header():
    scan = make_scan((9, 9, 9), (5, 1, 1), declared_axis=2)
    assert infer_slice_axis(scan) == (2, "as the header says")
    assert infer_slice_axis(scan, prefer_coarsest=True) == (0, "the coarsest")
    assert infer_slice_axis(scan, 1, prefer_coarsest=True) == (1, "as asked")


@pytest.mark.parametrize(("shape", "axis"), [((9, 9), 0), ((9, 9, 9), 3)])
def test_infer_slice_axis_rejects_invalid_request(shape, axis):
    with pytest.raises(SrzooError, match="slice axis"):
        infer_slice_axis(make_scan(shape, [1] * len(shape)), axis)
