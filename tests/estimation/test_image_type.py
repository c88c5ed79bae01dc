"""Image type inference: only an intensity image goes through a network."""

import dataclasses
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from srzoo.datasets.case import UnusableCaseError
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.directory import read_ground_truth
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.estimation.image_type import has_non_intensity_name, infer_image_type
from srzoo.estimation.image_type_detection import has_bounded_values
from srzoo.geometry.grid import Grid
from srzoo.geometry.labels import resample_nearest
from srzoo.geometry.transforms import RigidTransform
from srzoo.geometry.volume import ImageType, Volume
from srzoo.inference.alignment import Alignment
from srzoo.inference.problem import Metadata, Reconstruction
from srzoo.io.reading import open_scan

SHAPE = (32, 28, 10)
RNG = np.random.default_rng(0)
X, Y, Z = np.indices(SHAPE)
RADIUS = np.hypot(X - 15.5, Y - 13.5)
HEAD = RADIUS < 11
SCAN = 900 * generate_isotropic(98).ground_truth.voxels[:32, :28, :10]
POINTS = np.zeros(SHAPE, np.uint8)
POINTS[[5, 9, 20], [4, 14, 9], [1, 5, 5]] = 2, 3, 4
FIELD = (450 * np.sin(X / 9) * np.cos(Y / 7) * HEAD).astype("f4")
NOISE = np.random.default_rng(1).integers(0, 4096, SHAPE)
FRACTION = (SCAN / SCAN.max()).astype("f4")
MP2RAGE = np.where(HEAD, 300 + 3500 * FRACTION, NOISE).astype("i2")
CT = np.select([RADIUS < 9, HEAD, RADIUS < 15], [SCAN / 10, 2000, -1000], -2048).astype("i2")


@pytest.fixture
def run_upscale(run_command, tmp_path):
    def upscale(voxels, name="in", dtype=None, intent=0, sidecar=None, **flags):
        image = nib.Nifti1Image(voxels, np.diag([1, 1, 4, 1]), dtype=dtype or voxels.dtype)
        image.header["intent_code"] = intent
        nib.save(image, input_path := tmp_path / f"{name}.nii")
        if sidecar:
            input_path.with_suffix(".json").write_text(json.dumps(sidecar))
        status, output = run_command(
            "upscale", input_path, tmp_path / "out.nii", overwrite=True, **flags
        )
        assert status == 0, output
        return nib.load(input_path).get_fdata(), nib.load(tmp_path / "out.nii").get_fdata(), output

    return upscale


