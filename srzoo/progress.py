"""Progress callbacks, and formatting for the messages that go to the `srzoo` logger."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol


class Progress(Protocol):
    """A callback that is told that `done` of `total` units of `task` are complete."""

    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None: ...


def no_progress(task: str, done: int, total: int, detail: str = "") -> None:
    """Ignore a progress report. This is the default for a `Progress` parameter."""


def track_progress[Item](
    items: Iterable[Item], description: str, total: int, progress: Progress
) -> Iterator[Item]:
    """Yield `items`, and report each of the `total` to `progress` as the task `description`."""
    progress(description, 0, total)
    for done, item in enumerate(items, start=1):
        yield item
        progress(description, done, total)


def format_truncated_list(items: Sequence[object], max_count: int = 6) -> str:
    """Join the first `max_count` of `items` with commas, and count the remainder."""
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + remainder


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_undecodable(text: str) -> str:
    """Escape the bytes in `text` that are not UTF-8, as in `\\xe4`. File names can hold them."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
