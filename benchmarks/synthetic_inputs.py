"""Benchmark inputs of any size that need no data files."""

from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image

from srzoo.datasets.loading import read_sample


def make_scan(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Mirror the sample slice to the 3D `shape`, and add independent noise from `seed`."""
    padding = ((0, shape[0]), (0, shape[1]), (0, 0))
    plane = np.pad(read_sample().ground_truth.voxels, padding, "symmetric")
    noise = np.random.default_rng(seed).rayleigh(1, shape)
    return np.asfortranarray(plane[: shape[0], : shape[1]] + noise, np.float32)


def write_volumes(directory: Path, count: int) -> None:
    """Write `count` NIfTI volumes of 64×64×2 to `directory`."""
    for index in range(count):
        voxels = (10 * make_scan((160, 160, 2), index)[96:, 96:]).astype(np.int16)
        nib.save(nib.Nifti1Image(voxels, np.diag([1, 1, 3, 1])), directory / f"{index}.nii.gz")


def write_pngs(directory: Path, count: int) -> None:
    """Write `count` 16-bit PNG files of eight sizes to `directory`."""
    for index in range(count):
        shape = (150 + 13 * (index % 8), 250 - 11 * (index % 8), 1)
        pixels = 10 * make_scan(shape, index)[..., 0]
        Image.fromarray(pixels.astype(np.uint16)).save(directory / f"{index}.png")


def write_dicom_series(directory: Path, count: int) -> None:
    """Write a time series of `count` DICOM slices to `directory`, ten per volume."""
    import pydicom

    for index in range(count):
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        pixels = 10 * make_scan((160, 160, 1), index)[96:, 96:, 0]
        dataset.set_pixel_data(np.ascontiguousarray(pixels, np.uint16), "MONOCHROME2", 16)
        dataset.SOPClassUID, dataset.SeriesInstanceUID = pydicom.uid.MRImageStorage, "1.2.3"
        dataset.Modality, dataset.InstanceNumber, dataset.PixelSpacing = "MR", index + 1, [1, 1]
        dataset.SeriesNumber = 5
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.ImagePositionPatient = [0, 0, index % 10 * 3]
        dataset.save_as(directory / f"{index:05}.dcm", enforce_file_format=True)
