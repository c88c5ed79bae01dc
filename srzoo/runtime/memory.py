"""The memory that this process may use: the machine's, its cgroup's, or a resource limit."""

import contextlib
import errno
import functools
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from srzoo.errors import SrzooError, summarise_error

PROCESS_DIRECTORY = Path("/proc/self")

_ALLOCATION_FAILURES = ("out of memory", "std::bad_alloc", "failed to allocate")
"""In the messages of XLA and ITK, which have no exception type for this."""
_MAPPING_FAILURES = ("can't start new thread", "failed to map segment")
"""How an exhausted resource limit shows in threads and imports. Both have other causes too."""


class MemoryLimit(NamedTuple):
    """One limit on the memory of this process."""

    source: str
    """What imposes it, for messages."""
    total_bytes: int
    used_bytes: int
    """The part that this process already uses, in the measure that the limit applies to."""

    @property
    def free_bytes(self) -> int:
        return max(0, self.total_bytes - self.used_bytes)

    def __str__(self) -> str:
        return f"{self.source} is {self.total_bytes / 1e9:.2f} GB"


def get_memory_limit() -> MemoryLimit:
    """Return the limit that leaves this process the least memory.

    Other processes do not count as use, since they may end or be swapped out.
    """
    usage = psutil.Process().memory_info()
    resident_bytes = usage.rss - getattr(usage, "shared", 0)  # Mapped files can be evicted.
    limits = [MemoryLimit("this machine's memory", psutil.virtual_memory().total, resident_bytes)]
    if (cgroup_bytes := read_cgroup_limit(PROCESS_DIRECTORY)) is not None:
        limits.append(MemoryLimit("the memory limit of this cgroup", cgroup_bytes, resident_bytes))
    return min([*limits, *_get_resource_limits()], key=lambda limit: limit.free_bytes)


def require_memory(required_bytes: int, subject: str, remedy: str) -> None:
    """Raise unless `required_bytes` more fit. The message names `subject` and suggests `remedy`."""
    if required_bytes > (limit := get_memory_limit()).free_bytes:
        raise SrzooError(
            f"{subject} needs about {required_bytes / 1e9:.2f} GB of memory, but {limit}, of which "
            f"{limit.free_bytes / 1e9:.2f} GB is free. {remedy}, or provide more memory."
        )


def get_available_bytes() -> int:
    """Return how much this process can allocate now, within its limit and without swapping."""
    return min(get_memory_limit().free_bytes, psutil.virtual_memory().available)


def describe_memory_error(error: Exception) -> str | None:
    """Return a message for the user if `error` is a failed allocation, and otherwise None."""
    text = str(error).lower()
    reports_allocation = any(pattern in text for pattern in _ALLOCATION_FAILURES)
    if not (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError | ValueError) and reports_allocation)
        or (any(pattern in text for pattern in _MAPPING_FAILURES) and _get_resource_limits())
    ):
        return None
    return (
        f"Out of memory: {summarise_error(error) or 'an allocation failed'}. On the host, "
        f"{get_memory_limit()}. Use a smaller image, output or batch, or provide more memory."
    )


def _get_resource_limits() -> list[MemoryLimit]:
    if sys.platform != "linux":  # Other systems lack these limits, or do not enforce them.
        return []
    process = psutil.Process()
    usage = process.memory_info()
    return [
        MemoryLimit(source, soft_limit, used_bytes)
        for source, resource, used_bytes in [
            ("the address space limit (ulimit -v)", psutil.RLIMIT_AS, usage.vms),
            ("the data segment limit (ulimit -d)", psutil.RLIMIT_DATA, usage.data),
        ]
        if (soft_limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY
    ]


@functools.cache
def read_cgroup_limit(process_directory: Path) -> int | None:
    """Return the lowest memory limit, in bytes, of a process's cgroups and their ancestors.

    `process_directory` is the process's directory in /proc. The result is None without a limit.
    """
    limits = []
    with contextlib.suppress(OSError, ValueError):  # The system has no cgroups.
        for path in _list_limit_files(process_directory):
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or it is "max".
                limits.append(int(path.read_text()))
    return min(limits, default=None)


def _list_limit_files(process_directory: Path) -> Iterator[Path]:
    """Yield the paths that may hold a memory limit for the process, in cgroups v1 and v2."""
    memberships, mounts = (
        (process_directory / name).read_text(errors="surrogateescape").splitlines()
        for name in ("cgroup", "mountinfo")
    )
    cgroups: dict[str, PurePosixPath] = {}  # By controller, whose name is empty in version 2.
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        cgroups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in mounts:
        fields = line.split(" ")
        (root, mount_point), (file_system, _, options) = fields[3:5], fields[-3:]
        if file_system == "cgroup2":
            cgroup, file_name = cgroups.get(""), "memory.max"
        elif file_system == "cgroup" and "memory" in options.split(","):
            cgroup, file_name = cgroups.get("memory"), "memory.limit_in_bytes"
        else:
            continue
        # A container mounts only its own part of the hierarchy, from `root` down.
        if cgroup and cgroup.is_relative_to(root) and ".." not in cgroup.parts:
            relative_path = cgroup.relative_to(root)
            for directory in (relative_path, *relative_path.parents):
                yield Path(mount_point, directory, file_name)
