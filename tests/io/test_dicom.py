"""DICOM series: grouping, conversion, and validation against the headers."""

import itertools
import shutil
import sys
import tempfile

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, RLELossless, generate_uid
from scipy.ndimage import center_of_mass

import srzoo


def write_series(directory, number, volume, patient="Doe"):
    """Write a sagittal series, with slices thinner than its pixels, as extensionless files."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index in range(volume.shape[2]):
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.set_pixel_data(
            np.ascontiguousarray(volume[..., index], np.uint16), "MONOCHROME2", 16
        )
        dataset.update(
            {
                "SOPClassUID": MRImageStorage,
                "SOPInstanceUID": generate_uid(entropy_srcs=[patient, f"{number} {index}"]),
                "SeriesInstanceUID": generate_uid(entropy_srcs=[patient, str(number)]),
                "StudyInstanceUID": generate_uid(entropy_srcs=[patient]),
                "Modality": "MR",
                "MRAcquisitionType": "3D",
                "PatientName": f"{patient}^Jane",
                "PatientID": patient,
                "ImageComments": "Jane Doe",
                "SeriesNumber": number,
                "InstanceNumber": index + 1,
                "PixelSpacing": [2, 1.5],
                "SliceThickness": 1,
                "ImageOrientationPatient": [0, 1, 0, 0, 0, -1],
                "ImagePositionPatient": [5 - index, -20, 30],
            }
        )
        paths.append(directory / f"IM{number}{index:03}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


@pytest.fixture
def series_files(tmp_path, make_phantom):
    return {
        number: write_series(tmp_path / "export", number, make_phantom(number, (20, 24, 12)))
        for number in (3, 5)
    }


@pytest.fixture
def run_upscale(run_command, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(tmp_path)
    yield lambda *paths, **flags: run_command("upscale", *paths, checkpoint="bicubic", **flags)
    assert not list(scratch.iterdir())


def get_centre_of_mass(image):
    index = center_of_mass(sitk.GetArrayFromImage(image).T.astype(float))
    return image.TransformContinuousIndexToPhysicalPoint(index)


def test_upscale_dicom_file_converts_its_series_at_itk_position(
    run_upscale, series_files, tmp_path
):
    assert run_upscale(series_files[5][4], "out.nii")[0] == 0
    assert nib.load("out.nii").shape == (48, 40, 12)
    expected = get_centre_of_mass(sitk.ReadImage([str(path) for path in series_files[5]]))
    assert get_centre_of_mass(sitk.ReadImage("out.nii")) == pytest.approx(expected, abs=0.01)
    assert b"Jane" not in (tmp_path / "out.nii").read_bytes()


def test_upscale_directory_writes_each_requested_series(run_upscale, series_files, tmp_path):
    shutil.copy(series_files[3][0], tmp_path / "export/copy of a file.dcm")
    assert run_upscale("export", "all")[0] == 0
    assert run_upscale("export", "one", series=5)[0] == 0
    assert sorted(path.name for path in tmp_path.glob("all/*.gz")) == [
        "series-3.nii.gz",
        "series-5.nii.gz",
    ]
    assert [path.name for path in tmp_path.glob("one/*.gz")] == ["series-5.nii.gz"]
    assert "Skipped 2 files" in run_upscale("export", "all")[1]
    assert "choose one DICOM series with --series" in run_upscale("export", "a.nii")[1]
    assert "no DICOM series 4. It has: 3, 5" in run_upscale("export", "none", series=4)[1]
    assert run_upscale("export", "a.nii", series=3)[0] == 0


@pytest.mark.parametrize(("index", "truncate_at"), [(6, None), (11, -200), (11, 300)])
def test_upscale_rejects_series_with_missing_or_truncated_file(
    run_upscale, series_files, tmp_path, index, truncate_at
):
    damaged_file = series_files[3][index]
    if truncate_at is None:
        damaged_file.unlink()
    else:
        damaged_file.write_bytes(damaged_file.read_bytes()[:truncate_at])
    status, output = run_upscale("export", "out")
    assert status == 1
    assert "incomplete" in output or damaged_file.name in output
    assert (tmp_path / "out/series-5.nii.gz").exists()


def test_upscale_error_names_missing_dicom_extra(run_upscale, series_files, monkeypatch):
    monkeypatch.setitem(sys.modules, "dcm2niix", None)
    assert "dicom extra" in run_upscale(series_files[3][0], "out.nii")[1]


def test_evaluate_groups_dicom_series_by_patient(series_files, make_phantom, tmp_path):
    write_series(tmp_path / "export", 7, make_phantom(7, (20, 24, 12)), patient="Roe")
    results = srzoo.evaluate(data=tmp_path / "export")
    assert results.case_count == 3
    assert results.subject_count == 2


def test_upscale_converts_all_real_dicom_files(run_upscale, real_data_directory):
    files = sorted((real_data_directory / "formats").rglob("*.dcm"))
    assert len(files) > 15
    for index, path in enumerate(files):
        status, output = run_upscale(path, f"{index}.nii")
        assert status == 0, output
    # These are one image in several transfer syntaxes.
    expected, *other_encodings = (
        nib.load(f"{index}.nii").get_fdata()
        for index, path in enumerate(files)
        if "MR_small" in path.name
    )
    for actual in other_encodings:
        np.testing.assert_array_equal(actual, expected)


def test_upscale_reads_slice_thickness_from_dicom(run_command, make_phantom, tmp_path):
    for index, path in enumerate(
        write_series(tmp_path / "export", 1, make_phantom(0, (20, 24, 6)))
    ):
        dataset = pydicom.dcmread(path)
        dataset.update({"SliceThickness": 4, "ImagePositionPatient": [5 * index, -20, 30]})
        dataset.save_as(path)
    status, output = run_command("upscale", tmp_path / "export", tmp_path / "out", voxel_size=2)
    assert status == 0, output
    assert "slices 4 mm thick (from DICOM)" in output
    assert "sinc profile (a 3D acquisition, from DICOM)" in output
    assert "SliceThickness" not in (tmp_path / "out/series-1.json").read_text()
    assert nib.load(tmp_path / "out/series-1.nii.gz").shape == (18, 20, 15)


def edit_tags(path, target=None, **tags):
    dataset = pydicom.dcmread(path)
    dataset.update(tags)
    dataset.save_as(target or path)
    return dataset


def write_time_series(directory, volume, volume_count):
    """Write `volume_count` copies of `volume`, with consecutive instance numbers."""
    paths = []
    for time_index, (index, path) in itertools.product(
        range(volume_count), enumerate(write_series(directory, 1, volume))
    ):
        number = time_index * volume.shape[2] + index + 1
        tags = {"InstanceNumber": number, "AcquisitionNumber": time_index + 1}
        paths.append(directory / f"T{number:03}")
        edit_tags(path, paths[-1], SOPInstanceUID=generate_uid(entropy_srcs=[str(number)]), **tags)
    for path in directory.glob("IM*"):
        path.unlink()
    return paths


def get_rejection_message(run_upscale, tmp_path):
    status, output = run_upscale("export", "out")
    assert status == 1, output
    assert not (tmp_path / "out").exists()
    assert "DICOM series 1 in export" in output
    assert "scratch" not in output
    return output


def test_upscale_tolerates_non_image_objects_and_missing_preambles(run_upscale, series_files):
    run_upscale(series_files[3][0], "expected.nii")
    raw_object = edit_tags(
        series_files[3][0],
        series_files[3][0].with_name("XX_1"),
        InstanceNumber=0,
        SOPInstanceUID="1.2",
    )
    raw_object.SOPClassUID = raw_object.file_meta.MediaStorageSOPClassUID = (
        pydicom.uid.RawDataStorage
    )
    del raw_object.PixelData
    raw_object.save_as(series_files[3][0].with_name("XX_1"))
    for path in series_files[3]:
        dataset = pydicom.dcmread(path)
        dataset.preamble = None
        del dataset.file_meta
        pydicom.dcmwrite(
            path,
            pydicom.Dataset(dataset),
            implicit_vr=True,
            little_endian=True,
            force_encoding=True,
        )
    assert series_files[3][0].read_bytes().startswith(b"\x08\0")
    assert run_upscale("export", "out")[0] == 0
    np.testing.assert_array_equal(
        nib.load("out/series-3.nii.gz").dataobj, nib.load("expected.nii").dataobj
    )


def test_upscale_phase_only_series_keeps_values_and_postfix(run_upscale, make_phantom, tmp_path):
    for path in write_series(
        tmp_path / "export", 1, volume := make_phantom(0, (20, 24, 4)).round()
    ):
        edit_tags(path, ImageType=["ORIGINAL", "PRIMARY", "P", "ND"])
    assert run_upscale("export", "out")[0] == 0
    np.testing.assert_array_equal(
        np.unique(nib.load("out/series-1_ph.nii.gz").dataobj), np.unique(volume)
    )
    sidecar = (tmp_path / "out/series-1_ph.json").read_text()
    assert "PHASE" in sidecar
    assert "Doe" not in sidecar


def test_upscale_recovers_spacing_from_rounded_positions(run_upscale, make_phantom, tmp_path):
    for index, path in enumerate(
        write_series(tmp_path / "export", 1, make_phantom(0, (20, 24, 16)))
    ):
        edit_tags(path, ImagePositionPatient=[round(1.24 * index, 1), -20, 30])
    assert run_upscale("export", "out.nii")[0] == 0
    result = nib.load("out.nii")
    positions = [-nib.affines.apply_affine(result.affine, [0, 0, index])[0] for index in range(16)]
    np.testing.assert_allclose(sorted(positions), 1.24 * np.arange(16), atol=0.05)


@pytest.mark.parametrize(
    ("get_tags", "expected_message"),
    [
        (lambda index: {"ImagePositionPatient": [4 * index, -20 + index, 30]}, "sheared"),
        (
            lambda index: {"ImagePositionPatient": [4 * index + 4 * (index > 2), -20, 30]},
            "4 to 8 mm apart",
        ),
        (lambda index: {"SamplesPerPixel": 3}, "in colour"),
    ],
)
def test_upscale_rejects_sheared_uneven_or_colour_series(
    run_upscale, make_phantom, tmp_path, get_tags, expected_message
):
    for index, path in enumerate(
        write_series(tmp_path / "export", 1, make_phantom(0, (20, 24, 6)))
    ):
        edit_tags(path, **get_tags(index))
    assert expected_message in get_rejection_message(run_upscale, tmp_path)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda paths: [path.unlink() for path in paths[8:12]], "a volume is missing"),
        (lambda paths: paths[-1].write_bytes(paths[-1].read_bytes()[:300]), "T020 cannot be read"),
        (lambda paths: paths[-1].unlink(), "occur 5 times, and others 4"),
        (
            lambda paths: [
                edit_tags(path, InstanceNumber=index % 4 + 1) for index, path in enumerate(paths)
            ],
            "repeat",
        ),
    ],
)
def test_upscale_rejects_incomplete_time_series(
    run_upscale, make_phantom, tmp_path, corrupt, expected_message
):
    paths = write_time_series(tmp_path / "export", make_phantom(0, (20, 24, 4)), 5)
    assert run_upscale("export", "complete.nii")[0] == 0
    assert nib.load("complete.nii").shape == (48, 40, 4, 5)
    corrupt(paths)
    assert expected_message in get_rejection_message(run_upscale, tmp_path)


def test_upscale_dicom_file_finds_series_across_two_directories(
    run_upscale, series_files, tmp_path
):
    (tmp_path / "next").mkdir()
    for path in series_files[5][8:]:
        path.rename(tmp_path / "next" / path.name)
    assert run_upscale(series_files[5][0], "out.nii")[0] == 0
    assert nib.load("out.nii").shape[2] == 12


def test_upscale_separates_patients_with_same_series_number(
    run_upscale, series_files, make_phantom, tmp_path
):
    run_upscale("export", "out", series=5)
    for path in write_series(tmp_path / "roe", 5, make_phantom(9, (20, 24, 12)), patient="Roe"):
        path.rename(tmp_path / "export" / f"A{path.name}")
    assert run_upscale("export", "out", series=5)[0] == 0
    means = sorted(nib.load(path).get_fdata().mean() for path in tmp_path.glob("out/series-5-*.gz"))
    assert means == pytest.approx(
        sorted(make_phantom(seed, (20, 24, 12)).mean() for seed in (5, 9)), abs=1
    )


def test_upscale_writes_each_plane_of_localiser(run_upscale, make_phantom, tmp_path):
    for index, path in enumerate(
        write_series(tmp_path / "export", 1, make_phantom(0, (20, 24, 6)))[3:]
    ):
        edit_tags(
            path, ImageOrientationPatient=[1, 0, 0, 0, 1, 0], ImagePositionPatient=[0, 0, 8 * index]
        )
    assert run_upscale("export", "out")[0] == 0
    assert [nib.load(path).shape[2] for path in tmp_path.glob("out/*.gz")] == [3, 3]


def test_upscale_converts_stopped_series_with_volume_count(run_upscale, make_phantom, tmp_path):
    for path in write_time_series(tmp_path / "export", make_phantom(0, (20, 24, 4)), 3):
        edit_tags(path, NumberOfTemporalPositions=6)
    status, output = run_upscale("export", "out.nii")
    assert status == 0, output
    assert "3 volumes of the 6" in output
    assert nib.load("out.nii").shape == (48, 40, 4, 3)


def write_philips_diffusion(directory, volume, gradients, get_instance_number):
    """Write one volume for each of `gradients`, (b, x, y, z), scaled by its index plus 1."""
    paths = write_time_series(directory, volume, len(gradients))
    for index, path in enumerate(paths):
        volume_index, slice_index = divmod(index, volume.shape[2])
        b_value, *direction = gradients[volume_index]
        dataset = edit_tags(
            path,
            Manufacturer="Philips Medical Systems",
            ImageType=["ORIGINAL", "PRIMARY", "M_SE", "M", "SE"],
            MRAcquisitionType="2D",
            AcquisitionNumber=1,
            InstanceNumber=get_instance_number(slice_index, volume_index),
            DiffusionBValue=b_value,
            DiffusionGradientOrientation=direction,
        )
        dataset.PixelData = (dataset.pixel_array * (volume_index + 1)).tobytes()
        dataset.private_block(0x2001, "Philips Imaging DD 001", True).add_new(3, "FL", b_value)
        block = dataset.private_block(0x2005, "Philips MR Imaging DD 001", True)
        for offset, component in enumerate(direction):
            block.add_new(0xB0 + offset, "FL", component)
        dataset.save_as(path)


GRADIENTS = [(0, 0, 0, 0), (1000, 1, 0, 0), (1000, 0, 1, 0), (1000, 0, 0, 1)]


@pytest.mark.parametrize(
    "get_instance_number",
    [
        lambda slice_index, volume_index: 5 * slice_index + volume_index + 1,
        lambda slice_index, volume_index: 100 * volume_index**2 + slice_index + 1,
    ],
)
def test_upscale_converts_series_with_gaps_in_instance_numbers(
    run_upscale, make_phantom, tmp_path, get_instance_number
):
    volume = make_phantom(0, (20, 24, 4)).round()
    write_philips_diffusion(tmp_path / "export", volume, GRADIENTS, get_instance_number)
    status, output = run_upscale("export", "out")
    assert status == 0, output
    means = nib.load("out/series-1.nii.gz").get_fdata().mean((0, 1, 2))
    assert means / means[0] == pytest.approx([1, 2, 3, 4], rel=1e-4)
    assert np.loadtxt("out/series-1.bval").tolist() == [0, 1000, 1000, 1000]


def test_upscale_omits_repeated_adc_file(run_upscale, make_phantom, tmp_path):
    write_philips_diffusion(
        tmp_path / "export",
        make_phantom(0, (20, 24, 4)),
        [*GRADIENTS, (1000, 0, 0, 0)],
        lambda slice_index, volume_index: 5 * slice_index + volume_index + 1,
    )
    status, output = run_upscale("export", "out")
    assert status == 0, output
    assert "left out the volume that the scanner derived" in output
    assert [path.name for path in tmp_path.glob("out/*.gz")] == ["series-1.nii.gz"]
    assert nib.load("out/series-1.nii.gz").shape[3] == len(np.loadtxt("out/series-1.bval")) == 4


def make_item(**tags):
    (item := pydicom.Dataset()).update(tags)
    return [item]


@pytest.mark.parametrize(("slice_count", "is_compressed"), [(1, False), (3, False), (3, True)])
def test_upscale_writes_each_plane_of_enhanced_localiser(
    run_upscale, series_files, make_phantom, tmp_path, slice_count, is_compressed
):
    (path,) = write_series(tmp_path / "export", 1, make_phantom(0, (20, 24, 1)))
    dataset = pydicom.dcmread(path)
    del dataset.ImageOrientationPatient, dataset.ImagePositionPatient
    dataset.SOPClassUID = pydicom.uid.EnhancedMRImageStorage
    dataset.update({"Manufacturer": "Siemens Healthineers", "SoftwareVersions": "syngo MR XA30"})
    orientations = [[0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1], [1, 0, 0, 0, 1, 0]]
    frames = list(itertools.product(range(3), range(slice_count)))
    dataset.PerFrameFunctionalGroupsSequence = [
        make_item(
            FrameContentSequence=make_item(
                InStackPositionNumber=index + 1, DimensionIndexValues=[axis + 1, index + 1]
            ),
            PlaneOrientationSequence=make_item(ImageOrientationPatient=orientations[axis]),
            PlanePositionSequence=make_item(ImagePositionPatient=[*8 * index * np.eye(3)[axis]]),
        )[0]
        for axis, index in frames
    ]
    pixels = [np.full((20, 24), 100 * axis + index + 1, np.uint16) for axis, index in frames]
    dataset.set_pixel_data(np.stack(pixels), "MONOCHROME2", 16)
    if is_compressed:
        dataset.compress(RLELossless)
    dataset.save_as(path, enforce_file_format=True)
    status, output = run_upscale("export", "out")
    assert status == 0, output
    assert len(list(tmp_path.glob("out/*.gz"))) == 5
    for image in map(nib.load, tmp_path.glob("out/series-1-*.gz")):
        axis = np.abs(image.affine[:3, 2]).argmax()
        values = np.atleast_3d(image.get_fdata())[0, 0]
        positions = np.abs(image.affine[axis, 3] + image.affine[axis, 2] * np.arange(slice_count))
        assert values == pytest.approx(100 * axis + positions / 8 + 1, abs=1e-3)
