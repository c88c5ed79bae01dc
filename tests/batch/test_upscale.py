import gzip
import os
import subprocess
import sys
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import srzoo
from srzoo.geometry.resampling import upsample_bilinear
from srzoo.inference.plan import Plan

BICUBIC = srzoo.load("bicubic")


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", ">i2", "<u2", ">u4", "i8", ">f4", "f8", "c8", ">c16"]
)
def test_upscale_writes_any_dtype_as_scaled_float32(run_upscale, make_phantom, dtype):
    raw_voxels = (make_phantom() / 10).astype(dtype)
    header = nib.Nifti1Header(endianness=">" if dtype[0] == ">" else "<")
    image = nib.Nifti1Image(raw_voxels, np.eye(4), header, dtype=raw_voxels.dtype)
    image.header.set_slope_inter(2.5, 7)
    nib.save(image, "in.nii")
    assert run_upscale("in.nii", "out.nii")[0] == 0
    result = nib.load("out.nii")
    assert result.get_data_dtype() == np.float32
    np.testing.assert_allclose(result.get_fdata(), BICUBIC.upscale(raw_voxels * 2.5 + 7), rtol=1e-5)


@pytest.mark.parametrize(
    "shape", [(8, 6), (8, 6, 1), (8, 6, 5, 3), (8, 6, 5, 1, 2), (8, 6, 5, 2, 3)]
)
def test_upscale_accepts_two_to_five_dimensions(run_upscale, shape):
    image = nib.Nifti1Image(np.random.default_rng(0).random(shape, np.float32), np.eye(4))
    nib.save(image, "in.nii.gz")
    assert run_upscale("in.nii.gz", "out.nii.gz")[0] == 0
    expected = BICUBIC.upscale(image.get_fdata())
    np.testing.assert_array_equal(nib.load("out.nii.gz").get_fdata(), expected)
    np.testing.assert_array_equal(BICUBIC.upscale(image).get_fdata(), expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("a.png", "u1"),
        ("a.PNG", "u2"),
        ("a.tif", "u1"),
        ("a.tiff", ">u2"),
        ("a.tif", "f4"),
        ("a.bmp", "u1"),
    ],
)
def test_upscale_preserves_raster_bit_depth(run_upscale, make_phantom, name, dtype):
    pixels = (make_phantom(shape=(32, 24, 1))[..., 0] * (0.25 if dtype == "u1" else 60)).astype(
        dtype
    )
    Image.fromarray(pixels).save(name)
    assert run_upscale(name, f"out-{name}")[0] == 0
    with Image.open(f"out-{name}") as result:
        assert np.asarray(result).dtype == pixels.dtype.newbyteorder("=")
        np.testing.assert_allclose(result, BICUBIC.upscale(pixels), atol=0.5)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P"])
def test_upscale_reads_grey_raster_in_any_mode(run_upscale, make_phantom, mode):
    image = Image.fromarray((make_phantom()[..., 0] / 4).astype(np.uint8))
    image.convert(mode).save("in.png")
    assert run_upscale("in.png", "out.png")[0] == 0
    with Image.open("out.png") as result:
        np.testing.assert_allclose(result, BICUBIC.upscale(image), atol=0.5)


def test_upscale_applies_jpeg_orientation_and_drops_exif_text(run_upscale, make_phantom, tmp_path):
    exif = Image.Exif()
    exif.update({274: 6, 315: "Jane Doe"})
    pixels = (make_phantom(shape=(32, 24, 1))[..., 0] / 4).astype(np.uint8)
    Image.fromarray(pixels).save("in.jpg", exif=exif, dpi=(100, 100))
    assert run_upscale("in.jpg", "out.jpg")[0] == 0
    with Image.open("out.jpg") as result:
        assert result.size == (64, 48)
        assert result.info["dpi"] == (200, 200)
    assert b"Jane" not in (tmp_path / "out.jpg").read_bytes()


