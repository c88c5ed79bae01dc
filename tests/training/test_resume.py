"""However a run is stopped, the same command must end with the result of `run_directory`."""

import os
import shutil
import signal
import time

import jax
import numpy as np
import pytest

import srzoo
from reliability import crash_recovery
from reliability.run_comparison import find_run_differences
from srzoo.datasets import synthetic
from srzoo.datasets.case import CaseData
from srzoo.runs.checkpoints import Checkpoints
from srzoo.runs.logs import read_metrics
from srzoo.training import callbacks, run_logger
from srzoo.training.fit import CompiledTrainStep


class SimulatedCrash(Exception):
    """Stops a run without a checkpoint, as SIGKILL does."""


def simulate_crash():
    raise SimulatedCrash


def call_at_step(step, action):
    """Return a `progress` callback that calls `action` once, as soon as `step` is taken."""
    pending = [action]

    def report_progress(task, done, total, detail=""):
        if task == "Training" and done >= step and pending:
            pending.pop()()

    return report_progress


@pytest.fixture
def run_training(minimal_train_options, scan_directory, tmp_path, monkeypatch):
    """Runs the command of `run_directory` in `tmp_path`, with one step in each dispatch."""
    monkeypatch.setattr(callbacks, "DISPATCH_SECONDS", 1e-9)
    flags = minimal_train_options | {"data": scan_directory, "validate_every": 4}
    return lambda **overrides: srzoo.train(**flags | {"workdir": tmp_path} | overrides)


@pytest.fixture
def crashed_run(run_training):
    """A run in `tmp_path` with steps 4 and 8 saved, and step 10 logged."""
    with pytest.raises(SimulatedCrash):
        run_training(progress=call_at_step(10, simulate_crash))


@pytest.fixture
def interrupt_handlers():
    """Installs a command's signal handlers, even if the tests started with a signal ignored."""
    signums = (signal.SIGINT, signal.SIGTERM)
    original_handlers = [signal.signal(signum, signal.default_int_handler) for signum in signums]
    yield
    final_handlers = list(map(signal.signal, signums, original_handlers, strict=True))
    assert final_handlers == 2 * [signal.default_int_handler]


@pytest.mark.slow
def test_resume_after_kills_at_random_times_equals_uninterrupted_run(capsys):
    crash_recovery.main(["--kills", "3"])
    assert "After 3 kills, the weights and logs equal" in capsys.readouterr().out


def test_resume_truncates_logs_with_partial_entry(
    crashed_run, run_training, run_directory, tmp_path
):
    for path in (tmp_path / "metrics.jsonl", *tmp_path.glob("tensorboard/*")):
        os.truncate(path, path.stat().st_size - 5)
    assert len(find_run_differences(run_directory, tmp_path)) == 4
    run_training()
    assert not find_run_differences(run_directory, tmp_path)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_train_saves_before_exit_on_duplicated_signal(
    interrupt_handlers, run_training, run_directory, tmp_path, signum
):
    with pytest.raises(KeyboardInterrupt):
        run_training(
            progress=call_at_step(7, lambda: [signal.raise_signal(signum) for _ in range(2)])
        )
    assert Checkpoints(tmp_path).steps == [4, 7]
    run_training()
    assert not find_run_differences(run_directory, tmp_path)


def test_train_interrupts_validation_on_signal(
    interrupt_handlers, run_training, run_directory, tmp_path, monkeypatch
):
    def block_after_signal(*_, **__):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60)
        pytest.fail("SIGTERM was deferred during validation.")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        progress = call_at_step(
            12, lambda: patch.setattr(run_logger, "score_cases", block_after_signal)
        )
        run_training(progress=progress)
    assert srzoo.load(tmp_path, 12).card.validation_psnr is None
    run_training()
    assert not find_run_differences(run_directory, tmp_path)


