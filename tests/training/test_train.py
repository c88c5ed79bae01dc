import json
import shutil

import jax
import numpy as np
import pytest

import srzoo
from reliability.run_comparison import read_tensorboard_events
from srzoo.training.plan import make_training_plan
from srzoo.training.recipes import FAST_RECIPE, PAPER_RECIPES
from srzoo.training.settings import TrainSettings


def read_json_lines(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("paper", "period", "rate"), [("csn", 200_000, 1e-4), ("fc2n", 400_000, 2e-4)]
)
def test_paper_schedule_matches_publication(paper, period, rate):
    schedule = PAPER_RECIPES[paper].make_schedule()
    rates = [float(schedule(step)) for step in (0, period - 1, period, 2 * period)]
    assert rates == pytest.approx([rate, rate, rate / 2, rate / 4])


def test_paper_schedule_scales_with_step_count(run_directory):
    rates = [row["learning_rate"] for row in read_json_lines(run_directory) if "loss" in row]
    assert len(set(rates)) == 5
    assert rates[-1] == pytest.approx(1e-4 / 16)


def test_fast_schedule_warms_up_and_decays_to_near_zero():
    rates = FAST_RECIPE.make_schedule()(np.arange(FAST_RECIPE.steps))
    assert rates.max() == pytest.approx(FAST_RECIPE.learning_rate)
    assert 0 < rates[-1] < rates[0] < rates.max() / 50


@pytest.mark.parametrize(
    ("model", "expected"), [("csn", "paper"), ("fc2n-light", "paper"), ("csn-small", "fast")]
)
def test_training_plan_defaults_to_paper_recipe_for_published_model(model, expected):
    plan = make_training_plan(TrainSettings(model=model), lambda _: {}, None)
    assert plan.recipe.name == expected


def test_train_with_fast_recipe_exceeds_bicubic_psnr(minimal_train_options, tmp_path):
    flags = minimal_train_options | {"recipe": "fast", "steps": 1000, "patch_size": 12}
    card = srzoo.train(**flags, workdir=tmp_path).card
    assert card.validation_psnr > card.bicubic_psnr + 1


def test_train_logs_validations_and_keeps_best_and_latest_steps(run_directory):
    rows = read_json_lines(run_directory)
    scores = {row["step"]: row["validation_psnr"] for row in rows if "bicubic_psnr" in row}
    assert list(scores) == [0, 4, 8, 12]
    del scores[0]
    assert srzoo.load(run_directory).card.step == max(scores, key=scores.get)
    assert srzoo.load(run_directory, step="latest").card.step == 12

    events = read_tensorboard_events(run_directory)
    value_types = {value.WhichOneof("value") for event in events for value in event.summary.value}
    assert value_types == {"simple_value", "image"}


def test_model_card_describes_training_data_without_names(run_directory, scan_directory):
    card = srzoo.load(run_directory).card
    assert len(card.fingerprints) == 3
    assert card.voxel_sizes == [1.0]
    assert "sub-" not in card.to_json()
    assert scan_directory.name not in card.to_json()


def test_train_does_not_modify_finished_run(
    run_command, run_directory, minimal_train_options, scan_directory
):
    original_files = read_files(run_directory)
    flags = minimal_train_options | {"data": scan_directory, "workdir": run_directory}
    status, output = run_command("train", **flags)
    assert status == 0, output
    assert "already taken its 12 steps" in output
    assert read_files(run_directory) == original_files


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"steps": 13}, "--steps was 12, not 13"),
        ({"features": 16}, "--features was 12, not 16"),
        ({"degradation": "bd"}, "--degradation was kspace"),
        ({"degradation": "slices"}, "--degradation was kspace"),
        ({"seed": 1}, "--seed was 0"),
        ({"split_seed": 1}, "--split-seed was 0"),
        ({"data": "synthetic"}, "--data had other cases"),
    ],
)
def test_train_refuses_workdir_of_another_run(
    run_command, run_directory, minimal_train_options, scan_directory, overrides, expected_message
):
    original_files = read_files(run_directory)
    flags = minimal_train_options | {"data": scan_directory, "workdir": run_directory}
    status, output = run_command("train", **flags | overrides)
    assert status == 1, output
    assert expected_message in output
    assert read_files(run_directory) == original_files


