"""The planes of previews and of the report."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

import srzoo
from srzoo.batch.planes import extract_planes
from srzoo.batch.preview import render_preview
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.plan import make_plan
from srzoo.inference.references import Exam, Reference
from srzoo.io import figures
from srzoo.io.reading import to_scan
from srzoo.progress import no_progress


def compute_planes(image, exam=None, references=(), **options):
    options = UpscaleOptions(**{"voxel_size": 1, "labels": False} | options)
    plan = make_plan(to_scan(image), srzoo.load("spline"), options, exam or Exam())
    return extract_planes(plan, next(plan.reconstruct_volumes(no_progress))[1], references)


@pytest.mark.parametrize("codes", ["RAS", "LPI", "SLA", "PIR"])
def test_extract_planes_puts_letters_on_matching_sides(codes):
    ramp = np.indices((12, 16, 10), "f4").sum(axis=0)  # Brighter to the right, front and top.
    image = nib.Nifti1Image(ramp, np.diag([1, 1, 4, 1.0]))
    orientation = nib.orientations.ornt_transform(
        nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(codes)
    )
    planes = compute_planes(image.as_reoriented(orientation))
    sizes = {"Axial": (12, 16), "Coronal": (12, 40), "Sagittal": (16, 40)}
    assert {plane.name: plane.size for plane in planes} == sizes
    for plane in planes:
        assert plane.result.shape[::-1] == plane.size
        pixels = plane.result
        left, right, top, bottom = map(np.mean, (pixels.T[0], pixels.T[-1], pixels[0], pixels[-1]))
        brighter = [plane.letters[int(right > left)], plane.letters[2 + int(bottom > top)]]
        assert "".join(brighter) == {"Axial": "RA", "Coronal": "RS", "Sagittal": "AS"}[plane.name]


def test_extract_planes_baseline_equals_result_of_spline_after_alignment(phantom):
    exam = Exam(like=to_scan(phantom.make_scan(None, (3, 0, -2))))
    for plane in compute_planes(phantom.make_scan(), exam):
        assert np.abs(plane.baseline - plane.result.astype(int)).mean() < 1
        assert plane.result.std() > 20


def test_extract_planes_grey_levels_ignore_air_and_outlier(phantom):
    image = phantom.make_scan()
    padded = np.pad(image.get_fdata(dtype="f4"), [(60, 60), (60, 60), (0, 0)])
    padded[0] = 0
    padded[0, 0] = 100 * padded.max()
    plain, altered = (
        compute_planes(x)[0].result for x in (image, nib.Nifti1Image(padded, image.affine))
    )
    assert np.percentile(altered[60:-60, 60:-60], 90) == pytest.approx(
        np.percentile(plain, 90), rel=0.15
    )


def test_extract_planes_draws_edge_of_reference_at_its_world_position():
    ball = np.linalg.norm(np.indices([40] * 3) - 19.5, axis=0) < 12
    voxels = ndimage.gaussian_filter(100.0 * ball, 0.7).astype("f4")
    moved = nib.Nifti1Image(voxels, nib.affines.from_matvec(np.eye(3), [4, 0, 0]))
    image, reference = nib.Nifti1Image(voxels, np.eye(4)), Reference.from_scan(to_scan(moved))
    (edges,) = compute_planes(image, references=[reference])[0].edges
    offsets = (np.argwhere(edges) + 0.5) * 40 / len(edges) - [20, 24]
    assert len(offsets) > 100
    np.testing.assert_allclose(np.hypot(*offsets.T), 12, atol=1)


def test_render_preview_has_names_letters_and_physical_aspect_ratio(make_phantom, monkeypatch):
    monkeypatch.setattr(figures, "render_figure", lambda figure, _: figure)
    image = nib.Nifti1Image(make_phantom(), np.diag([1, 2, 9, 1.0]))
    figure = render_preview(compute_planes(image, voxel_size=None), "a.nii", ("before", "after"))
    figure.draw_without_rendering()
    axes = figure.axes[1]
    assert (figure.get_suptitle(), axes.get_title()) == ("a.nii", "Axial, after")
    assert [text.get_text() for text in axes.texts] == ["L", "R", "A", "P"]
    assert axes.bbox.height / axes.bbox.width == pytest.approx(2)
