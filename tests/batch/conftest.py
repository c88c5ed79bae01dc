"""Fixtures for the commands that convert files: a runner, and the scans of a phantom's exam."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from srzoo.datasets.synthetic import generate_isotropic
from srzoo.inference import references

SIZE, SPACING = 40, 4
LANDMARK = np.array([14.0, 23.0, 17.5])
"""The centre of the mask's sphere in the anatomy, in mm."""


@pytest.fixture
def run_upscale(run_command, tmp_path, monkeypatch):
    """Runs `srzoo upscale` in `tmp_path`, by default with the bicubic baseline."""
    monkeypatch.chdir(tmp_path)
    return lambda *paths, **flags: run_command(
        "upscale", *paths, **{"checkpoint": "bicubic"} | flags
    )


class Phantom:
    """One person's anatomy on a 1 mm grid, of which it simulates scans."""

    def __init__(self):
        self.anatomy = 900 * abs(
            generate_isotropic(0).ground_truth.voxels[(slice(8, 8 + SIZE),) * 3]
        )
        self.sphere = np.linalg.norm(np.indices([SIZE] * 3).T - LANDMARK, axis=-1).T < 7

    def make_scan(self, axis=2, shift=(0, 0, 0), is_mask=False):
        """Return thick slices along `axis`, or for None a 3D scan, with a header off by `shift`."""
        voxels, steps = self.sphere if is_mask else self.anatomy, np.ones(3)
        if axis is not None:
            steps[axis] = SPACING
            voxels = np.moveaxis(
                np.moveaxis(voxels, axis, 2).reshape(SIZE, SIZE, -1, SPACING).mean(3), 2, axis
            )
        voxels = (voxels >= 0.5).astype("u1") if is_mask else voxels.astype("f4")
        image = nib.Nifti1Image(
            voxels, nib.affines.from_matvec(np.diag(steps), (steps - 1) / 2 + shift)
        )
        image.header.set_xyzt_units("mm", "sec")
        return image

    def write_scan(self, path, *args, **keywords):
        """Save `make_scan(*args, **keywords)` to `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.save(self.make_scan(*args, **keywords), path)
        return path

    def write_dicom(self, directory, number, study_uid, axis=2, patient_id="P1"):
        """Write `make_scan(axis)` to `directory` as the DICOM series `number`."""
        import pydicom

        directory.mkdir(parents=True, exist_ok=True)
        image, series_uid = self.make_scan(axis), pydicom.uid.generate_uid()
        lps = np.diag([-1, -1, 1, 1]) @ image.affine
        columns, rows = (other for other in range(3) if other != axis)
        for index, pixels in enumerate(np.moveaxis(image.get_fdata(), axis, 0)):
            dataset = pydicom.Dataset()
            dataset.file_meta = pydicom.dataset.FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
            dataset.set_pixel_data(np.ascontiguousarray(pixels.T, np.uint16), "MONOCHROME2", 16)
            dataset.SOPClassUID, dataset.Modality = pydicom.uid.MRImageStorage, "MR"
            dataset.SeriesInstanceUID, dataset.StudyInstanceUID = series_uid, study_uid
            dataset.PatientID, dataset.SeriesNumber = patient_id, number
            dataset.InstanceNumber, dataset.PixelSpacing = index + 1, [1, 1]
            dataset.ImageOrientationPatient = [*lps[:3, columns], *lps[:3, rows]]
            dataset.ImagePositionPatient = list(lps[:3, 3] + index * lps[:3, axis])
            dataset.save_as(directory / f"{number}-{index:03}.dcm", enforce_file_format=True)
        return directory

    def measure_landmark_error(self, path):
        """Return the distance in mm from the centroid of the mask in `path` to `LANDMARK`."""
        image = nib.load(path)
        centroid = nib.affines.apply_affine(image.affine, ndimage.center_of_mass(image.get_fdata()))
        return np.linalg.norm(centroid - LANDMARK)


@pytest.fixture(scope="session")
def phantom():
    return Phantom()


@pytest.fixture
def registered_pairs(monkeypatch):
    """The affines of each pair of volumes that is registered during the test."""
    pairs, register_rigid = [], references.register_rigid

    def record_pair(*volumes):
        pairs.append(frozenset(volume.grid.affine.tobytes() for volume in volumes))
        return register_rigid(*volumes)

    monkeypatch.setattr(references, "register_rigid", record_pair)
    return pairs
