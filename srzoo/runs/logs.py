"""Reading a run's JSON-lines log. `events` writes it, and is slow to import."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

METRICS_FILENAME = "metrics.jsonl"


def read_rows(path: Path) -> Iterator[tuple[dict[str, float], int]]:
    """Yield each complete row in `path`, with its end offset. A kill may leave a partial one."""
    end = 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        end += len(line)
        with contextlib.suppress(ValueError):
            if line.endswith(b"\n"):
                yield json.loads(line), end


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    """Return the logged rows of the run in `workdir`, each with its `step`."""
    return [row for row, _ in read_rows(workdir / METRICS_FILENAME)]
