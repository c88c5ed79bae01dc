"""The preview image, which shows a result next to an interpolation of its input."""

import itertools
from collections.abc import Sequence

import numpy as np

from srzoo.batch.planes import Plane
from srzoo.io import figures
from srzoo.progress import escape_undecodable

_PANEL_INCHES = 2.6
_LETTER_POSITIONS = ((0.04, 0.5), (0.96, 0.5), (0.5, 0.94), (0.5, 0.05))


def render_preview(planes: Sequence[Plane], title: str, layer_names: tuple[str, str]) -> bytes:
    """Render a PNG under `title`, with a row for each of `planes`.

    A row has the baseline and the result, called `layer_names`, and then their magnified centres.
    """
    from matplotlib.figure import Figure  # Slow to import.

    aspects = [plane.size[1] / plane.size[0] for plane in planes]
    heights = _PANEL_INCHES * np.clip(aspects, 0.2, 3)
    figure = Figure(
        (4 * _PANEL_INCHES, heights.sum() + 0.3 * len(planes) + 0.4), layout="compressed"
    )
    figure.suptitle(escape_undecodable(title), parse_math=False)
    rows = figure.subplots(len(planes), 4, squeeze=False, height_ratios=heights)
    for plane, aspect, row in zip(planes, aspects, rows, strict=True):
        layers = zip(layer_names, (plane.baseline, plane.result), strict=True)
        panels = itertools.product((False, True), layers)
        for axes, (is_magnified, (name, image)) in zip(row, panels, strict=True):
            extent = (0, 1, aspect, 0)
            axes.imshow(image, "gray", vmin=0, vmax=255, extent=extent, interpolation="none")
            axes.set_axis_off()
            words = filter(None, [plane.name, name, "centre" * is_magnified])
            axes.set_title(", ".join(words), fontsize=9, parse_math=False)
            if is_magnified:
                start, end = figures.ZOOM_RANGE
                axes.set(xlim=(start, end), ylim=(end * aspect, start * aspect))
                continue
            for letter, (x, y) in zip(plane.letters, _LETTER_POSITIONS, strict=False):
                axes.text(
                    x, y, letter, c="gold", ha="center", va="center", transform=axes.transAxes
                )
    return figures.render_figure(figure, "png")
