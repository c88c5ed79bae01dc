"""Writes a generated exam: three thick stacks in three planes, between which the subject moved.

usage: python scripts/make_demo_exam.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

from srzoo.datasets.synthetic import generate_isotropic
from srzoo.geometry.resampling import resample
from srzoo.geometry.transforms import RigidTransform
from srzoo.io.writing import write_volume
from srzoo.operators.acquisitions import ThickSlices

STACKS = {
    "acq-tra_T2w": (2, RigidTransform()),
    "acq-cor_T2w": (1, RigidTransform((0, 0, 3), (1, -2, 0), (28, 28, 28))),
    "acq-sag_T1w": (0, RigidTransform((-2, 2, 0), (0, 1, 2), (28, 28, 28))),
}
"""Each stack's slice axis, and the motion before it, which its header does not show."""


def write_exam(directory: Path) -> None:
    """Write the stacks of one subject below `directory`."""
    phantom = generate_isotropic(99).ground_truth
    for name, (axis, motion) in STACKS.items():
        voxels = resample(phantom.voxels, phantom.grid, phantom.grid.transform(motion), "spline")
        if name.endswith("T1w"):
            voxels = np.interp(voxels, [0, 0.1, 0.3, 1.2], [0, 0.1, 1, 0.2])
        acquisition = ThickSlices(axis=axis)
        volume = acquisition.crop_to_multiple(phantom.with_voxels(np.float32(900 * voxels)))
        path = directory / "sub-demo" / "anat" / f"sub-demo_{name}.nii.gz"
        write_volume(path, acquisition.simulate_scan(volume), "A generated phantom")


if __name__ == "__main__":
    write_exam(Path(sys.argv[1]))
