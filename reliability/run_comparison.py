"""Starting `train.py` as a subprocess, and comparing the outputs of two runs."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import srzoo
from srzoo.runs.events import read_events
from srzoo.runs.logs import METRICS_FILENAME, read_metrics

REPOSITORY_ROOT = Path(__file__).parent.parent


def start_script(script: str, flags: Sequence[object], **popen_options: Any) -> subprocess.Popen:
    """Start the top-level `script` with `flags`, passing `popen_options` to `Popen`."""
    command = [sys.executable, REPOSITORY_ROOT / script, *map(str, flags)]
    return subprocess.Popen(command, **popen_options)


def get_last_logged_step(workdir: Path) -> int:
    """Return the highest step in the metrics of the run in `workdir`, or 0."""
    return int(max((row["step"] for row in read_metrics(workdir)), default=0))


def read_tensorboard_events(workdir: Path) -> list[Any]:
    """Return the TensorBoard events of `workdir` that hold a value, in write order."""
    paths = sorted(workdir.glob("tensorboard/*"))
    return [event for path in paths for event, _ in read_events(path) if event.summary.value]


def find_run_differences(first: Path, second: Path) -> list[str]:
    """Name the outputs that are not bit-identical in the run directories `first` and `second`."""

    def read_checkpoint(workdir: Path, step: Any) -> list[Any]:
        model = srzoo.load(workdir, step)
        return [model.card, *map(np.ndarray.tobytes, jax.tree.leaves(model.params))]

    def read_summaries(workdir: Path) -> list[Any]:
        return [(event.step, event.summary) for event in read_tensorboard_events(workdir)]

    readers = {
        "the final weights": lambda workdir: read_checkpoint(workdir, "latest"),
        "the best weights": lambda workdir: read_checkpoint(workdir, "best"),
        METRICS_FILENAME: lambda workdir: (workdir / METRICS_FILENAME).read_bytes(),
        "the TensorBoard events": read_summaries,
    }
    return [name for name, read in readers.items() if read(first) != read(second)]
