"""Write an archive of the runs and weights that the installed srzoo stores, with their outputs.

usage: python tests/weights/released/make.py VERSION.tar.xz [RUN...]

Run it once for each release that changes a stored format. Only add entries to `RUNS`.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np

import srzoo

MINIMAL_OPTIONS = {
    "steps": 12,
    "batch_size": 4,
    "patch_size": 8,
    "validate_every": 4,
    "data": "scans",
}
CSN = {"model": "csn-small", "blocks": 1, "stages": 1, "features": 12, "growth": 4}
LARMOR = {"model": "larmor", "blocks": 1, "features": 6}
RUNS = {
    "run-paper": MINIMAL_OPTIONS | CSN | {"recipe": "paper"},
    "run-fast": MINIMAL_OPTIONS | CSN | {"recipe": "fast"},
    "run-larmor": MINIMAL_OPTIONS | LARMOR | {"degradation": "bd"},
    "run-slices": MINIMAL_OPTIONS | CSN | {"degradation": "slices"},
    "run-noisy-slices": MINIMAL_OPTIONS | LARMOR | {"degradation": "slices", "noisy_share": 0.5},
    "run-scanner": MINIMAL_OPTIONS | LARMOR | {"degradation": "scanner"},
    "run-references": MINIMAL_OPTIONS | CSN | {"references": "planes", "data": "volumes"},
}


class StopTraining(Exception):
    pass


def stop_after_step_4(task, done, total, detail=""):
    if task == "Training" and done > 4:
        raise StopTraining


def compute_output(model, low_res):
    if model.card.degradation != "slices":
        return model.upscale(low_res)
    stack = nib.Nifti1Image(low_res, np.diag([1, 1, 4, 1]))
    options = {"slice_thickness": 4, "slice_profile": "gaussian"}
    return model.upscale(stack, voxel_size=1, **options).get_fdata()


def main(archive_path, names):
    rng = np.random.default_rng(0)
    expected = {"low": 900 * rng.random((9, 11, 2), np.float32)}
    Path("scans").mkdir()
    for index in range(3):
        voxels = rng.integers(0, 900, (20, 22, 2)).astype(np.int16)
        nib.save(nib.Nifti1Image(voxels, np.diag([1, 1, 4, 1.0])), f"scans/sub-{index}.nii")
    for index in range(3 * ("run-references" in names)):
        Path("volumes").mkdir(exist_ok=True)
        voxels = np.kron(rng.integers(1, 900, (5, 5, 5)), np.ones((4, 4, 4))).astype(np.int16)
        voxels += rng.integers(0, 4, voxels.shape, np.int16)
        nib.save(nib.Nifti1Image(voxels, np.eye(4)), f"volumes/sub-{index}.nii")
    for name in names:
        flags = RUNS[name]
        with contextlib.suppress(StopTraining):
            srzoo.train(**flags, workdir=name, progress=stop_after_step_4)
        expected[name] = compute_output(srzoo.load(name), expected["low"])
        srzoo.train(**flags, workdir=shutil.copytree(name, ".finished"))
        model = srzoo.load(".finished", "latest")
        expected[f"{name}-finished"] = compute_output(model, expected["low"])
        shutil.rmtree(".finished")
    model.save("weights.safetensors")
    expected["weights.safetensors"] = compute_output(model, expected["low"])
    np.savez("expected.npz", **expected)

    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive_path, "w:xz") as file:
        file.add(".", filter=remove_owner)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        main(target, sys.argv[2:] or RUNS)
