import dataclasses
import json
import math
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import srzoo
from srzoo.runs.checkpoints import Checkpoints
from srzoo.weights.model_card import ModelCard


def make_params(step):
    return {"w": np.random.default_rng(step).random(5000, np.float32)}


def save_steps(workdir, scores, first_step=1):
    """Save one step for each of `scores`. A step whose score is None is not validated."""
    for step, score in enumerate(scores, first_step):
        card = ModelCard("csn", {}, 2, step=step)
        items = {"params": make_params(step), "progress": {"step": np.array(step)}}
        Checkpoints(workdir).save(card, items)
        if score is not None:
            Checkpoints(workdir).update_card(dataclasses.replace(card, validation_psnr=score))
    return Checkpoints(workdir)


def resolve_step(checkpoints, step):
    """Read `step`, check that the parameters belong to its card, and return the card's step."""
    card, items = checkpoints.read(step, lambda _: {"params": make_params(0)})
    np.testing.assert_array_equal(items["params"]["w"], make_params(card.step)["w"])
    return card.step


def test_checkpoints_keep_best_step_after_worse_unscored_and_nan_steps(tmp_path):
    checkpoints = save_steps(tmp_path, [30.0, 31.0, 29.0, math.nan, None, 30.5])
    assert checkpoints.steps == [2, 5, 6]
    assert resolve_step(checkpoints, "best") == 2
    assert resolve_step(checkpoints, "latest") == 6
    with pytest.raises(srzoo.SrzooError, match=r"keeps the steps \[2, 5, 6\]"):
        resolve_step(checkpoints, 3)


def test_read_best_returns_latest_step_before_any_validation(tmp_path):
    assert resolve_step(save_steps(tmp_path, [None, None]), "best") == 2


def test_checkpoints_accept_relative_workdir_with_special_characters(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    (tmp_path / "my runs [é]").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    assert resolve_step(save_steps(Path("../my runs [é]"), [30.0, 29.0, 28.0]), "best") == 1


def test_checkpoint_is_readable_by_plain_orbax(tmp_path):
    save_steps(tmp_path, [30.0])
    params = ocp.StandardCheckpointer().restore(tmp_path / "checkpoints/1/params", make_params(0))
    np.testing.assert_array_equal(params["w"], make_params(1)["w"])


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_checkpoint_is_verifiable_by_sha256sum(tmp_path):
    save_steps(tmp_path, [30.0])
    argv = ["sha256sum", "--check", "SHA256SUMS"]
    assert b"OK" in subprocess.check_output(argv, cwd=tmp_path / "checkpoints/1")


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x80
    path.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt_file", [flip_bit, lambda path: path.write_bytes(b""), Path.unlink]
)
def test_read_returns_correct_params_with_any_file_of_latest_step_corrupt(tmp_path, corrupt_file):
    checkpoints, detected_items = save_steps(tmp_path, [30.0, 31.0]), set()
    for path in [path for path in (tmp_path / "checkpoints/2").rglob("*") if path.is_file()]:
        content = path.read_bytes()
        corrupt_file(path)
        assert resolve_step(checkpoints, 1) == 1
        if resolve_step(checkpoints, "best") == 1:
            detected_items.add(path.relative_to(tmp_path).parts[2])
            with pytest.raises(srzoo.SrzooError, match="2 is damaged"):
                resolve_step(checkpoints, 2)
        path.write_bytes(content)
    assert detected_items >= {"card", "params"}


def test_save_keeps_second_best_step_when_best_is_corrupt(tmp_path):
    save_steps(tmp_path, [32.0, 31.0, 30.0])
    flip_bit(tmp_path / "checkpoints/1/params/manifest.ocdbt")
    assert save_steps(tmp_path, [29.0], first_step=4).steps == [2, 3, 4]


def test_read_refuses_step_of_newer_format_instead_of_skipping_it(tmp_path):
    checkpoints = save_steps(tmp_path, [30.0, 29.0])
    card_path = tmp_path / "checkpoints/2/card/metadata"
    card_path.write_text(json.dumps(json.loads(card_path.read_text()) | {"format": 99}))
    with pytest.raises(srzoo.SrzooError, match="format version 99"):
        resolve_step(checkpoints, "latest")


def test_save_reports_full_disk_and_keeps_earlier_steps(tmp_path, monkeypatch):
    checkpoints, usage = save_steps(tmp_path, [31.0, 30.0, 29.0]), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(srzoo.SrzooError, match=r"save step 4.*needs 4 MB, and 1 MB are free\."):
        save_steps(tmp_path, [32.0], first_step=4)
    assert [resolve_step(checkpoints, step) for step in checkpoints.steps] == [1, 2, 3]


def test_save_keeps_earlier_steps_after_partial_write(tmp_path):
    checkpoints = save_steps(tmp_path, [31.0, 30.0, 29.0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(srzoo.SrzooError, match="Could not save step 4"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
        try:
            save_steps(tmp_path, [32.0], first_step=4)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [resolve_step(checkpoints, step) for step in checkpoints.steps] == [1, 2, 3]
