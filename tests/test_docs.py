"""The documentation's examples, run in order on small files, with training cut to two steps."""

import importlib.util
import itertools
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import srzoo
from benchmarks.synthetic_inputs import write_dicom_series
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.models.registry import ARCHITECTURES, get_fields
from srzoo.operators.acquisitions import IN_PLANE
from srzoo.training.losses import LOSSES
from tests.batch.conftest import Phantom

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
SUBCOMMANDS = {"python train.py": "train", "python eval.py": "eval", "srzoo": ""}
SKIPPED_LINES = re.compile(r"ixi/|div2k|\$IXI|^pip |^make |^#")
"""They download data, or install and test the project itself."""

MINIMAL_TRAIN_FLAGS = {
    "steps": 2,
    "batch-size": 2,
    "patch-size": 16,
    "learning-rate": 1e-3,
    "validate-every": 2,
}
MINIMAL_FIELDS = {"blocks": 1, "stages": 1, "groups": 1, "features": 8, "growth": 4}

PREREQUISITE_COMMANDS = {
    "docs/data.md": [
        "python train.py --model fc2n --data my_photos --scale 2 --workdir runs/fc2n-bd-x2"
    ],
    "docs/evaluation.md": [
        "python train.py --model larmor --data my_scans/ --workdir runs/mine",
        "python train.py --settings runs/mine/settings.toml --seed 1 --workdir runs/mine-1",
    ],
}
"""The runs that a page assumes to exist."""

STANDALONE_RUNNER = """
import runpy, sys
runpy.run_path(sys.argv[1], run_name="__main__")
assert "srzoo" not in sys.modules, f"{sys.argv[1]} imported srzoo"
"""


def read_code_blocks(page):
    """Return the (language, source) of each fenced block in `page`."""
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_without_srzoo(script):
    """Run `script` in a subprocess, and assert that it succeeds without importing srzoo."""
    command = [sys.executable, "-c", STANDALONE_RUNNER, script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory, make_phantom, write_nifti, photo_directory):
    """The input files that the pages assume to exist."""
    root = tmp_path_factory.mktemp("examples")
    for index, split in enumerate(["train", "train", "validation", "test"]):
        scan = make_phantom(index, (64, 64, 2))
        isotropic = 900 * generate_isotropic(index).ground_truth.voxels[:32, :32, :30]
        for directory in ("my_scans", "study", "scans_fine", f"SCANS/{split}"):
            write_nifti(root / directory / f"sub-{index}_T1w.nii.gz", scan)
        for directory in ("my_3d_scans", f"HEADS/{split}"):
            write_nifti(root / directory / f"sub-h{index}.nii.gz", isotropic, np.eye(4))
        write_nifti(root / f"HIPPOCAMPI/sub-c{index}.nii.gz", isotropic[2:], np.eye(4))
        write_nifti(root / f"my_masks/sub-{index}_mask.nii.gz", (scan > 300).astype(np.uint8))
        coarse = srzoo.load("spline").upscale(
            nib.load(root / f"study/sub-{index}_T1w.nii.gz"), voxel_size=(2, 2, 4)
        )
        write_nifti(root / f"scans_coarse/sub-{index}_T1w.nii", coarse.get_fdata(), coarse.affine)
    for name in ("thick", "scan"):
        write_nifti(root / f"{name}.nii.gz", make_phantom())
    phantom = Phantom()
    for name, axis in {"t1": None, "t2": 2, "t2_cor": 1}.items():
        for directory in (root, root / "exams/sub-01"):
            phantom.write_scan(directory / f"{name}.nii.gz", axis)
    for directory in ("my_photos", "Set5"):
        shutil.copytree(photo_directory, root / directory)
    shutil.copy(photo_directory / "0000.png", root / "photo.png")
    (root / "export").mkdir()
    write_dicom_series(root / "export", 10)
    return root


def minimise_training(argv):
    """Return the `train` command `argv` with the smallest network and the fewest steps."""
    argv, flags = list(argv), dict(MINIMAL_TRAIN_FLAGS)
    name = argv[argv.index("--model") + 1] if "--model" in argv else "csn-small"
    if "--init" not in argv and "--settings" not in argv and name in ARCHITECTURES:
        fields = get_fields(srzoo.create(name))
        flags |= {field: value for field, value in MINIMAL_FIELDS.items() if field in fields}
    for flag in (f"--{name}" for name in flags if f"--{name}" in argv):
        del argv[argv.index(flag) : argv.index(flag) + 2]
    return [*argv, *(f"--{name}={value}" for name, value in flags.items())]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)])
def test_page_examples_run(page, example_directory, run_command, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "examples"))
    if "converting" in page:
        pytest.importorskip("torch")
        shutil.copy(request.getfixturevalue("real_data_directory") / "weights/rlfn_x2.pth", ".")
    registries, namespace, variables = (ARCHITECTURES, LOSSES, IN_PLANE), {}, {}
    built_in_names = [set(registry) for registry in registries]

    def run_example(*argv):
        status, output = run_command(*(minimise_training(argv) if argv[0] == "train" else argv))
        # For a user each command is a new process, without the previous one's plugins.
        for registry, names in zip(registries, built_in_names, strict=True):
            for name in set(registry) - names:
                del registry[name]
        assert status == 0, (argv, output)

    prerequisites = ("sh", "\n".join(PREREQUISITE_COMMANDS.get(page, [])))
    for language, source in [prerequisites, *read_code_blocks(page)]:
        if language == "toml":
            Path("own.toml").write_text(source)
            run_example(
                "train", "--settings", "own.toml", "--features", "8", "--workdir", "runs/own"
            )
        elif filename := re.match(r"# (\w+\.py)\n", source):
            Path(filename[1]).write_text(source)
        elif language == "python" and "tensorflow_datasets" not in source:
            exec(source, namespace)
        elif language == "sh" and not source.startswith(("#!", "for ")) and "\nfor " not in source:
            for line in itertools.filterfalse(SKIPPED_LINES.search, source.splitlines()):
                if assignment := re.fullmatch(r'(\w+)="(.*)"', line):
                    variables[assignment[1]] = assignment[2]
                elif not line.startswith("python -m "):  # Benchmarks take many minutes.
                    prefix = next(prefix for prefix in SUBCOMMANDS if line.startswith(prefix))
                    line = re.sub(r"\$(\w+)", lambda match: variables[match[1]], line)
                    line = SUBCOMMANDS[prefix] + line.removeprefix(prefix)
                    run_example(*shlex.split(line, comments=True))

    if page == "docs/python.md":
        assert np.isfinite(namespace["gradient"]).all()
        assert np.any(namespace["gradient"])
        run_without_srzoo("run_exported.py")
        expected = namespace["model"].upscale(np.load("stack.npy"), spacing=(1, 1, 4), voxel_size=1)
        np.testing.assert_allclose(np.load("isotropic.npy"), expected, atol=1e-4 * expected.max())


@pytest.mark.parametrize("page", PAGES)
def test_documented_modules_exist(page):
    for module in re.findall(r"python -m ([\w.]+)", (ROOT / page).read_text()):
        assert importlib.util.find_spec(module), module


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_page_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
