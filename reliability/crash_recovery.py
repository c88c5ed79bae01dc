"""Kill a run at random times, and fail unless it ends bit-identical to an uninterrupted run.

usage: python -m reliability.crash_recovery [--kills 50] [--kill-seed 0] [flags of train.py]

The default run is a tiny one that spends most of its time saving, and whose data is over ten times
its device buffer. Four in five signals are SIGKILL, and the others SIGTERM or SIGINT.
"""

import argparse
import math
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from reliability.run_comparison import find_run_differences, get_last_logged_step, start_script

DEFAULT_FLAGS = """
    --blocks 1 --stages 1 --features 12 --growth 4 --batch-size 4 --patch-size 8 --noisy-share 0.3
    --pool-gb 0.008 --log-every 3 --checkpoint-every 5 --validate-every 20
"""
STEPS_PER_KILL = 30
SIGNALS = [*8 * [signal.SIGKILL], signal.SIGTERM, signal.SIGINT]


def _has_partial_checkpoint(workdir: Path) -> bool:
    return any(workdir.glob("checkpoints/.*"))


def _start_run(flags: Sequence[object], workdir: Path) -> subprocess.Popen:
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return start_script("train.py", [*flags, "--workdir", workdir], **streams)


def _run_to_completion(flags: Sequence[object], workdir: Path) -> None:
    process = _start_run(flags, workdir)
    _, stderr = process.communicate()
    if process.returncode:
        sys.exit(f"The run in {workdir} exited with status {process.returncode}.\n{stderr}")


def _require_running(process: subprocess.Popen) -> None:
    if process.poll() is not None:
        sys.exit(f"The run exited before it was killed.\n{process.communicate()[1]}")


def kill_repeatedly(
    flags: Sequence[object], workdir: Path, step_count: int, kill_count: int, seed: int = 0
) -> Counter[str]:
    """Start and kill the run in `workdir` `kill_count` times, spread over its `step_count` steps.

    `flags` go to train.py, and `seed` selects the signals and their times. Returns the number of
    kills by signal and phase.
    """
    rng, counts, startup_seconds = random.Random(seed), Counter[str](), 1.0
    for index in range(kill_count):
        kill_signal, during_startup = rng.choice(SIGNALS), index > 0 and rng.random() < 0.15
        target_step = (index + rng.random()) * step_count / (kill_count + 1)
        target_step = max(target_step, get_last_logged_step(workdir) + 1)
        start_time, process = time.monotonic(), _start_run(flags, workdir)
        timeout = rng.uniform(0, 0.9 * startup_seconds) if during_startup else math.inf
        while (
            get_last_logged_step(workdir) < target_step and time.monotonic() < start_time + timeout
        ):
            _require_running(process)
            time.sleep(0.005)
        if not during_startup:
            elapsed = time.monotonic() - start_time
            startup_seconds = min(elapsed, startup_seconds) if index else elapsed
            time.sleep(rng.uniform(0, 0.2))
        _require_running(process)
        process.send_signal(kill_signal)
        process.communicate()
        phase = "saving" if _has_partial_checkpoint(workdir) else "running"
        counts[f"{kill_signal.name} while {'starting' if during_startup else phase}"] += 1
    return counts


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kill-seed", type=int, default=0)
    parser.add_argument("--steps", type=int)
    args, train_flags = parser.parse_known_args(argv)
    # A shell starts a background job with SIGINT ignored, which the runs would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    step_count = args.steps or STEPS_PER_KILL * (args.kills + 1)
    flags = [*DEFAULT_FLAGS.split(), *train_flags, "--steps", step_count]
    with tempfile.TemporaryDirectory() as directory:
        reference, interrupted = Path(directory, "reference"), Path(directory, "interrupted")
        _run_to_completion(flags, reference)
        counts = kill_repeatedly(flags, interrupted, step_count, args.kills, args.kill_seed)
        _run_to_completion(flags, interrupted)
        for description, count in sorted(counts.items()):
            print(f"{count:3} × {description}")
        if differences := find_run_differences(reference, interrupted):
            sys.exit(f"These differ from the uninterrupted run: {', '.join(differences)}.")
    print(f"After {args.kills} kills, the weights and logs equal those of the uninterrupted run.")


if __name__ == "__main__":
    main(sys.argv[1:])
