"""Writing a run's metrics, both as TensorBoard events and as JSON lines.

tensorboardX's SummaryWriter writes from a thread, so a kill loses its queue, and its errors never
reach the run. Its RecordWriter, used here, writes synchronously.
"""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from srzoo.atomic_io import append_bytes, guard_write
from srzoo.runs.logs import METRICS_FILENAME, read_rows

SYNC_SECONDS = 5
"""The longest that an open TensorBoard lags. A run also syncs before each checkpoint."""


def read_events(path: Path) -> Iterator[tuple[Event, int]]:
    """Yield each complete event in `path`, with its end offset. tensorboardX has no reader."""
    content, start = path.read_bytes(), 0
    while size := int.from_bytes(content[start : start + 8], "little"):
        if (end := start + 16 + size) > len(content):
            return
        try:
            yield Event.FromString(content[start + 12 : end - 4]), end
        except DecodeError:
            return
        start = end


class MetricWriter:
    """Appends to a run's JSON-lines log, and to a new event file."""

    def __init__(self, workdir: Path, step: int, is_validated: bool, baseline: str) -> None:
        """Open the logs in `workdir`, and truncate them to the checkpoint of `step`.

        The validation entries of `step`, which compare with the method `baseline`, are kept only
        if the checkpoint `is_validated`.
        """
        self._rows_path, self._image_tag = workdir / METRICS_FILENAME, f"{baseline}_model_truth"
        self._events_path = workdir.absolute() / f"tensorboard/events.out.tfevents.{time.time_ns()}"
        self._sync_time = -math.inf
        validation_tags = {"validation_psnr", f"{baseline}_psnr", self._image_tag}
        self._truncate_logs(step, set() if is_validated else validation_tags)
        with guard_write(self._events_path):
            self._records = RecordWriter(str(self._events_path))
        # A new file with a start event makes an open TensorBoard drop all entries after `step`.
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=step + 1, session_log={"status": "START"})

    def write_scalars(self, step: int, **values: float) -> None:
        """Write one row of `values` at `step`."""
        append_bytes(self._rows_path, json.dumps({"step": step, **values}).encode() + b"\n")
        for tag, value in values.items():
            self._write_event(step=step, summary=summary.scalar(tag, value))

    def write_comparison(self, step: int, images: Iterable[np.ndarray]) -> None:
        """Write `images` side by side at `step`: the baseline's, the model's and the ground truth.

        The ground truth sets the display range.
        """
        *others, last = (np.nan_to_num(image.astype(np.float32)) for image in images)
        row = ((np.hstack([*others, last]) - last.min()) / (np.ptp(last) or 1)).clip(0, 1)
        self._write_event(
            step=step, summary=summary.image(self._image_tag, row, 1, "HWC"[: row.ndim])
        )

    def sync(self) -> None:
        """Wait until the logs are on the disk, so that no checkpoint is ahead of them."""
        append_bytes(self._rows_path, b"", sync=True)
        self._flush_events()

    def close(self) -> None:
        with guard_write(self._events_path):
            self._records.close()

    def _truncate_logs(self, last_step: int, unsaved_tags: set[str]) -> None:
        """Drop the entries after `last_step`, and those of that step that have `unsaved_tags`."""

        def is_retained(step: float, tags: Iterable[str]) -> bool:
            return step < last_step or (step == last_step and unsaved_tags.isdisjoint(tags))

        if self._rows_path.exists():
            ends = [end for row, end in read_rows(self._rows_path) if is_retained(row["step"], row)]
            os.truncate(self._rows_path, max(ends, default=0))
        for path in self._events_path.parent.glob("events.out.tfevents.*"):
            if ends := [
                end
                for event, end in read_events(path)
                if event.summary.value
                and is_retained(event.step, (value.tag for value in event.summary.value))
            ]:
                os.truncate(path, ends[-1])
            else:
                path.unlink()

    def _write_event(self, **fields: Any) -> None:
        with guard_write(self._events_path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        if time.monotonic() - self._sync_time > SYNC_SECONDS:
            self._flush_events()

    def _flush_events(self) -> None:
        self._sync_time = time.monotonic()
        with guard_write(self._events_path):
            self._records.flush()
