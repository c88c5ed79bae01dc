"""Training with `--references`."""

import tomllib
from unittest import mock

import jax
import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import srzoo
from reliability.run_comparison import find_run_differences
from srzoo.datasets.case import Case, CaseData
from srzoo.datasets.inspection import inspect_cases
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.geometry.grid import Grid
from srzoo.geometry.volume import Volume
from srzoo.inference import references as inference_references
from srzoo.models.registry import ARCHITECTURES
from srzoo.models.tracing import get_parameter_shapes
from srzoo.training.initialization import create_initial_state, select_inherited_params
from srzoo.training.plan import make_training_plan
from srzoo.training.settings import TrainSettings
from srzoo.training.shards import Shards, WeightedCases

MINIMAL_OPTIONS = {"model": "larmor", "blocks": 1, "features": 8, "patch_size": 12, "batch_size": 4}


def make_plan(parent=None, **flags):
    settings, fields = TrainSettings.from_keywords(**flags)
    return make_training_plan(settings, lambda _: fields, parent and parent.card)


@pytest.fixture(scope="module")
def flags(tmp_path_factory, write_nifti):
    """Of a run on two contrasts of each of two subjects, and on a 2D image."""
    root = tmp_path_factory.mktemp("exams")
    for seed, split in enumerate(["train", "validation"]):
        voxels = 900 * abs(generate_isotropic(seed).ground_truth.voxels[8:48, 8:48, 8:48])
        write_nifti(root / f"{split}/sub-{seed}_T1w.nii", voxels, np.eye(4))
        write_nifti(root / f"{split}/sub-{seed}_T2w.nii", np.sqrt(voxels), np.eye(4))
    Image.fromarray(voxels[..., 20].astype(np.uint16)).save(root / "train/sub-2.png")
    schedule = {"steps": 8, "validate_every": 4}
    return MINIMAL_OPTIONS | schedule | {"data": root, "references": ["contrasts", "planes"]}


@pytest.fixture(scope="module")
def finished_run(flags, tmp_path_factory):
    """The run's directory, and the number of registrations before each report of progress."""
    workdir, counts = tmp_path_factory.mktemp("run"), []
    register_rigid = inference_references.register_rigid
    with mock.patch.object(inference_references, "register_rigid", wraps=register_rigid) as spy:
        srzoo.train(**flags, workdir=workdir, progress=lambda *_: counts.append(spy.call_count))
    return workdir, [*counts, spy.call_count]


@pytest.mark.slow
def test_train_with_references_resumes_exactly_from_settings_file(flags, finished_run, tmp_path):
    def interrupt_run(task, done, total, detail=""):
        if task == "Training" and done > 4:
            raise KeyboardInterrupt

    settings_path = finished_run[0] / "settings.toml"
    assert tomllib.loads(settings_path.read_text())["references"] == ["planes", "contrasts"]
    with pytest.raises(KeyboardInterrupt):
        srzoo.train(settings=settings_path, workdir=tmp_path, progress=interrupt_run)
    with pytest.raises(srzoo.SrzooError, match="--references was"):
        srzoo.train(**flags | {"references": "planes"}, workdir=tmp_path)
    srzoo.train(**flags, workdir=tmp_path)
    assert not find_run_differences(finished_run[0], tmp_path)
    assert (tmp_path / "settings.toml").read_text() == settings_path.read_text()


@pytest.mark.slow
def test_train_validates_with_references_as_evaluate_does(flags, finished_run):
    model = srzoo.load(finished_run[0])
    options = {"split": "validation", "references": flags["references"]}
    results = srzoo.evaluate(model, flags["data"], **options)
    assert results.reference_case_count == 2
    assert results.methods["larmor"].psnr == pytest.approx(model.card.validation_psnr, abs=1e-6)


@pytest.mark.slow
def test_train_registers_validation_references_once_and_not_at_step_0(finished_run):
    *counts, total = finished_run[1]
    assert set(counts) == {0, total}
    assert total == 4  # Two slots for each of two cases.


