"""Train for a fixed time, and print the resource use and step time of each sixth of it.

usage: python -m reliability.soak [--minutes 30] [flags of train.py]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from reliability.run_comparison import read_tensorboard_events, start_script

INTERVAL_COUNT = 6


def sample_resources(process: subprocess.Popen, seconds: float) -> np.ndarray:
    """Poll `process` for `seconds`. Each row is (time, resident bytes, open files, threads)."""
    handle, rows, deadline = psutil.Process(process.pid), [], time.time() + seconds
    while time.time() < deadline:
        if process.poll() is not None:
            sys.exit(f"The run exited early, with status {process.returncode}.")
        rows.append((time.time(), handle.memory_info().rss, handle.num_fds(), handle.num_threads()))
        time.sleep(0.5)
    return np.array(rows)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    args, flags = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as workdir:
        process = start_script("train.py", ["--steps", 1_000_000, *flags, "--workdir", workdir])
        try:
            samples = sample_resources(process, 60 * args.minutes)
        finally:
            process.terminate()
            process.wait()
        events = read_tensorboard_events(Path(workdir))
    loss_events = [event for event in events if event.summary.value[0].tag == "loss"]
    times, steps = np.array([(event.wall_time, event.step) for event in loss_events]).T

    print("| Minutes | Median GB | Peak GB | Files | Threads | Steps | Wall ms per step |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for index, interval in enumerate(np.array_split(samples, INTERVAL_COUNT)):
        time_range = np.clip(interval[[0, -1], 0], times[0], times[-1])
        step_count = np.ptp(np.interp(time_range, times, steps))
        _, memory, file_count, thread_count = np.median(interval, axis=0)
        minutes = " to ".join(f"{n * args.minutes / INTERVAL_COUNT:g}" for n in (index, index + 1))
        print(
            f"| {minutes} | {memory / 1e9:.2f} | {interval[:, 1].max() / 1e9:.2f} | "
            f"{file_count:.0f} | {thread_count:.0f} | {step_count:,.0f} | "
            f"{1e3 * np.ptp(time_range) / step_count:.1f} |"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
