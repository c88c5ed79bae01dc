"""Draw geometry.png.

usage: python docs/images/geometry.py
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from srzoo.datasets.loading import read_sample
from srzoo.geometry.grid import Grid
from srzoo.operators.acquisitions import BicubicDownsampling, KSpace, Scanner, ThickSlices
from srzoo.operators.slice_profile import SliceGeometry

figure = Figure((10, 6.2), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=(1.1, 1))
grid_axes, profile_axes = top.subplots(2, sharex=True)

thick_grid = Grid((1, 1, 5), np.diag([1, 1, 5, 1.0]))
for row, size in enumerate((5, 1, 1.5)):
    grid = thick_grid.resize_axis(2, size)
    centres = grid.affine[2, 3] + size * np.arange(grid.shape[2])
    grid_axes.barh(
        row, size, 0.7, centres - size / 2, color=f"C{min(row, 1)}", alpha=0.4, edgecolor="k"
    )
    grid_axes.plot(centres, [row] * len(centres), "k.", markersize=4)
grid_axes.set_yticks(range(3), ["5 slices, 5 mm apart", "25 voxels of 1 mm", "17 voxels of 1.5 mm"])
grid_axes.set(xlim=(-3.5, 23.5), ylim=(2.6, -0.6))
grid_axes.set_title("An output grid has the exact voxel size, and the input's centre")
sample_count = 250  # At 0.1 mm.
for weights in SliceGeometry(sample_count, 5, 50, 40).make_operator().forward_matrix:
    profile_axes.plot((np.arange(sample_count) + 0.5) / 10 - 2.5, weights / weights.max(), "C0")
profile_axes.annotate("", (8, 0.5), (12, 0.5), arrowprops={"arrowstyle": "<->"})
profile_axes.text(10, 0.28, "4 mm thick", ha="center")
profile_axes.set(xlabel="Through-plane position, mm", yticks=[], title="Flat-top slice profiles")
for axes in (grid_axes, profile_axes):
    axes.axvline(10, color="grey", linestyle=":", linewidth=1)

ground_truth = read_sample().ground_truth.crop(np.s_[50:150, 80:180, :])
volumes = {"ground truth": ground_truth}
for acquisition in (BicubicDownsampling(2), KSpace(2), Scanner(2, "zip"), ThickSlices()):
    scan = acquisition.simulate_scan(acquisition.crop_to_multiple(ground_truth))
    volumes[str(acquisition)] = scan.to_file_orientation()
for axes, (title, volume) in zip(bottom.subplots(1, len(volumes)), volumes.items(), strict=True):
    axes.imshow(
        volume.voxels[..., 0],
        "gray",
        vmin=0,
        vmax=215,
        extent=(0, 1, 1, 0),
        interpolation="nearest",
    )
    axes.set_title(title.replace("slices ", "slices\n"), fontsize=10)
    axes.set_axis_off()
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
