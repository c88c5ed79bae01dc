"""Write an archive of the output directories that the installed srzoo's commands create.

usage: python tests/weights/released/make_outputs.py VERSION-outputs.tar.xz
"""

import contextlib
import shlex
import sys
import tarfile
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np

from srzoo.cli.main import main

COMMANDS = {
    "upscaled": "upscale scans upscaled",
    "upscaled-x3": "upscale scans upscaled-x3 --scale 3 --ensemble --axis 2 --labels no",
    "denoised": "upscale scans denoised --denoise",
    "thinned": "upscale scans thinned --voxel-size 1",
    "kspace": "degrade scans kspace",
    "bd": "degrade scans bd --degradation bd --scale 3",
    "td": "degrade scans td --degradation td --axis 2",
    "scanner": "degrade scans scanner --window zip",
    "slices": "degrade scans slices --slice-thickness 3",
    "results": "eval --checkpoint mri --data scans --low kspace --out results",
}


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_outputs(archive_path):
    Path("scans").mkdir()
    for index in range(2):
        voxels = np.random.default_rng(index).integers(0, 900, (18, 18, 2)).astype(np.int16)
        nib.save(nib.Nifti1Image(voxels, np.diag([1, 1, 4, 1.0])), f"scans/sub-{index}.nii")
    for command in COMMANDS.values():
        assert main(shlex.split(command)) == 0
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted([*Path().rglob("*.nii"), *Path().rglob("*.json")]):
            archive.add(path, filter=remove_owner)


if __name__ == "__main__":
    target_path = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_outputs(target_path)