def test_upscale_reads_tiff_pages_as_slices(run_upscale, make_phantom):
    first_page, *pages = map(Image.fromarray, np.moveaxis(make_phantom().astype(np.uint16), 2, 0))
    first_page.save("in.tif", save_all=True, append_images=pages)
    assert "cannot hold" in run_upscale("in.tif", "out.png")[1]
    assert run_upscale("in.tif", "out.tif")[0] == 0
    with Image.open("out.tif") as result:
        assert result.n_frames == 3
        assert result.size == (64, 64)


@pytest.mark.parametrize("name", ["sub-1_dseg.nii", "drawn by hand.nii"])
def test_upscale_uses_nearest_neighbour_for_label_map(run_upscale, write_nifti, tmp_path, name):
    labels = np.array([[0, 2**24 + 1], [17, 4]], np.int32).repeat(8, 0).repeat(8, 1)[..., None]
    write_nifti(tmp_path / name, labels)
    assert "nearest neighbour" in run_upscale(name, "out.nii")[1]
    np.testing.assert_array_equal(nib.load("out.nii").dataobj, labels.repeat(2, 0).repeat(2, 1))
    assert "nearest neighbour" not in run_upscale(name, "smooth.nii", labels="no")[1]


@pytest.mark.parametrize("name", ["brainmask.nii", "T1_masked.nii", "sub-1_acq-seg_T1w.nii"])
def test_upscale_does_not_infer_mask_from_filename_alone(
    run_upscale, write_nifti, make_phantom, tmp_path, name
):
    write_nifti(tmp_path / name, make_phantom().astype(np.int16))
    status, output = run_upscale(name, "out.nii")
    assert status == 0
    assert "nearest neighbour" not in output


@pytest.fixture
def input_directory(tmp_path, make_phantom, write_nifti):
    """A directory of six images in various formats, with sidecars and unrelated files."""
    root = tmp_path / "étude 1"
    path = write_nifti(root / "sub-1/dwi/scan.nii.gz", make_phantom(0))
    path.rename(path.with_name("scan.Nii.GZ"))
    for name in ("scan.bval", "scan.bvec", "notes.zip", ".DS_Store", "._scan.nii.gz"):
        path.with_name(name).write_text(name)
    path.with_name("scan.json").write_text('{"EchoTime": 0.1}')
    nib.save(nib.Nifti1Pair(make_phantom(1), np.eye(4)), root / "PAIR.HDR")
    nib.save(nib.MGHImage(make_phantom(2), np.eye(4)), root / "brain.mgz")
    for name in ("a.png", "b.tif", "c.jpg"):
        Image.fromarray((make_phantom(3)[..., 0] / 4).astype(np.uint8)).save(root / name)
    return root


def test_upscale_reproduces_directory_layout_with_sidecars(run_upscale, input_directory, tmp_path):
    status, output = run_upscale(input_directory, "out")
    assert status == 0
    assert "Left out 1 file" in output
    assert "notes.zip" in output
    unrelated_names = ("notes.zip", ".DS_Store", "._scan.nii.gz")
    expected = [name for name in list_files(input_directory) if not name.endswith(unrelated_names)]
    assert list_files(tmp_path / "out") == expected
    assert (tmp_path / "out/sub-1/dwi/scan.bval").read_text() == "scan.bval"


def test_upscale_skips_only_outputs_of_same_model(run_upscale, input_directory):
    run_upscale(input_directory, input_directory / "x2")
    status, output = run_upscale(input_directory, input_directory / "x2")
    assert status == 0
    assert output.splitlines()[-1] == "Skipped 6 files, already up to date."
    status, output = run_upscale(input_directory, input_directory / "x2", checkpoint="zero-fill")
    assert status == 1
    assert output.count("pass --overwrite") == 6


def test_upscale_skips_by_content_not_modification_time(run_upscale, input_directory, make_phantom):
    run_upscale(input_directory, "out")
    os.utime(input_directory / "a.png", (2**31, 2**31))
    nib.save(nib.MGHImage(make_phantom(9), np.eye(4)), input_directory / "brain.mgz")
    os.utime(input_directory / "brain.mgz", (0, 0))
    (input_directory / "sub-1/dwi/scan.json").write_text('{"Units": "Hz"}')
    status, output = run_upscale(input_directory, "out")
    assert status == 1
    assert output.count("made from other content") == 2
    assert "Skipped 4 files" in output


