"""`--masks`, `--merge-seeds`, `--predictions`, `--case` and the figures."""

import dataclasses
import shutil

import jax
import nibabel as nib
import numpy as np
import pytest
from skimage.metrics import normalized_root_mse

import srzoo
from srzoo.evaluation.report import plot_score_against_cost, plot_validation_curves
from srzoo.geometry.grid import Grid
from srzoo.geometry.volume import Volume
from srzoo.io.figures import orient_for_display, rotate_for_display


@pytest.fixture
def masked_dataset(scan_directory, tmp_path):
    """A dataset with a flipped mask file next to each scan, and the mask as a boolean array."""
    data, mask = shutil.copytree(scan_directory, tmp_path / "data"), np.zeros((32, 32, 3), np.uint8)
    mask[4:15, 9:25, 1:] = 3
    for path in list(data.rglob("*.gz")):
        image = nib.Nifti1Image(mask, nib.load(path).affine)
        flipped = image.as_reoriented([[0, -1], [1, 1], [2, 1]])
        nib.save(flipped, path.with_name(path.name.replace("T1w", "label-lesion_mask")))
    return data, mask > 0


def test_evaluate_scores_inside_masks(masked_dataset):
    data, mask = masked_dataset
    score = srzoo.evaluate(data=data, masks=data).scores[0]
    ground_truth = nib.load(data / score.case).get_fdata()
    prediction = srzoo.load("bicubic").upscale(srzoo.degrade(ground_truth))
    expected = normalized_root_mse(ground_truth[mask], prediction[mask])
    assert score.nrmse == pytest.approx(expected, rel=1e-4)
    next(data.rglob("sub-03*mask*")).unlink()
    with pytest.raises(srzoo.SrzooError, match="has no file for sub-03"):
        srzoo.evaluate(data=data, masks=data)


def test_evaluate_merges_seeds_into_mean_and_deviation(run_directory, scan_directory, tmp_path):
    model = srzoo.load(run_directory)
    paths = [tmp_path / f"mine-{seed}.safetensors" for seed in range(3)]
    for seed, path in enumerate(paths):
        card = dataclasses.replace(model.card, recipe=model.card.recipe | {"seed": seed})
        params = jax.tree.map(lambda leaf, factor=1 - seed / 10: leaf * factor, model.params)
        dataclasses.replace(model, params=params, card=card).save(path)
    unmerged = srzoo.evaluate(paths, scan_directory).methods
    seed_psnrs = [unmerged[str(path)].psnr for path in paths]
    methods = srzoo.evaluate(paths, scan_directory, merge_seeds=True, out=tmp_path).methods
    assert len(methods) == 3
    summary = methods[f"{tmp_path}/mine, 3 seeds"]
    assert summary.label == "mine, 3 seeds"
    assert summary.psnr == pytest.approx(np.mean(seed_psnrs))
    assert summary.seed_deviations["psnr"] == pytest.approx(np.std(seed_psnrs, ddof=1))
    assert "Spread" in (tmp_path / "table.md").read_text()
    with pytest.raises(srzoo.SrzooError, match="own seed"):
        srzoo.evaluate([paths[0], run_directory], scan_directory, merge_seeds=True)


@pytest.mark.parametrize(
    ("is_photo_dataset", "method", "flags"),
    [(False, "bicubic", {}), (False, "spline", {"slice_spacing": 3}), (True, "bicubic", {})],
    ids=["scans", "thick-slices", "photos"],
)
def test_prediction_files_reproduce_scores_and_are_not_ground_truth(
    scan_directory, photo_directory, tmp_path, is_photo_dataset, method, flags
):
    data = photo_directory if is_photo_dataset else scan_directory
    srzoo.evaluate(data=data, out=tmp_path, predictions=True, **flags)
    outputs = f"files={tmp_path}/predictions/{method}"
    methods = srzoo.evaluate(data=data, outputs=outputs, **flags).methods
    assert methods["files"].psnr == pytest.approx(methods[method].psnr, abs=1e-3)
    with pytest.raises(srzoo.SrzooError, match="no usable case"):
        srzoo.evaluate(data=tmp_path / "predictions")


def test_evaluate_writes_pdf_figures_and_shows_requested_case(scan_directory, tmp_path):
    png_files = []
    for case in ("sub-01", "sub-03"):
        srzoo.evaluate(data=scan_directory, out=tmp_path, case=case)
        png_files.append((tmp_path / "comparison.png").read_bytes())
    assert png_files[0] != png_files[1]
    for filename in ("comparison.pdf", "cost.pdf"):
        assert (tmp_path / filename).read_bytes()[:4] == b"%PDF"
    with pytest.raises(srzoo.SrzooError, match="--case sub-9 matches none"):
        srzoo.evaluate(data=scan_directory, case="sub-9")


def test_plot_validation_curves_starts_at_step_zero(run_directory):
    figure = plot_validation_curves({"run": run_directory})
    assert figure.axes[0].lines[0].get_xdata()[0] == 0


def test_plot_score_against_cost_labels_do_not_overlap():
    summary = srzoo.evaluate().methods["bicubic"]
    figure = plot_score_against_cost(
        dataclasses.replace(summary, label=f"model {index}", multiply_adds=10**9)
        for index in range(25)
    )
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.legends[0].get_texts()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 25
    assert min(box.y0 for box in boxes) > 0


@pytest.mark.parametrize("axis_codes", ["RAS", "LPS", "ASL", "IPR", "SRA", "LIA"])
def test_orient_for_display_is_upright_for_any_file_orientation(axis_codes):
    shape, orientation = (4, 5, 6), nib.orientations.axcodes2ornt(axis_codes)
    affine = np.linalg.inv(nib.orientations.inv_ornt_aff(orientation, shape))
    positions = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    # The values increase fastest in the superior direction, then anterior, then right.
    volume = orient_for_display(Volume(positions @ [1, 9, 99], Grid(shape, affine)))
    image = rotate_for_display(volume.voxels[..., 0], volume.pixel_size)
    upward_step, rightward_step = image[0, 0] - image[1, 0], image[0, 1] - image[0, 0]
    assert upward_step > rightward_step > 0
