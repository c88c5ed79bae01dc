"""Interleaved timing of several implementations, each in its own process."""

import multiprocessing
import pkgutil
import resource
import statistics
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

MIN_ROUND_SECONDS = 0.3
"""A shorter workload is repeated, or resuming its process would dominate the time."""


class Workload(NamedTuple):
    factory: str
    """The `module.function` in this package that returns the callable to time.

    It is a name, so that only the worker imports its framework.
    """
    arguments: tuple[Any, ...]


@dataclass
class Timing:
    first_call_seconds: float
    """Setting up and running once, compilation included."""
    result: Any
    round_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.round_seconds)


def _get_peak_bytes() -> int:
    # On Linux ru_maxrss starts at the parent's size, and VmHWM at zero.
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def _run_worker(pipe: Connection, workload: Workload) -> None:
    factory = pkgutil.resolve_name(f"benchmarks.{workload.factory}")
    start_time = time.perf_counter()
    function = factory(*workload.arguments)
    result = function()
    pipe.send((time.perf_counter() - start_time, result))
    while pipe.recv():
        times: list[float] = []
        while sum(times) < MIN_ROUND_SECONDS:
            start_time = time.perf_counter()
            function()
            times.append(time.perf_counter() - start_time)
        pipe.send((statistics.median(times), _get_peak_bytes()))


def time_workloads(
    workloads: Mapping[str, Workload], round_count: int, start_concurrently: bool
) -> dict[str, Timing]:
    """Time `workloads` for `round_count` rounds. `start_concurrently` overlaps first calls."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, {}
    try:
        for name, workload in workloads.items():
            pipes[name], worker_pipe = context.Pipe()
            processes[name] = context.Process(target=_run_worker, args=(worker_pipe, workload))
            processes[name].start()
            worker_pipe.close()
            if not start_concurrently:
                pipes[name].poll(None)
        timings = {name: Timing(*pipe.recv()) for name, pipe in pipes.items()}
        handles = {name: psutil.Process(process.pid) for name, process in processes.items()}
        # Idle thread pools spin, so every process except the timed one is suspended.
        for handle in handles.values():
            handle.suspend()
        for _ in range(round_count):
            for name, timing in timings.items():
                handles[name].resume()
                pipes[name].send(True)
                seconds, timing.peak_bytes = pipes[name].recv()
                timing.round_seconds.append(seconds)
                handles[name].suspend()
    finally:
        for process in processes.values():
            process.kill()
    return timings
