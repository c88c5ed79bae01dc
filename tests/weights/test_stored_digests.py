"""Digests and keys that released versions stored. A renamed class or field must not change them."""

import json
import shlex
import tarfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from tests.weights.released.make_outputs import COMMANDS

ARCHIVE_PATH = Path(__file__).with_name("released") / "0.3.0-outputs.tar.xz"
GAUSSIAN = ["--slice-profile", "gaussian"]


@pytest.fixture(autouse=True)
def released_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(filter="data")


def get_arguments(name):
    return shlex.split(COMMANDS[name]) + (GAUSSIAN if name == "slices" else [])


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"thinned", "results", "slices"}))
def test_command_skips_released_outputs(run_command, name):
    status, output = run_command(*get_arguments(name))
    assert status == 0
    assert output.startswith("Skipped 2 files")


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"thinned", "results"}))
def test_command_reproduces_released_voxels_and_description(run_command, name):
    expected = nib.load(f"{name}/sub-0.nii", mmap=False)
    expected_voxels = expected.get_fdata()
    assert run_command(*get_arguments(name), "--overwrite")[0] == 0
    actual = nib.load(f"{name}/sub-0.nii")
    assert actual.header["descrip"] == expected.header["descrip"]
    tolerance = 1e-4 * np.ptp(expected_voxels)
    np.testing.assert_allclose(actual.get_fdata(), expected_voxels, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["thinned", "slices"])
def test_command_treats_gaussian_outputs_as_stale_under_default_profile(run_command, name):
    status, output = run_command(*shlex.split(COMMANDS[name]))
    assert status == 1
    assert "--overwrite" in output


def test_eval_command_repeats_into_released_results_with_same_keys(run_command):
    expected = json.loads(Path("results/results.json").read_text())
    assert run_command(*get_arguments("results"))[0] == 0
    actual = json.loads(Path("results/results.json").read_text())
    assert actual["identity"] == expected["identity"]
    assert actual.keys() - expected.keys() == {"slice_profile", "references"}
    assert actual.keys() >= expected.keys()
    assert actual["comparisons"][0].keys() == expected["comparisons"][0].keys()
    for name, summary in expected["methods"].items():
        assert actual["methods"][name].keys() == summary.keys()
        assert actual["methods"][name]["psnr"] == pytest.approx(summary["psnr"], abs=1e-3)
    header = Path("results/cases.csv").read_text().splitlines()[0]
    assert header == "method,case,subject,psnr,ssim,nrmse,hfen"
