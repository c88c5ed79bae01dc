"""Prepare, train and evaluate on a generated archive of IXI's size, and print time and memory.

usage: python -m reliability.full_size DIRECTORY

DIRECTORY needs 12 GB. It keeps the archive, and the prepared data in `data`.
"""

import gzip
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np

from reliability.run_comparison import REPOSITORY_ROOT, get_last_logged_step, start_script
from srzoo.atomic_io import open_atomic
from srzoo.datasets.ixi_files import INCOMPLETE_SUBJECTS
from srzoo.datasets.synthetic import generate_slices
from srzoo.parallel import map_threaded

SUBJECT_IDS = [ixi_id for ixi_id in range(1, 600) if ixi_id not in INCOMPLETE_SUBJECTS][:576]
SLICE_COUNTS = {"Guys": 130, "HH": 120, "IOP": 136}
"""The number of slices per volume at each site."""

PREPARE_SCRIPT = """
import pathlib, sys
from srzoo.datasets.ixi import open_ixi
from srzoo.operators.acquisitions import BicubicDownsampling
dataset = open_ixi("pd", BicubicDownsampling(2), *map(pathlib.Path, sys.argv[1:]))
assert len(dataset.cases) == 576
"""


def make_archive_member(ixi_id: int) -> tuple[str, bytes]:
    """Return the file name and contents of an elliptical phantom for the subject `ixi_id`."""
    rng = np.random.default_rng(ixi_id)
    site, slice_count = list(SLICE_COUNTS.items())[ixi_id % len(SLICE_COUNTS)]
    stack = generate_slices.__wrapped__(ixi_id).ground_truth.voxels
    tissue = np.pad(stack, ((0, 160), (0, 160), (0, slice_count - stack.shape[2])), "symmetric")
    x, y = np.ogrid[-1:1:256j, -1:1:256j]
    head_mask = (np.hypot(x / 0.7, y / 0.85) < 1)[..., None]
    # The noise makes it compress as poorly as a real scan.
    voxels = 1500 * tissue * head_mask + 24 * rng.random(tissue.shape, np.float32)
    image = nib.Nifti1Image(voxels.astype(np.int16), np.diag([-0.94, 0.94, 1.2, 1]))
    image.header.set_slope_inter(rng.uniform(1, 3), 0)
    name = f"IXI{ixi_id:03}-{site}-{ixi_id + 700:04}-PD.nii.gz"
    return name, gzip.compress(image.to_bytes(), 1, mtime=0)


def write_archive(path: Path) -> None:
    """Write to `path` a substitute for IXI-PD.tar, with its file count, names, shapes and size."""
    with open_atomic(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in map_threaded(make_archive_member, SUBJECT_IDS):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def measure_process(description: str, process: subprocess.Popen, expected_status: int = 0) -> None:
    """Wait for `process` to exit with `expected_status`, and print its time and peak memory."""
    start_time = time.monotonic()
    _, wait_status, usage = os.wait4(process.pid, 0)
    if (status := os.waitstatus_to_exitcode(wait_status)) != expected_status:
        sys.exit(f"{description}: exit status {status}, expected {expected_status}.")
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    seconds = time.monotonic() - start_time
    print(f"{description}: {seconds:.0f} s, at most {peak_gb:.1f} GB", flush=True)


def main(directory: Path, scratch: Path) -> None:
    archive, data_directory = directory / "IXI-PD.tar", directory / "data"
    if not archive.exists():
        write_archive(archive)
    shutil.rmtree(data_directory / "ixi/pd_bd_x2", ignore_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "jax")
    command = [sys.executable, "-c", PREPARE_SCRIPT, archive, data_directory]
    measure_process("Preparing", subprocess.Popen(command, cwd=REPOSITORY_ROOT))

    data_flags = ["--data", "ixi/pd", "--degradation", "bd", "--data-dir", data_directory]
    flags = [*data_flags, "--model", "csn", "--log-every", 1, "--workdir", scratch / "csn"]
    for description in ("First step of csn, with nothing compiled", "First step on resuming"):
        initial_step, start_time = get_last_logged_step(scratch / "csn"), time.monotonic()
        process = start_script("train.py", flags, stdout=subprocess.DEVNULL)
        while get_last_logged_step(scratch / "csn") == initial_step and process.poll() is None:
            time.sleep(0.1)
        print(f"{description}: {time.monotonic() - start_time:.0f} s", flush=True)
        time.sleep(20)
        process.terminate()
        measure_process("From SIGTERM to a saved run and exit", process, expected_status=130)

    flags = [*data_flags, "--steps", 2000, "--validate-every", 1000, "--workdir", scratch / "small"]
    measure_process("2,000 steps of csn-small", start_script("train.py", flags))
    flags = [*data_flags, "--checkpoint", scratch / "small", "--out", scratch / "results"]
    measure_process("Evaluating the test split", start_script("eval.py", flags))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(Path(sys.argv[1]).absolute(), Path(scratch_directory))
