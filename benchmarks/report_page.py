"""The time and memory to write a report of many scans, and the time to open it in Chromium.

usage: python -m benchmarks.report_page OUT COPY

OUT is a directory from `srzoo upscale --report`. Its scans are repeated, in the new directory COPY.
"""

import argparse
import itertools
import json
import shutil
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from srzoo.atomic_io import write_atomically
from srzoo.batch.commands import RECORD_DIRECTORY
from srzoo.batch.outputs import BatchResult
from srzoo.batch.report.records import RecordStore, read_record
from srzoo.batch.report.writer import write_report

SCAN_COUNTS = (50, 100, 200)


@contextmanager
def open_browser(name: str = "chromium") -> Iterator[Any]:
    """Yield the headless browser whose executable on `PATH` is `name`."""
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which(name)):
        raise FileNotFoundError(f"{name} is not on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        with closing(browser):
            yield browser


def copy_records(source: Path, store: RecordStore, count: int) -> BatchResult:
    """Fill `store` with `count` copies of the records in the output directory `source`."""
    result, paths = BatchResult(), sorted((source / RECORD_DIRECTORY).glob("*.json"))
    for index, record in enumerate(
        itertools.islice(itertools.cycle(map(read_record, paths)), count)
    ):
        name = f"{index:03}/{record['row']['output']}"
        result.skipped.append(store.output_root / name)
        row = record["row"] | {"input": name, "output": name}
        write_atomically(store.get_path(result.skipped[-1]), json.dumps(record | {"row": row}))
    return result


def _read_clocks() -> tuple[float, float]:
    """Return the wall time, and the CPU time of all child processes."""
    children = psutil.Process().children(recursive=True)
    return time.perf_counter(), sum(sum(child.cpu_times()[:2]) for child in children)


def measure_opening_time(browser: Any, path: Path) -> np.ndarray:
    """Return the wall and CPU seconds until the page at `path` has loaded and drawn a frame."""
    with closing(browser.new_page()) as page:
        page.wait_for_timeout(1000)  # For the processes of the previous page to end.
        start = _read_clocks()
        page.goto(path.absolute().as_uri())
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return np.subtract(_read_clocks(), start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("copy", type=Path)
    args = parser.parse_args()
    args.copy.mkdir()
    store = RecordStore(args.copy / RECORD_DIRECTORY, args.copy, args.copy)
    page_path = args.copy / "report.html"
    print("| Scans | Writing, s | Memory, MB | Page, MB | Opening, s | Its CPU time, s |")
    print("|--:" * 6 + "|")
    with open_browser() as browser:
        for count in SCAN_COUNTS:
            result, start = copy_records(args.out, store, count), time.perf_counter()
            write_report(store, result)
            seconds = time.perf_counter() - start
            tracemalloc.start()
            write_report(store, result)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            opening = np.median([measure_opening_time(browser, page_path) for _ in range(3)], 0)
            figures = (seconds, peak / 1e6, page_path.stat().st_size / 1e6, *opening)
            print(f"| {count} | {' | '.join(f'{x:.1f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()
