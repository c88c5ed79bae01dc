"""Writing volumes that have no input file."""

import gzip

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from srzoo.geometry.grid import Grid
from srzoo.geometry.volume import Volume
from srzoo.io.writing import read_description, write_volume

AFFINE = np.array([[0, -1.5, 0, 7], [1.25, 0, 0, -3], [0, 0, 5, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize("shape", [(6, 5, 1), (6, 5, 4), (6, 5, 4, 2)])
@pytest.mark.parametrize(("in_mm", "expected_unit"), [(True, "mm"), (False, "unknown")])
def test_write_volume_stores_nifti_in_file_orientation(tmp_path, shape, in_mm, expected_unit):
    voxels = np.random.default_rng(0).random(shape, np.float32)
    volume = Volume(voxels, Grid(shape[:3], AFFINE, in_mm)).with_slice_axis(0)
    write_volume(path := tmp_path / "a.nii.gz", volume, "srzoo eval")
    image = nib.load(path)
    np.testing.assert_array_equal(image.dataobj, voxels)
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-6)
    assert image.header.get_xyzt_units()[0] == expected_unit
    assert read_description(path) == "srzoo eval"


@pytest.mark.parametrize("channel_count", [1, 3])
def test_write_volume_stores_8_bit_png(tmp_path, channel_count):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, channel_count)).astype(np.float32)
    write_volume(path := tmp_path / "a.png", Volume.from_array(pixels), "srzoo eval")
    with Image.open(path) as image:
        np.testing.assert_array_equal(image, pixels.squeeze().astype(np.uint8), strict=True)
    assert read_description(path) == "srzoo eval"


def test_write_volume_gzip_is_valid_and_reproducible(tmp_path):
    voxels = np.random.default_rng(0).random((96, 96, 24), np.float32)
    voxels[:40] = 0
    for name in ("a.nii", "a.nii.gz", "b.nii.gz"):
        write_volume(tmp_path / name, Volume.from_array(voxels), "")
    compressed = (tmp_path / "a.nii.gz").read_bytes()
    assert gzip.decompress(compressed) == (tmp_path / "a.nii").read_bytes()
    assert compressed == (tmp_path / "b.nii.gz").read_bytes()
    assert compressed[4:8] == bytes(4)  # The header's timestamp.