@pytest.mark.parametrize(
    ("name", "plan_flags"),
    [
        ("mri-slices", {"references": "planes"}),
        ("mri-slices", {"references": "planes", "recipe": "paper"}),
        ("mri", {"references": "planes"}),
        ("mri-exam", {}),
        ("mri-exam", {"reference_slots": 3}),
        ("mri-exam", {"reference_slots": 0}),
    ],
)
def test_init_starts_at_predictions_of_parent(name, plan_flags):
    parent = srzoo.load(name).select_model("slices")
    plan = make_plan(parent, init=name, **plan_flags)
    inherited = select_inherited_params(plan, parent, name)
    params = create_initial_state(plan, inherited).network.params
    model = srzoo.Model(plan.network, params, plan.card)

    voxels = 900 * generate_isotropic(0).ground_truth.voxels[14:42, 14:42, 14:42]
    stack = nib.Nifti1Image(srzoo.degrade(voxels, 4, "slices"), np.diag([1, 1, 4, 1]))
    reference = nib.Nifti1Image(voxels, nib.affines.from_matvec(np.eye(3), [0, 0, -1.5]))
    references = [reference] if name == "mri-slices" else []
    actual = model.reconstruct(stack, voxel_size=1, references=references)
    assert len(actual.metadata.references) == len(references)
    expected = parent.upscale(stack, voxel_size=1).get_fdata()
    np.testing.assert_allclose(actual.image.get_fdata(), expected, atol=1e-5 * expected.max())


def test_make_training_plan_drops_reference_slots_of_parent_for_in_plane_task():
    plan = make_plan(srzoo.load("mri-exam"), init="mri-exam", degradation="kspace")
    assert (plan.network.reference_slots, plan.recipe.references) == (0, ())


PRE_UPSAMPLING_NAMES = ["cmscn", "srcnn", "vdsr"]


@pytest.mark.parametrize("name", PRE_UPSAMPLING_NAMES)
def test_make_training_plan_rejects_references_that_architecture_would_ignore(name):
    with pytest.raises(srzoo.SrzooError, match="cannot take --references"):
        make_plan(model=name, references="planes")


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in ARCHITECTURES if x not in PRE_UPSAMPLING_NAMES])
def test_make_training_plan_connects_references_to_architecture(name):
    sizes = {"blocks", "stages", "groups"} & vars(ARCHITECTURES[name].module).keys()
    plan = make_plan(model=name, references="planes", channels=1, **dict.fromkeys(sizes, 1))
    shapes = [leaf.shape for leaf in jax.tree.leaves(get_parameter_shapes(plan.network))]
    plain_shapes = get_parameter_shapes(plan.network.clone(reference_slots=0))
    assert shapes != [leaf.shape for leaf in jax.tree.leaves(plain_shapes)]


@pytest.mark.parametrize(
    ("shape", "voxel_size"),
    [((30, 30, 30, 2), 1), ((30, 30, 1), 1), ((30, 30, 3), 4), ((12, 12, 2), 1), ((3, 3, 3), 1)],
)
def test_exam_sampler_takes_series_images_stacks_and_tiny_volumes(shape, voxel_size):
    plan = make_plan(**MINIMAL_OPTIONS, references=["planes", "contrasts"])
    voxels = np.random.default_rng(0).random(shape, np.float32)
    voxels[0, 0, 0] = np.nan
    case_data = CaseData(Volume(voxels, Grid(shape[:3], np.diag([1, 1, voxel_size, 1.0]))))
    cases = inspect_cases([Case("a", "a", lambda: case_data)], plan.degradation_config)
    shards = Shards([WeightedCases(cases, 1)], plan.sampler, 1e9)
    for index in range(6):
        rows = shards.build_buffer(index).rows
        assert np.isfinite(rows).all()
        assert rows.any()