def test_train_with_init_inherits_weights_and_fingerprints(
    run_directory, make_phantom, write_nifti, tmp_path
):
    for index in range(3):
        write_nifti(tmp_path / f"data/{index}.nii", make_phantom(10 + index))
    flags = {"recipe": "paper", "steps": 1, "patch_size": 8, "learning_rate": 1e-9, "scale": 3}
    model = srzoo.train(
        **flags, init=run_directory, data=tmp_path / "data", workdir=tmp_path / "run"
    )
    parent = srzoo.load(run_directory)
    assert model.scale == 3
    assert model.module.features == 12
    np.testing.assert_allclose(
        model.params["fuse"]["kernel"], parent.params["fuse"]["kernel"], atol=1e-7
    )
    assert set(parent.card.fingerprints) < set(model.card.fingerprints)


def test_train_keeps_frozen_layers_of_init(run_directory, scan_directory, tmp_path):
    flags = {"steps": 3, "patch_size": 8, "batch_size": 2, "data": scan_directory}
    srzoo.train(**flags, init=run_directory, freeze="fuse", workdir=tmp_path / "run")
    params, parent = srzoo.load(tmp_path / "run", "latest").params, srzoo.load(run_directory).params
    is_unchanged = jax.tree.map(np.array_equal, params, parent)
    assert [name for name, x in is_unchanged.items() if all(jax.tree.leaves(x))] == ["fuse"]
    with pytest.raises(srzoo.SrzooError, match="--freeze absent matches no layer"):
        srzoo.train(**flags, init=run_directory, freeze="absent", workdir=tmp_path / "other")


@pytest.fixture
def invalid_inputs(tmp_path, scan_directory, run_directory, monkeypatch):
    """Fills the working directory with the paths that the test below names."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "run").symlink_to(run_directory)
    (tmp_path / "non_empty").mkdir()
    (tmp_path / "non_empty/thesis.txt").write_text("unrelated")
    shutil.copytree(scan_directory / "sub-00", tmp_path / "single_subject")
    path = next(shutil.copytree(scan_directory, tmp_path / "truncated").rglob("sub-03*.gz"))
    path.write_bytes(path.read_bytes()[:-900])


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"stepz": 3}, "Did you mean --steps?"),
        ({"groups": 3}, "Unknown flag '--groups'"),
        ({"steps": "many"}, "--steps"),
        ({"steps": 0}, "--steps must be a positive count"),
        ({"blocks": 0}, "blocks must be a positive integer"),
        ({"features": 7}, "must be even"),
        ({"model": "cns"}, "Did you mean csn?"),
        ({"degradation": "blur"}, "kspace"),
        ({"data": "synthetik"}, "Did you mean synthetic?"),
        ({"data": "no/such"}, "no such file or directory"),
        ({"data": "empty"}, "holds no scans"),
        ({"data": "single_subject"}, "1 subject to train on (sub-00)"),
        ({"data": "sample"}, "0 subjects to train on"),
        ({"data": "truncated"}, "sub-03_T1w.nii.gz is truncated"),
        ({"patch_size": 17}, "--patch-size 17 is larger than the slices"),
        ({"processes": 2}, "--coordinator must be process 0's HOST:PORT"),
        ({"process_id": 1}, "--process-id must be from 0"),
        ({"workdir": "runs\\mine"}, "cannot save under a backslash"),
        ({"workdir": "non_empty"}, "exists and holds no run"),
        ({"init": "run", "model": "fc2n"}, "do not fit"),
    ],
)
def test_train_reports_invalid_input_before_compiling_or_writing(
    run_command, invalid_inputs, scan_directory, tmp_path, flags, expected_message, caplog
):
    original_files = read_files(tmp_path)
    with jax.log_compiles():
        status, output = run_command("train", **{"data": scan_directory, "patch_size": 8} | flags)
    assert status != 0
    assert expected_message in output
    assert "Compiling" not in caplog.text
    assert read_files(tmp_path) == original_files
