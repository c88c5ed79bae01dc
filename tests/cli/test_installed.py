"""The commands as separate processes, from the checkout and from a wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from srzoo.cli.main import COMMANDS
from srzoo.settings import format_flag

ROOT = Path(__file__).parents[2]
SOURCE_FILES = ["pyproject.toml", "requirements.txt", "README.md", "LICENSE", "train.py", "eval.py"]


def run_python(*argv, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, argv)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The wheel, unpacked as pip would install it."""
    source_directory, site_directory = map(tmp_path_factory.mktemp, ("source", "site"))
    for name in ("srzoo", "datasets"):
        shutil.copytree(ROOT / name, source_directory / name, symlinks=True)
    for name in SOURCE_FILES:
        shutil.copy(ROOT / name, source_directory)
    program = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    process = run_python("-c", program, cwd=source_directory)
    assert process.returncode == 0, process.stderr
    with zipfile.ZipFile(next(source_directory.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site_directory)
    return site_directory


def test_wheel_installs_only_srzoo_package(site_directory):
    names = [path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"]
    assert names == ["srzoo"]


def test_wheel_includes_stub_of_lazy_exports(site_directory):
    assert (site_directory / "srzoo/__init__.pyi").is_file()


def test_wheel_includes_report_templates(site_directory):
    installed, source = (x / "srzoo/batch/report/templates" for x in (site_directory, ROOT))
    assert {x.name for x in installed.iterdir()} == {x.name for x in source.iterdir()}


def test_wheel_runs_train_and_eval(site_directory, scan_directory, minimal_train_options, tmp_path):
    program = (
        "import srzoo.cli.main as cli; "
        f"assert cli.__file__.startswith('{site_directory}'); exit(cli.main())"
    )
    flags = [f"{format_flag(name)}={value}" for name, value in minimal_train_options.items()]
    for argv in (
        ["train", *flags, "--data", scan_directory],
        ["eval", "--checkpoint", "runs/csn-small-kspace-x2"],
    ):
        process = run_python("-c", program, *argv, cwd=tmp_path, PYTHONPATH=str(site_directory))
        assert process.stderr == ""
        assert process.returncode == 0
    assert (tmp_path / "results/1/comparison.png").exists()


def test_checkout_does_not_shadow_other_datasets_package(tmp_path):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/__init__.py").write_text("OWNER = 'Hugging Face'")
    program = "import srzoo.datasets.loading, datasets; print(datasets.OWNER)"
    assert run_python("-c", program, PYTHONPATH=str(tmp_path)).stdout == "Hugging Face\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_jax(command):
    program = f"import srzoo.cli.main as cli; cli.main(['{command}', '--help'])"
    process = run_python("-X", "importtime", "-c", program)
    assert process.returncode == 0
    assert f"srzoo {command}" in process.stdout
    assert "jax" not in process.stderr


def test_train_script_prints_error_without_traceback():
    process = run_python("train.py", "--steps", "-3")
    assert process.returncode == 1
    assert process.stderr == "Error: --steps must be a positive count, not -3.\n"
