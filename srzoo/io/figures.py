"""Figures that compare slices side by side."""

import io
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import nibabel as nib
import numpy as np

from srzoo.geometry import Volume, get_middle_slice

_PANEL_INCHES = 3.0
ZOOM_RANGE = (0.36, 0.64)
"""The start and the end of the magnified region, as fractions of each axis."""


def get_display_image(voxels: np.ndarray, is_colour: bool) -> np.ndarray:
    """Return the middle slice of `voxels`, or with `is_colour` an RGB image in uint8.

    A colour image's `voxels` are (height, width, 1 or 3) in 0..255. Halves are rounded up.
    """
    if not is_colour:
        return get_middle_slice(voxels)
    rgb = np.broadcast_to(voxels, (*voxels.shape[:2], 3))
    return np.floor(rgb + 0.5).clip(0, 255).astype(np.uint8)


def orient_for_display(volume: Volume) -> Volume:
    """Reorient `volume` so that its in-plane axes point right, anterior or superior, in order."""
    if not volume.grid.in_mm:
        return volume
    directions = nib.io_orientation(volume.grid.affine)[:2]
    order = np.argsort(np.argsort(directions[:, 0]))
    return volume.reorient(np.array([*zip(order, directions[:, 1], strict=True), (2, 1)]))


def rotate_for_display(image: np.ndarray, spacing: tuple[float, float] | None) -> np.ndarray:
    """Rotate a slice `image` from `orient_for_display` so that its first axis is horizontal.

    An image without a pixel `spacing` has no anatomical orientation, and is returned unchanged.
    """
    return np.rot90(image) if spacing else image


def get_aspect_ratio(image: np.ndarray, spacing: tuple[float, float] | None) -> float:
    """Return physical height over width of a rotated `image`, given its unrotated `spacing`."""
    pixel_ratio = spacing[1] / spacing[0] if spacing and min(spacing) > 0 else 1
    return image.shape[0] / image.shape[1] * pixel_ratio


def get_display_range(image: np.ndarray) -> tuple[float, float]:
    """Return the values of `image` to show as black and white: 0 and 255 for a colour image."""
    finite = image[np.isfinite(image)]
    if image.ndim == 3 or not finite.size:
        return 0.0, 255.0
    return float(finite.min()), float(np.quantile(finite, 0.998))


class Panels(NamedTuple):
    """Slices of one field of view, at any resolutions."""

    images: Mapping[str, np.ndarray]
    """The slices, by title."""
    spacing: tuple[float, float] | None = None
    """The pixel size of the last slice, in mm."""


def plot_comparisons(*comparisons: Panels) -> Any:
    """Return a figure with each slice of `comparisons` above its magnified centre, to scale.

    All slices of a comparison use the display range of its last slice.
    """
    from matplotlib.figure import Figure  # Slow to import.

    rows = [
        {_wrap_title(title): rotate_for_display(image, spacing) for title, image in images.items()}
        for images, spacing in comparisons
    ]
    last_images = [list(row.values())[-1] for row in rows]
    aspects = [
        get_aspect_ratio(image, panels.spacing)
        for image, panels in zip(last_images, comparisons, strict=True)
    ]
    row_heights = _PANEL_INCHES * np.clip(aspects, 0.2, 3).repeat(2)
    title_line_count = max(title.count("\n") + 1 for row in rows for title in row)
    height = row_heights.sum() + 0.18 * (title_line_count + 1) * len(rows)
    figure = Figure((_PANEL_INCHES * len(rows[0]), height), layout="compressed")
    grid = figure.subplots(len(row_heights), len(rows[0]), squeeze=False, height_ratios=row_heights)
    for index, (row, aspect) in enumerate(zip(rows, aspects, strict=True)):
        black, white = get_display_range(last_images[index])
        columns = zip(row.items(), *grid[2 * index :][:2], strict=True)
        for (title, image), full_axes, zoom_axes in columns:
            for axes in (full_axes, zoom_axes):
                axes.imshow(
                    image,
                    "gray",
                    vmin=black,
                    vmax=white,
                    extent=(0, 1, aspect, 0),
                    interpolation="none",
                )
                axes.set_axis_off()
            full_axes.set_title(title, fontsize=10, parse_math=False)
            zoom_axes.set(xlim=ZOOM_RANGE, ylim=(ZOOM_RANGE[1] * aspect, ZOOM_RANGE[0] * aspect))
    return figure


def _wrap_title(title: str) -> str:
    """Wrap each line of `title` to the width of a panel."""
    return "\n".join(textwrap.fill(line, 34) for line in title.split("\n"))


def render_figure(figure: Any, file_format: Literal["png", "pdf"]) -> bytes:
    """Encode `figure` reproducibly in `file_format`. A PDF has TrueType fonts, for journals."""
    import matplotlib

    options = {
        "png": {"dpi": 130, "pil_kwargs": {"compress_level": 3}, "metadata": {"Software": None}},
        "pdf": {"dpi": 300, "metadata": {"CreationDate": None}},
    }
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file := io.BytesIO(), format=file_format, **options[file_format])
    return file.getvalue()