def test_upscale_rejects_concurrent_write_to_same_output(run_upscale, input_directory, monkeypatch):
    reconstruct_volumes, concurrent_results = Plan.reconstruct_volumes, []

    def run_concurrent_command(*args):
        monkeypatch.setattr(Plan, "reconstruct_volumes", reconstruct_volumes)
        concurrent_results.append(run_upscale(input_directory / "b.tif", "out.png", overwrite=True))
        return reconstruct_volumes(*args)

    monkeypatch.setattr(Plan, "reconstruct_volumes", run_concurrent_command)
    assert run_upscale(input_directory / "a.png", "out.png")[0] == 0
    [(status, output)] = concurrent_results
    assert status == 1
    assert "Another command is writing" in output


def test_upscale_removes_partial_files_of_killed_command(run_upscale, input_directory, tmp_path):
    program = (
        "import os, pathlib; from srzoo import atomic_io; path = pathlib.Path('out/a.png')\n"
        "with atomic_io.lock_output(path), atomic_io.open_atomic(path): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program])
    assert len(list_files(tmp_path / "out")) == 2
    assert run_upscale(input_directory / "a.png", "out/a.png")[0] == 0
    assert list_files(tmp_path / "out") == ["a.png"]


def test_upscale_reports_invalid_file_and_continues(run_upscale, input_directory, tmp_path):
    (input_directory / "broken.nii").write_bytes(b"not a scan" * 100)
    status, output = run_upscale(input_directory, "out")
    assert status == 1
    assert "broken.nii is not an image" in output
    assert len(list_files(tmp_path / "out")) == 10


def test_upscale_replaces_output_only_with_overwrite(run_upscale, input_directory, tmp_path):
    (tmp_path / "out.png").write_text("existing")
    assert run_upscale(input_directory / "a.png", "out.png")[0] == 1
    assert (tmp_path / "out.png").read_text() == "existing"
    assert run_upscale(input_directory / "a.png", "out.png", overwrite=True)[0] == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("input_name", "output_name"),
    [
        ("a.png", "a.png"),
        ("a.png", "."),
        ("a.png", "../link.png"),
        ("PAIR.HDR", "PAIR.IMG"),
        (".", "."),
    ],
)
def test_upscale_never_replaces_input(run_upscale, input_directory, input_name, output_name):
    def read_files():
        return {name: (input_directory / name).read_bytes() for name in list_files(input_directory)}

    (input_directory.parent / "link.png").symlink_to(input_directory / "a.png")
    expected = read_files()
    status, output = run_upscale(
        input_directory / input_name, input_directory / output_name, overwrite=True
    )
    assert status == 1
    assert "never" in output
    assert read_files() == expected


def test_upscale_leaves_no_files_when_interrupted(
    run_upscale, write_nifti, make_phantom, tmp_path, monkeypatch
):
    write_nifti(tmp_path / "in.nii", np.stack([make_phantom()] * 3, axis=3))
    reconstruct_volumes = Plan.reconstruct_volumes

    def interrupt_third_volume(*args):
        results = reconstruct_volumes(*args)
        yield next(results)
        yield next(results)
        raise KeyboardInterrupt

    monkeypatch.setattr(Plan, "reconstruct_volumes", interrupt_third_volume)
    assert run_upscale("in.nii", "out.hdr")[0] == 130
    assert list_files(tmp_path) == ["in.nii"]


def encode_nifti(declared_shape):
    """Return a header that declares `declared_shape`, followed by 5,000 bytes."""
    header = nib.Nifti1Header()
    header.set_data_shape(declared_shape)
    header.set_data_offset(352)
    return header.binaryblock + bytes(5000)


