"""Partitioning the training cases into shards that fit on a device, and prefetching the next."""

import math
import random
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jax.sharding import NamedSharding

from srzoo.datasets.case import Case
from srzoo.errors import SrzooError
from srzoo.parallel import map_threaded
from srzoo.progress import Progress, no_progress, track_progress
from srzoo.runs.distributed import replicate
from srzoo.training.sampling import DeviceBuffer, PatchSampler


class WeightedCases(NamedTuple):
    """A dataset's training cases, and its relative weight in each batch."""

    cases: Sequence[Case]
    weight: float


class Shards:
    """Builds the device buffer for any step, from one shard of each dataset.

    A buffer is a function of the seed and the step alone, so resuming needs no state for it. All
    buffers have the same shapes, so the training step compiles once.
    """

    def __init__(
        self, datasets: Sequence[WeightedCases], sampler: PatchSampler, budget_bytes: float
    ) -> None:
        """Partition `datasets` so that a buffer in `sampler`'s layout fits in `budget_bytes`."""
        self._sampler, self._datasets, recipe = sampler, datasets, sampler.recipe

        # Small datasets are stored whole, and the large ones share the remaining rows.
        row_counts = [sum(map(self._count_rows, dataset.cases)) for dataset in datasets]
        free_rows = min(budget_bytes / (4 * sampler.column_count), 2**30)
        self._shards: list[list[list[Case]]] = [[] for _ in datasets]
        for rank, index in enumerate(np.argsort(row_counts, kind="stable")):
            max_rows = min(row_counts[index], free_rows / (len(datasets) - rank))
            self._shards[index] = self._partition_cases(datasets[index].cases, max_rows)
            free_rows -= max_rows

        self._row_count, self._image_count = (
            sum(max(sum(map(count, shard)) for shard in shards) for shards in self._shards)
            for count in (self._count_rows, self._count_images)
        )
        self.shard_count = max(map(len, self._shards))
        self.step_count = self.steps_per_buffer = recipe.steps
        if self.shard_count > 1 or sampler.needs_resampling:
            epoch_steps = max(self._row_count // (recipe.batch_size * recipe.patch_size**2), 100)
            epoch_steps *= sampler.epochs_per_buffer
            self.steps_per_buffer = max(1, min(epoch_steps, recipe.steps // self.shard_count))

    def _count_images(self, case: Case) -> int:
        return self._sampler.get_layout(case.metadata)[0]

    def _count_rows(self, case: Case) -> int:
        return math.prod(self._sampler.get_layout(case.metadata))

    def _partition_cases(self, cases: Sequence[Case], max_rows: float) -> list[list[Case]]:
        """Return the fewest balanced shards of at most `max_rows`. A larger case is not split."""
        # Sorted by fingerprint, so that renaming files changes nothing.
        ordered = sorted(cases, key=lambda case: case.metadata.fingerprint)
        random.Random(self._sampler.recipe.seed).shuffle(ordered)
        ordered.sort(key=self._count_rows, reverse=True)
        row_counts = list(map(self._count_rows, ordered))
        shard_count = min(math.ceil(sum(row_counts) / max_rows), len(ordered))
        while True:
            shards: list[list[Case]] = [[] for _ in range(shard_count)]
            shard_rows = np.zeros(shard_count)
            for case, row_count in zip(ordered, row_counts, strict=True):
                shards[smallest := int(shard_rows.argmin())].append(case)
                shard_rows[smallest] += row_count
            if shard_rows.max() <= max(max_rows, row_counts[0]):
                return shards
            shard_count += 1

    def build_buffer(self, index: int, progress: Progress = no_progress) -> DeviceBuffer:
        """Build the buffer for the steps from `index * steps_per_buffer`, reporting `progress`."""
        sampler, seed = self._sampler, self._sampler.recipe.seed
        cases: list[Case] = []
        probabilities: list[float] = []
        for shards, dataset in zip(self._shards, self._datasets, strict=True):
            cases += (shard := shards[index % len(shards)])
            case_weights = [sampler.get_sampling_weight(case.metadata) for case in shard]
            weights = np.repeat(case_weights, list(map(self._count_images, shard)))
            probabilities += list(dataset.weight * weights / weights.sum())
        rows = _allocate_aligned(self._row_count, sampler.column_count)
        case_rows = np.split(rows, np.cumsum(list(map(self._count_rows, cases))))

        def write_case(case_index: int) -> tuple[int, ...]:
            case_data = (case := cases[case_index]).read()
            if case_data.get_shape(sampler.degradation_config.preprocessing) != case.metadata.shape:
                raise SrzooError(f"{case.name} has changed since the run started. Restore it.")
            rng = np.random.default_rng([seed, index, int(case.metadata.fingerprint, 16)])
            return sampler.write_case(case_data, case_rows[case_index], rng)

        results = map_threaded(write_case, range(len(cases)))
        shapes = list(track_progress(results, "Degrading", len(cases), progress))
        image_counts, image_rows = np.transpose([sampler.get_layout(c.metadata) for c in cases])
        image_rows, cumulative = np.repeat(image_rows, image_counts), np.cumsum(probabilities)
        padding = (0, self._image_count - len(image_rows))
        return DeviceBuffer(
            rows,
            np.pad(np.cumsum(image_rows) - image_rows, padding, "edge").astype(np.int32),
            np.pad(np.repeat(shapes, image_counts, 0), (padding, (0, 0)), "edge").astype(np.int32),
            np.pad(cumulative / cumulative[-1], padding, "edge").astype(np.float32),
            sampler.sample_operators(np.random.default_rng([seed, index])),
        )


def _allocate_aligned(row_count: int, column_count: int) -> np.ndarray:
    """Allocate float32 zeros on a 64-byte boundary, which JAX's CPU devices share uncopied."""
    flat = np.zeros(row_count * column_count + 16, np.float32)
    start = -flat.ctypes.data % 64 // 4
    return flat[start : start + row_count * column_count].reshape(row_count, column_count)


class Prefetcher:
    """Keeps the current buffer on the devices, and builds the next one in a background thread.

    At most those two buffers are in memory.
    """

    def __init__(self, shards: Shards, sharding: NamedSharding, progress: Progress) -> None:
        """Copy the buffers of `shards` to `sharding`. Only the first one reports `progress`."""
        self._shards, self._sharding, self._progress = shards, sharding, progress
        self._executor = ThreadPoolExecutor(1)
        self._future: Future[DeviceBuffer] | None = None
        self._is_closed = False
        self.buffer: DeviceBuffer | None = None
        self.end_step = 0
        """The first step for which `buffer` is no longer valid."""

    def advance_to(self, step: int) -> None:
        """Load the buffer for `step`. Steps must increase, and must not skip a whole buffer."""
        if step < self.end_step:
            return
        shards, self.buffer, index = self._shards, None, step // self._shards.steps_per_buffer
        built = (
            self._future.result() if self._future else shards.build_buffer(index, self._progress)
        )
        self.buffer = replicate(built, self._sharding)
        self.end_step = min((index + 1) * shards.steps_per_buffer, shards.step_count)
        if self.end_step < shards.step_count:
            self._future = self._executor.submit(shards.build_buffer, index + 1, self._check_open)

    def close(self) -> None:
        """Cancel the buffer that is being built, and wait for its thread."""
        self._is_closed = True
        self._executor.shutdown()

    def _check_open(self, task: str, done: int, total: int, detail: str = "") -> None:
        """A `Progress` callback that cancels the background thread after `close`."""
        if self._is_closed:
            raise CancelledError
