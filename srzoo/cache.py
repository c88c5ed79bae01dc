"""The on-disk cache of compiled code. A missing or corrupt entry only costs a recompilation."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from srzoo.atomic_io import write_atomically
from srzoo.errors import SrzooError


def get_cache_directory() -> Path:
    """Return srzoo's directory in XDG_CACHE_HOME if that is set, or in the platform's cache."""
    import platformdirs  # Imported on use, because it imports tempfile and shutil.

    return platformdirs.user_cache_path("srzoo")


def make_cache_key(inputs: object, source_files: Iterable[Path] = ()) -> str:
    """Return the hexadecimal SHA-256 of `repr(inputs)` and the contents of `source_files`."""
    contents = [repr(inputs).encode(), *(path.read_bytes() for path in sorted(source_files))]
    return hashlib.sha256(b"".join(contents)).hexdigest()


def read_cache(path: Path) -> bytes | None:
    """Return the entry at `path`, or None if it is missing or fails its checksum."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    return None


def write_cache(path: Path, content: bytes) -> None:
    """Store `content` at `path`, after its SHA-256 checksum. A failed write is ignored."""
    with contextlib.suppress(SrzooError):
        write_atomically(path, hashlib.sha256(content).digest() + content)
