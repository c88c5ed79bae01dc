"""Thread pools that share the CPU cores between nested calls."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_thread_state = threading.local()


def get_core_count() -> int:
    """Return the number of cores that this process may use, which a cluster may restrict."""
    return os.process_cpu_count() or 1


def get_idle_core_count() -> int:
    """Return the number of cores for the calling thread: its fraction, within `map_threaded`."""
    return getattr(_thread_state, "core_count", None) or get_core_count()


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int | None = None
) -> Iterator[Result]:
    """Yield `function` of each of `items` in order, from `worker_count` threads (one per core).

    At most `worker_count` results are computed ahead of the consumer, which bounds the memory.
    """
    worker_count = worker_count or get_core_count()
    cores_per_worker = max(1, get_idle_core_count() // worker_count)
    executor = ThreadPoolExecutor(
        worker_count, initializer=setattr, initargs=(_thread_state, "core_count", cores_per_worker)
    )
    try:
        yield from executor.map(function, items, buffersize=worker_count)
    finally:
        executor.shutdown(cancel_futures=True)
