"""Log messages, progress and tables, on a terminal or in a cluster's log file."""

import datetime
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import box
from rich import progress as rich_progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from srzoo.progress import Progress

# File names are text, never markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
if not console.is_terminal:
    console.width = 200  # A log file has no right margin at which to wrap a table.

LOG_INTERVAL_SECONDS = 10
"""The minimum time between two progress lines, when the output is not a terminal."""


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(
            record.getMessage(), style="yellow" if record.levelno > logging.INFO else None
        )


class _ProgressDisplay:
    """A progress bar for each running task or, without a terminal, a periodic log line."""

    def __init__(self) -> None:
        self.bars = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TimeRemainingColumn(),
            rich_progress.TextColumn("left  {task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=300,
            disable=not console.is_terminal,
        )
        self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS

    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Files that are converted concurrently are counted by the main thread.
        bars = {bar.description: bar for bar in self.bars.tasks}
        task_id = (
            bars[task].id
            if task in bars
            else self.bars.add_task(task, total=total, completed=done, detail=detail)
        )
        self.bars.update(task_id, completed=done, total=total, detail=detail)
        if done >= total:
            self.bars.remove_task(task_id)
        elif not console.is_terminal and time.monotonic() > self._next_log_time:
            self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            seconds = bars[task].time_remaining if task in bars else None
            remaining = "" if seconds is None else f"{datetime.timedelta(seconds=seconds)} left"
            console.print(", ".join(filter(None, [f"{task}: {done}/{total}", detail, remaining])))


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Print the `srzoo` logger's messages within the block, and yield a progress callback."""
    logger, handler, display = logging.getLogger("srzoo"), _ConsoleHandler(), _ProgressDisplay()
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        with display.bars if console.is_terminal else nullcontext():
            yield display
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int
) -> None:
    """Print `rows` under `headers`: the first `text_column_count` columns left, the rest right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            header, justify="left" if index < text_column_count else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(table, soft_wrap=False)