LABELS = {
    "saved from floats": {"voxels": HEAD.astype(float), "dtype": "i2"},
    "several, saved from floats": {"voxels": HEAD * (1.0 + X // 5), "dtype": "u1"},
    "named after its image": {"voxels": HEAD.astype("u1"), "name": "lesion_ADC"},
    "single points": {"voxels": POINTS},
    "the first mask empty": {"voxels": np.stack([0 * HEAD, HEAD, ~HEAD], 3).astype("u1")},
    "large ids": {"voxels": HEAD * (576_073_720.0 + X // 3)},
    "parcels two voxels wide": {
        "voxels": RNG.permutation(2240).reshape(16, 14, 10).repeat(2, 0).repeat(2, 1).astype("i2")
    },
    "negative labels": {"voxels": (X // 8 - 2).astype("i1")},
    "a mask of 0.5 in NaN": {"voxels": np.where(HEAD, 0.5, np.where(X > 3, 0, np.nan))},
}
WRAPPED = np.angle(np.exp(1j * (X / 3 + RNG.normal(0, 0.3, SHAPE))))
PHASES = {
    "radians": {"voxels": WRAPPED.astype("f4")},
    "twelve bits": {"voxels": ((WRAPPED / np.pi + 1) * 2047.5).astype("u2")},
    "twelve bits, with noise for air": {
        "voxels": np.where(HEAD, (X / 7 + Y / 30) % 1 * 4095, NOISE).astype("u2")
    },
    "by its entity": {"voxels": SCAN, "name": "sub-1_part-phase_T1w"},
    "by its sidecar": {"voxels": SCAN, "sidecar": {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}},
}


@pytest.mark.parametrize("case", [*LABELS, *PHASES])
def test_upscale_preserves_label_and_phase_values(run_upscale, case):
    before, after, output = run_upscale(**(LABELS | PHASES)[case])
    np.testing.assert_array_equal(after, before.repeat(2, 0).repeat(2, 1))
    assert (ImageType.LABELS if case in LABELS else ImageType.PHASE).value in output


MAPS = {
    "probabilities": {"voxels": (1 / (1 + np.exp(2 * (RADIUS - 8)))).astype("f4")},
    "a field in Hz": {"voxels": FIELD, "name": "gre_e2_fieldmaphz"},
    **{
        name: {"voxels": SCAN, "name": name}
        for name in (
            *("sub-1_model-tensor_param-fa_dwimap", "sub-1_MWFmap", "sub-1_cbf", "sub-1_MTsat"),
            *("ADC", "T1map", "sub-1_T1rho", "dti_MD"),
        )
    },
    **{
        value: {"voxels": MP2RAGE, "sidecar": {"ImageType": ["DERIVED", "PRIMARY", "ASL", value]}}
        for value in ("SUBTRACTION", "SUB", "RELCBF", "RCBF", "T1 MAP")
    },
    "by a unit of flow": {"voxels": SCAN, "sidecar": {"Units": "mL/100g/min"}},
    "CT by its modality": {"voxels": SCAN, "sidecar": {"Modality": "CT"}},
    "CT by its values": {"voxels": CT},
    "PET": {"voxels": SCAN, "sidecar": {"Modality": "PT"}},
    "by its unit": {"voxels": SCAN, "sidecar": {"Units": "Hz"}},
    "a statistic": {"voxels": RNG.normal(size=SHAPE).astype("f4"), "intent": 5},
    "faint probabilities, by name": {"voxels": SCAN / 2000, "name": "sub-1_label-GM_probseg"},
    "a warp": {"voxels": np.stack([FIELD, -FIELD, 1e30 * HEAD], 3)[:, :, :, None], "intent": 1007},
}


@pytest.mark.parametrize("case", MAPS)
@pytest.mark.parametrize("flags", [{}, {"voxel_size": 1.7}])
def test_upscale_keeps_parameter_maps_within_input_range(run_upscale, case, flags):
    before, after, output = run_upscale(**MAPS[case], **flags)
    tolerance = 1e-6 * np.ptp(before)
    assert before.min() - tolerance <= after.min() < after.max() <= before.max() + tolerance
    assert "linear interpolation" in output
    assert (ImageType.NON_MR.value in output) == case.startswith(("CT", "PET"))


UNDECLARED = {
    "anisotropy": {"voxels": np.where(HEAD, 0.1 + 0.85 * FRACTION**0.3 * (X % 8 < 4), 0)},
    "a clipped scan": {"voxels": np.minimum(1, HEAD * SCAN / np.quantile(HEAD * SCAN, 0.99))},
    "percentages": {"voxels": 100 / (1 + np.exp(4 * (RADIUS - 8)))},
    "a field in Hz": {"voxels": FIELD},
    "a map's word within its name": {"voxels": SCAN * (X % 8 < 4), "name": "adc_registered"},
}


@pytest.mark.parametrize("case", UNDECLARED)
def test_upscale_clips_possible_map_to_input_range(run_upscale, case):
    before, after, output = run_upscale(**UNDECLARED[case])
    assert np.float32(before.min()) <= after.min() < after.max() <= np.float32(before.max())
    assert ImageType.INTENSITY.value in output
    assert "clipped to the input's range" in output


@pytest.mark.parametrize("offset", [-32768, -1000, -400, -100, 0, 2048])
def test_has_bounded_values_ignores_offset(offset):
    assert not has_bounded_values(SCAN + offset)
    assert not has_bounded_values(SCAN * HEAD + offset)
    assert has_bounded_values(FIELD + offset)


@pytest.mark.parametrize("flags", [{"name": "sub-1_T1w"}, {"labels": "no"}])
def test_upscale_does_not_clip_declared_intensity(run_upscale, flags):
    before, after, _ = run_upscale(**UNDECLARED["anisotropy"], **flags)
    assert after.max() > 1.01 * before.max()


@pytest.mark.parametrize("order", [1, -1])
def test_upscale_rejects_series_of_magnitude_and_phase(run_command, write_nifti, tmp_path, order):
    write_nifti(path := tmp_path / "in.nii", np.stack([SCAN, WRAPPED][::order], 3))
    status, output = run_command("upscale", path, tmp_path / "out.nii", checkpoint="spline")
    assert status == 1
    assert "both phase and magnitude volumes" in output
    with pytest.raises(UnusableCaseError, match="both phase and magnitude volumes"):
        read_ground_truth(open_scan(path), DegradationConfig(), None)


def test_infer_image_type_does_not_load_schema_for_plain_name(write_nifti, tmp_path, monkeypatch):
    monkeypatch.delattr("srzoo.estimation.image_type.load_bids_schema")
    write_nifti(tmp_path / "scan.nii.gz", SCAN)
    scan = open_scan(tmp_path / "scan.nii.gz")
    assert infer_image_type(scan, SCAN, scan.read).value is ImageType.INTENSITY


def test_has_non_intensity_name_separates_maps_from_their_source_images():
    assert all(has_non_intensity_name(Path(x)) for x in ("a_MTsat.nii", "ADC.nii", "a_mask.nii"))
    names = ("a_UNIT1", "a_MTR", "vfa_FA15", "patient_AD", "sub-1_acq-t1map_T1w", "fieldmap_mag")
    assert not any(has_non_intensity_name(Path(f"{name}.nii")) for name in names)


def test_upscale_keeps_point_labels_on_coarser_grid(run_command, write_nifti, tmp_path):
    labels, affine = np.zeros((64, 64, 9), np.uint8), np.diag([0.5, 0.5, 3, 1])
    indices = np.array([(4 + 5 * i, 60 - 3 * i - i // 2, 4) for i in range(12)])
    labels[*indices.T] = np.arange(1, 13)
    write_nifti(tmp_path / "in.nii", labels, affine)
    assert run_command("upscale", tmp_path / "in.nii", tmp_path / "out.nii", voxel_size=1)[0] == 0
    result = nib.load(tmp_path / "out.nii")
    assert np.unique(result.dataobj).tolist() == list(range(13))
    for label, index in enumerate(indices, start=1):
        centre = np.argwhere(result.get_fdata() == label).mean(0)
        offset = nib.affines.apply_affine(result.affine, centre) - index * [0.5, 0.5, 3]
        assert np.abs(offset).max() <= 0.5  # Half an output voxel.


@pytest.mark.parametrize("angle", [0, 20])
def test_resample_nearest_keeps_adjacent_enclosed_and_repeated_labels(angle):
    labels = np.zeros((24, 24, 24), np.int16)
    labels[9, 9, 9:11] = 1, 2  # In one output voxel.
    labels[13:20, 13:20, 13:20], labels[15, 15, 15] = 3, 4
    labels[[6, 6, 18], [6, 18, 6], [18, 6, 6]] = 5
    source = Grid(labels.shape, np.eye(4))
    target = source.with_voxel_size(3).transform(RigidTransform((0, 0, angle), centre=(12, 12, 12)))
    result = resample_nearest(Volume(labels, source, ImageType.LABELS), target)
    assert [np.sum(result == label) for label in (1, 2, 4, 5)] == [1, 1, 1, 3]
    assert 3 in result


@pytest.mark.parametrize(
    "case",
    [
        {"voxels": SCAN.astype("i2"), "name": "liver_arterial_phase"},
        {"voxels": SCAN, "name": "dixon_in_phase"},
        *({"voxels": MP2RAGE, "name": name} for name in ("in", "sub-1_UNIT1", "sub-1_T1w")),
        {"voxels": MP2RAGE - 2048},
        {"voxels": np.stack([MP2RAGE, SCAN], 3)},
        {"voxels": SCAN - 1024},
        {"voxels": CT, "sidecar": {"Modality": "MR"}},
        {"voxels": WRAPPED, "sidecar": {"ImageType": ["DERIVED", "PRIMARY", "M", "UNI"]}},
        {"voxels": SCAN, "sidecar": {"Units": "n/a", "ImageType": ["DERIVED", "IN_PHASE"]}},
        {"voxels": SCAN / SCAN.max()},
        {"voxels": (SCAN - SCAN.mean()) / SCAN.std()},
        {"voxels": (SCAN / 30).astype("u1")},
        {"voxels": (1000 * np.exp(-(RADIUS**2) / 50)).astype("i2")},
        {"voxels": np.stack([HEAD, SCAN], 3).astype("i2")},
    ],
)
def test_infer_image_type_detects_intensity_despite_name_or_scaling(run_upscale, case):
    assert ImageType.INTENSITY.value in run_upscale(**case, checkpoint="bicubic")[2]


def test_infer_image_type_separates_real_scans_from_masks(real_data_directory):
    paths = [
        path
        for name in ("mr", "mr3d", "multicontrast", "exams", "thick", "series")
        for path in (real_data_directory / name).rglob("*.gz")
    ]
    paths += [
        *real_data_directory.glob("mr/test/*.png"),
        *real_data_directory.glob("formats/nifti-jl/avg*"),
    ]
    for path in paths:
        scan = open_scan(path)
        renamed = dataclasses.replace(scan, name="a.nii")
        image_type = infer_image_type(renamed, next(scan.read()), scan.read).value
        assert image_type is (ImageType.LABELS if "mask" in path.name else ImageType.INTENSITY), (
            path
        )


@pytest.mark.parametrize("flags", [{}, {"scale": 5}, {"voxel_size": 0.7}])
def test_upscale_does_not_dilate_skull_stripped_brain(run_upscale, flags):
    before, after, _ = run_upscale((SCAN + 50) * HEAD, **flags)
    brain = ndimage.zoom(
        before > 0, np.divide(after.shape, SHAPE), order=0, grid_mode=True, mode="nearest"
    )
    assert not after[~ndimage.binary_dilation(brain, iterations=3 if flags else 1)].any()
    assert np.mean(after > 0) < (1.2 if flags else 1.001) * np.mean(before > 0)


def test_upscale_shares_declared_slice_axis_between_files_on_one_grid(run_command, tmp_path):
    (tmp_path / "in").mkdir()
    image = nib.Nifti1Image(SCAN[:10, :10], np.eye(4))
    image.header.set_dim_info(slice=0)
    nib.save(image, tmp_path / "in/t1.nii")
    nib.save(nib.MGHImage((SCAN[:10, :10] > 400).astype("u1"), np.eye(4)), tmp_path / "in/a.mgz")
    assert run_command("upscale", tmp_path / "in", tmp_path / "out", checkpoint="spline")[0] == 0
    assert {nib.load(path).shape for path in (tmp_path / "out").iterdir()} == {(10, 20, 20)}


def test_alignment_apply_keeps_point_labels():
    labels = np.zeros((12, 12, 12), np.uint8)
    labels[[2, 6, 9], [3, 8, 5], [2, 6, 9]] = 1, 2, 3
    volume = Volume(labels, Grid(labels.shape, np.eye(4)), ImageType.LABELS)
    alignment = Alignment(volume.grid.with_voxel_size(3), RigidTransform((0, 0, 5)))
    result = alignment.apply(Reconstruction(volume, Metadata()), "nearest")
    assert np.unique(result.volume.voxels).tolist() == [0, 1, 2, 3]
