import logging

import numpy as np
from PIL import Image

from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.directory import open_directory
from srzoo.datasets.inspection import inspect_cases
from srzoo.datasets.loading import read_sample
from srzoo.datasets.synthetic import generate_slices


def test_open_directory_skips_and_logs_non_scans(tmp_path, make_phantom, write_nifti, caplog):
    voxels, config = make_phantom(), DegradationConfig()
    write_nifti(tmp_path / "sub-1/sub-1_T1w.nii.gz", voxels)
    Image.fromarray(voxels[..., 0].astype(np.uint16)).save(tmp_path / "grey.PNG")
    non_scans = {
        "sub-1/sub-1_desc-brain_mask.nii.gz": voxels,
        "sub-1/sub-1_part-phase_T1w.nii.gz": voxels,
        "derivatives/sub-1_T1w.nii.gz": voxels,
        "outline.nii": (voxels > 300).astype(np.uint8),
        "blank.nii": np.zeros_like(voxels),
    }
    for name, content in non_scans.items():
        write_nifti(tmp_path / name, content)
    Image.fromarray(voxels.astype(np.uint8)).save(tmp_path / "colour.png")
    (tmp_path / ".DS_Store").write_bytes(b"junk")
    (tmp_path / "._grey.PNG").write_bytes(b"junk")

    with caplog.at_level(logging.INFO, "srzoo"):
        usable = inspect_cases(open_directory(tmp_path, config).cases, config)
    assert [case.name for case in usable] == ["grey.PNG", "sub-1/sub-1_T1w.nii.gz"]
    for name in [*non_scans, "colour.png"]:
        assert name in caplog.text


def test_open_directory_moves_slices_to_third_axis(tmp_path, make_phantom, write_nifti):
    voxels = make_phantom(shape=(40, 32, 3))
    path = write_nifti(tmp_path / "a.nii", np.moveaxis(voxels, 2, 0), np.diag([5, 1, 2, 1.0]))
    volume = open_directory(path, DegradationConfig()).cases[0].read().ground_truth
    np.testing.assert_array_equal(volume.voxels, voxels)
    assert volume.pixel_size == (1, 2)


def test_generate_slices_gives_deterministic_magnitudes():
    voxels = generate_slices(3).ground_truth.voxels
    np.testing.assert_array_equal(generate_slices.__wrapped__(3).ground_truth.voxels, voxels)
    assert voxels.min() >= 0
    assert not np.array_equal(generate_slices(4).ground_truth.voxels, voxels)


def test_read_sample_uses_correct_byte_order():
    voxels = read_sample().ground_truth.voxels
    assert voxels.shape == (256, 256, 1)
    assert voxels.max() == 215
