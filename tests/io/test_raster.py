"""Reading and writing TIFF and PNG files."""

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

import srzoo
from srzoo.io.reading import open_scan

BICUBIC = srzoo.load("bicubic")


@pytest.mark.parametrize(
    ("dtype", "offset", "options"),
    [
        ("u2", 0, {"photometric": "rgb"}),
        ("u2", 0, {"photometric": "rgb", "planarconfig": "separate"}),
        ("u2", 0, {"compression": "lzw"}),
        ("u4", 2**31, {}),
        ("i2", -400, {}),
        ("f8", 0, {"byteorder": ">"}),
    ],
)
def test_upscale_tiff_keeps_dtype_and_values(
    run_command, make_phantom, tmp_path, dtype, offset, options
):
    pixels = (make_phantom(shape=(32, 24, 1))[..., 0].astype(float) + offset).astype(dtype)
    file_pixels = pixels
    if "photometric" in options:
        file_pixels = np.stack([pixels] * 3, axis=0 if "planarconfig" in options else 2)
    tifffile.imwrite(tmp_path / "in.tif", file_pixels, **options)
    status, output = run_command(
        "upscale", tmp_path / "in.tif", tmp_path / "out.tif", checkpoint="bicubic"
    )
    assert status == 0, output
    result = tifffile.imread(tmp_path / "out.tif")
    assert result.dtype == dtype
    np.testing.assert_allclose(result, BICUBIC.upscale(pixels), atol=0.5)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_open_scan_applies_exif_orientation_like_pillow(tmp_path, orientation, suffix):
    image = Image.fromarray(np.arange(12, dtype=np.uint8).reshape(3, 4))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=image.getexif())
    scan, expected = open_scan(path), np.asarray(ImageOps.exif_transpose(image))
    assert scan.shape == expected.shape
    np.testing.assert_array_equal(next(scan.read())[..., 0], expected)


@pytest.mark.parametrize("mode", ["P", "1", "LA"])
def test_open_scan_reads_palette_bilevel_and_alpha_tiff_as_grey(tmp_path, mode):
    image = Image.fromarray(np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)).convert(mode)
    image.save(tmp_path / "a.tif")
    np.testing.assert_array_equal(
        next(open_scan(tmp_path / "a.tif").read())[..., 0], image.convert("L")
    )


def test_open_scan_stacks_separately_written_tiff_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for value in range(5):
            file.write(np.full((6, 7), value, np.uint8))
    assert next(open_scan(tmp_path / "a.tif").read())[0, 0].tolist() == [0, 1, 2, 3, 4]
