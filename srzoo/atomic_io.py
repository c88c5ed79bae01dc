"""Atomic writes and locks: a kill, a full disk or a second process leaves no partial output."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from srzoo.errors import SrzooError
from srzoo.progress import escape_undecodable


@contextmanager
def guard_write(path: Path) -> Iterator[None]:
    """Create the parent of `path`, and convert an `OSError` to a `SrzooError` that names `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise SrzooError(f"Cannot write {path}: {error.strerror or error}.") from error


def _get_hidden_name(path: Path) -> str:
    """Return a hidden file name for `path`. It is a hash, so a long name cannot overflow it."""
    return f".srzoo-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}"


@contextmanager
def reserve_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` on success and removed on failure."""
    temporary_path = path.with_name(
        f"{_get_hidden_name(path)}.{secrets.token_hex(6)}.partial{path.suffix.lower()}"
    )
    with guard_write(path):
        try:
            yield temporary_path
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block succeeds."""
    with reserve_atomic_path(path) as temporary_path, temporary_path.open("x+b") as file:
        yield file


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content` in one step. A string is encoded as UTF-8."""
    with open_atomic(path) as file:
        file.write(escape_undecodable(content).encode() if isinstance(content, str) else content)


def append_bytes(path: Path, content: bytes, *, sync: bool = False) -> None:
    """Append `content` to the log at `path`, and flush it to disk if `sync` is set.

    This is not atomic: readers must tolerate a truncated last entry.
    """
    with guard_write(path), path.open("ab") as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def hash_file(path: Path) -> bytes:
    """Return the SHA-256 digest of the file at `path`."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise SrzooError(f"{path} cannot be read: {error.strerror}.") from error


def require_writable_directory(directory: Path) -> None:
    """Raise if `directory` cannot be created or written to, so that a job fails before it runs."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise SrzooError(f"Cannot write to {directory}: {existing} is a file, not a directory.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise SrzooError(f"Cannot write to {directory}: permission denied.")


@contextmanager
def lock_directory(
    directory: Path, on_contention: Callable[[], None], name: str = ".lock"
) -> Iterator[None]:
    """Hold the lock file `name` in `directory`, which is created if it is missing.

    If another process holds the lock, call `on_contention` and, unless that raises, block until the
    lock is free. The operating system releases the lock however the process ends.
    """
    import filelock  # Slow to import, and --help does not need it.

    # Without `flock`, the fallback would be a soft lock that outlives a killed process.
    lock = filelock.FileLock(directory / name, fallback_to_soft=False)
    try:
        try:
            acquired_lock = lock.acquire(blocking=False)
        except filelock.Timeout:
            on_contention()
            acquired_lock = lock.acquire()
    except OSError as error:
        raise SrzooError(f"Cannot write to {directory} and lock it: {error.strerror}.") from error
    with acquired_lock:
        yield


@contextmanager
def lock_output(path: Path, *sibling_paths: Path) -> Iterator[None]:
    """Lock the output `path`, or raise if another process is writing it.

    A stale lock file shows that a process was killed: its temporary files for `path` and for
    `sibling_paths`, the outputs that accompany it in the same directory, are then removed.
    """

    def raise_conflict() -> None:
        raise SrzooError(f"Another command is writing {path}. Wait for it, or choose another name.")

    is_stale = (lock_path := path.with_name(_get_hidden_name(path))).exists()
    with lock_directory(path.parent, raise_conflict, lock_path.name):
        try:
            for output_path in (path, *sibling_paths) if is_stale else ():
                for temporary_path in path.parent.glob(f"{_get_hidden_name(output_path)}.*"):
                    temporary_path.unlink()
            yield
        finally:
            lock_path.unlink(missing_ok=True)