def test_train_on_accelerator_logs_pending_steps_before_saving(
    interrupt_handlers, run_training, run_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    progress = call_at_step(5, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        run_training(precision="float32", progress=progress)
    assert Checkpoints(tmp_path).steps[-1] == 6
    assert read_metrics(tmp_path)[-1]["step"] == 6
    run_training()
    expected = [pytest.approx(row, rel=1e-4) for row in read_metrics(run_directory)]
    assert read_metrics(tmp_path) == expected


def test_resume_does_not_duplicate_logged_but_unsaved_score(
    run_training, run_directory, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(Checkpoints, "update_card", lambda *_: simulate_crash())
        run_training()
    assert "validation_psnr" in read_metrics(tmp_path)[-1]
    run_training()
    assert not find_run_differences(run_directory, tmp_path)


def test_train_saves_after_max_unsaved_seconds(run_training, tmp_path, monkeypatch):
    monkeypatch.setattr(run_logger, "MAX_UNSAVED_SECONDS", 0)
    with pytest.raises(SimulatedCrash):
        run_training(progress=call_at_step(4, simulate_crash))
    assert Checkpoints(tmp_path).steps == [2, 3]


def test_resume_moves_corrupt_latest_checkpoint_to_damaged_directory(
    crashed_run, run_training, run_directory, tmp_path, caplog
):
    paths = (path for path in tmp_path.glob("checkpoints/8/progress/**/*") if path.is_file())
    os.truncate(max(paths, key=lambda path: path.stat().st_size), 100)
    run_training()
    assert "checkpoints/8 is damaged" in caplog.text
    assert len(list(tmp_path.glob("damaged/8-*"))) == 1
    assert not find_run_differences(run_directory, tmp_path)


def test_resume_without_intact_checkpoint_fails_and_deletes_nothing(
    crashed_run, run_training, tmp_path
):
    for card_directory in tmp_path.glob("checkpoints/*/card"):
        shutil.rmtree(card_directory)
    with pytest.raises(srzoo.SrzooError, match="No checkpoint is intact"):
        run_training()
    assert Checkpoints(tmp_path).steps == [4, 8]
    assert read_metrics(tmp_path)[-1]["step"] == 10


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_train_stops_when_log_disk_is_full(run_training, run_directory, tmp_path):
    log_path, backup_path = tmp_path / "metrics.jsonl", tmp_path / "backup"

    def simulate_full_disk():
        log_path.rename(backup_path)
        log_path.symlink_to("/dev/full")

    with pytest.raises(srzoo.SrzooError, match=r"metrics\.jsonl: No space left"):
        run_training(progress=call_at_step(6, simulate_full_disk))
    backup_path.replace(log_path)
    run_training()
    assert not find_run_differences(run_directory, tmp_path)


def test_train_refuses_concurrent_run_without_side_effects(run_training, run_directory, tmp_path):
    def start_second_run():
        with pytest.raises(srzoo.SrzooError, match="Another process is training"):
            run_training()

    run_training(progress=call_at_step(6, start_second_run))
    assert not find_run_differences(run_directory, tmp_path)


def test_train_keeps_best_and_last_finite_steps_after_nan_loss(run_training, tmp_path, monkeypatch):
    original_call = CompiledTrainStep.__call__

    def inject_nan(train_step, state, buffer, step_count):
        if state.step >= 10:
            buffer = buffer._replace(rows=buffer.rows * np.nan)
        return original_call(train_step, state, buffer, step_count)

    monkeypatch.setattr(CompiledTrainStep, "__call__", inject_nan)
    with pytest.raises(srzoo.SrzooError, match=r"not finite at step 11. The steps \[8, 9, 10\]"):
        run_training(checkpoint_every=1)
    assert srzoo.load(tmp_path, "best").card.step == 8
    assert srzoo.load(tmp_path, "latest").card.step == 10
    for row in read_metrics(tmp_path):
        assert np.isfinite(list(row.values())).all(), row


def test_train_with_excessive_learning_rate_stops_before_saving(run_training, tmp_path):
    with pytest.raises(srzoo.SrzooError, match=r"not finite at step.*lower --learning-rate"):
        run_training(learning_rate=1e30)
    assert not Checkpoints(tmp_path).steps


def test_resume_applies_changed_intervals_and_pool_gb(crashed_run, run_training, tmp_path, caplog):
    caplog.set_level("INFO", "srzoo")
    run_training(log_every=2, validate_every=5, pool_gb=3e-5)
    rows = [row for row in read_metrics(tmp_path) if row["step"] > 8]
    entries = [(row["step"], "loss" if "loss" in row else "validation") for row in rows]
    assert entries == [(10, "loss"), (10, "validation"), (12, "loss"), (12, "validation")]
    assert "streams in 3 shards" in caplog.text


def test_resume_keeps_precision_on_device_with_other_default(run_training):
    with pytest.raises(SimulatedCrash):
        run_training(precision="bfloat16", progress=call_at_step(5, simulate_crash))
    assert run_training().card.recipe["precision"] == "bfloat16"


def test_resume_accepts_moved_data_and_refuses_changed_voxel(
    crashed_run,
    run_training,
    run_directory,
    scan_directory,
    tmp_path,
    tmp_path_factory,
    make_phantom,
    write_nifti,
):
    moved_directory = shutil.copytree(scan_directory, tmp_path_factory.mktemp("moved") / "scans")
    run_training(data=moved_directory)
    assert not find_run_differences(run_directory, tmp_path)
    for seed, path in enumerate(sorted(moved_directory.rglob("*.gz"))):
        voxels = make_phantom(seed)
        voxels[3, 3, 1] += 1
        write_nifti(path, voxels)
    with pytest.raises(srzoo.SrzooError, match="--data had other cases"):
        run_training(data=moved_directory)


def test_train_saves_and_stops_when_data_is_removed(run_training, scan_directory, tmp_path):
    data_directory, workdir = shutil.copytree(scan_directory, tmp_path / "scans"), tmp_path / "run"
    progress = call_at_step(1, lambda: data_directory.rename(tmp_path / "removed"))
    flags = {"pool_gb": 3e-5, "validate_every": 99}
    with pytest.raises(srzoo.SrzooError, match="T1w"):
        run_training(**flags, data=data_directory, workdir=workdir, progress=progress)
    assert Checkpoints(workdir).steps == [read_metrics(workdir)[-1]["step"]]


def test_resume_accepts_synthetic_data_with_other_rounding(run_training, monkeypatch):
    with pytest.raises(SimulatedCrash):
        run_training(data="synthetic", progress=call_at_step(5, simulate_crash))
    generate_slices = synthetic.generate_slices

    def generate_with_other_rounding(seed):
        volume = generate_slices(seed).ground_truth
        return CaseData(volume.with_voxels(np.nextafter(volume.voxels, 2)))

    monkeypatch.setattr(synthetic, "generate_slices", generate_with_other_rounding)
    assert run_training(data="synthetic").card.step == 12


def test_resume_refuses_new_cases_and_flipped_images(
    crashed_run, run_training, scan_directory, tmp_path_factory, make_phantom, write_nifti
):
    directory = shutil.copytree(scan_directory, tmp_path_factory.mktemp("flipped") / "scans")
    new_path = write_nifti(directory / "sub-09/anat/sub-09_T1w.nii", make_phantom(9))
    with pytest.raises(srzoo.SrzooError, match="--data had other cases"):
        run_training(data=directory)
    new_path.unlink()
    for seed, path in enumerate(sorted(directory.rglob("*.gz"))):
        write_nifti(path, make_phantom(seed)[::-1])
    with pytest.raises(srzoo.SrzooError, match="--data had the same values, flipped"):
        run_training(data=directory)


def test_resume_refuses_other_low_res_files(
    run_training, run_command, scan_directory, tmp_path_factory
):
    root = tmp_path_factory.mktemp("low")
    for name in ("kspace", "bd"):
        status, output = run_command("degrade", scan_directory, root / name, degradation=name)
        assert status == 0, output
    with pytest.raises(SimulatedCrash):
        run_training(low=root / "kspace", progress=call_at_step(5, simulate_crash))
    for low_res_directory in (root / "bd", None):
        with pytest.raises(srzoo.SrzooError, match="its --low"):
            run_training(low=low_res_directory)
    run_training(low=(root / "kspace").rename(root / "moved"))


def test_resume_keeps_split_after_files_are_renamed(
    crashed_run, run_training, run_directory, scan_directory, tmp_path, tmp_path_factory
):
    renamed_directory = tmp_path_factory.mktemp("renamed")
    for index, path in enumerate(sorted(scan_directory.rglob("*.gz"))):
        shutil.copy(path, renamed_directory / f"patient1_{index}.nii.gz")
    run_training(data=renamed_directory)
    assert not find_run_differences(run_directory, tmp_path)
    expected, actual = (
        [score.psnr for score in srzoo.evaluate(run_directory, data).scores]
        for data in (scan_directory, renamed_directory)
    )
    assert actual == expected