VALID_GZIP = gzip.compress(encode_nifti((10, 10, 12)))


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.nii", b"", "is not an image"),
        ("a.nii.gz", b"plain text", "Not a gzipped file"),
        ("a.mgz", gzip.compress(b"plain text" * 99), "damaged"),
        ("a.png", b"plain text", "is not an image"),
        ("a.pdf", b"%PDF", "is not an image"),
        ("a.dcm", b"plain text", "not DICOM"),
        ("a.hdr", encode_nifti((4, 4, 4)), "a.img, is missing"),
        ("a.nii", encode_nifti((2000, 2000, 600)), "more than the limit of 2^31"),
        ("a.nii.gz", gzip.compress(encode_nifti((1000, 1000, 2000))), "is truncated"),
        ("a.nii", encode_nifti((10, 10, 10, 2)), "is truncated"),
        ("a.nii.gz", VALID_GZIP[:-8] + bytes(4) + VALID_GZIP[-4:], "CRC check failed"),
        ("a.nii", encode_nifti((100,)), "is not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_upscale_rejects_invalid_file(run_upscale, tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    status, output = run_upscale(name, "out.nii")
    assert status == 1
    assert list_files(tmp_path) == [name]
    assert expected_message in output


def test_upscale_rejects_colour_and_unsupported_scale(run_upscale, run_directory, make_phantom):
    Image.fromarray(make_phantom().astype(np.uint8)).save("in.png")
    assert "is in colour" in run_upscale("in.png", "out.png", checkpoint=run_directory)[1]
    _, output = run_upscale("in.png", "out.png", checkpoint=run_directory, scale=3)
    assert "enlarges ×2, not ×3" in output


def test_upscale_loads_run_directory_and_warns_of_unseen_voxel_size(
    run_upscale, run_directory, make_phantom, write_nifti, tmp_path
):
    write_nifti(tmp_path / "in.nii", make_phantom(), np.diag([8, 8, 20, 1.0]))
    status, output = run_upscale("in.nii", "out.nii", checkpoint=run_directory, ensemble=True)
    assert status == 0
    assert "pixels of 4×4 mm, and was trained on 1.00 to 1.00 mm" in output
    expected = srzoo.load(run_directory).upscale(make_phantom(), ensemble=True)
    np.testing.assert_array_equal(nib.load("out.nii").dataobj, expected)


def test_upscale_memory_does_not_grow_with_series_length(
    run_upscale, write_nifti, make_phantom, tmp_path
):
    def measure_peak_memory(volume_count):
        series = np.stack([make_phantom(shape=(64, 64, 8))] * volume_count, axis=3)
        write_nifti(tmp_path / "in.nii.gz", series)
        tracemalloc.start()
        run_upscale("in.nii.gz", "out.nii.gz", overwrite=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(1)
    assert measure_peak_memory(60) < 1.5 * measure_peak_memory(6)


EXPECTED_ERRORS = {
    "analyze.hdr": "is missing",
    "row_major.dconn.nii": "is not an image",
    "rgb_3D.nii": "in colour",
    "rgb_4D.nii": "in colour",
    "rgba_4D.nii": "in colour",
}
LABEL_MAPS = {"standard.nii.gz", "minimal.hdr", "minimal.img"}
SLICE_AXES = {"standard.nii.gz": 1}
"""The files whose header or shape gives a slice axis other than 2."""


def test_upscale_preserves_extent_and_values_of_real_files(
    run_upscale, real_data_directory, tmp_path
):
    paths = sorted((real_data_directory / "formats").rglob("*.*"))
    paths = [path for path in paths if path.suffix != ".dcm"]
    assert len(paths) > 35
    for index, path in enumerate(paths):
        status, output = run_upscale(path, f"{index}.nii")
        assert status == (1 if path.name in EXPECTED_ERRORS else 0), output
        if status:
            assert EXPECTED_ERRORS[path.name] in output
            continue
        original, result = nib.load(path), nib.load(f"{index}.nii")
        for corner in np.ndindex(2, 2, 2):
            expected_position, actual_position = (
                nib.affines.apply_affine(x.affine, np.multiply((*x.shape, 1)[:3], corner) - 0.5)
                for x in (original, result)
            )
            assert actual_position == pytest.approx(expected_position, abs=1e-3), path
        axis = SLICE_AXES.get(path.name, 2)
        expected = BICUBIC.upscale(original.dataobj, axis=axis, labels=path.name in LABEL_MAPS)
        if path.name == "zstat1.nii.gz":
            expected = upsample_bilinear(original.get_fdata(dtype=np.float32), 2)
        np.testing.assert_allclose(result.dataobj, expected, rtol=1e-6, err_msg=str(path))
