import errno
import pkgutil
import subprocess
import sys
from types import SimpleNamespace

import jax.numpy as jnp
import nibabel as nib
import numpy as np
import pytest

from srzoo.errors import SrzooError
from srzoo.geometry import ImageType
from srzoo.inference.plan import _require_memory
from srzoo.runtime import memory, runner

UPSCALE_SCRIPT = """
import resource, sys
import psutil
import srzoo.batch.upscale, srzoo.inference.loading
from srzoo.cli.main import main
name, measure, free_bytes, *argv = sys.argv[1:]
limit = getattr(psutil.Process().memory_info(), measure) + int(free_bytes)
resource.setrlimit(getattr(resource, name), (limit, limit))
sys.exit(main(argv))
"""


def write_cgroup_files(directory, membership, mount, limits):
    """Mock /proc/self in `directory`, with a cgroup file system mounted at its `sys`."""
    root, file_system = mount
    files = {
        "cgroup": f"3:cpu,cpuacct:/other\n{membership}\n",
        "mountinfo": "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 20 0:26 {root} {directory}/sys rw shared:4 - {file_system}\n",
    } | {f"sys/{path}": f"{limit}\n" for path, limit in limits.items()}
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.fixture
def set_free_bytes(monkeypatch, tmp_path_factory):
    """A function that puts this process in a mock cgroup with that much free memory."""

    def set_limit(free_bytes):
        usage, directory = memory.psutil.Process().memory_info(), tmp_path_factory.mktemp("proc")
        monkeypatch.setattr(memory.psutil.Process, "memory_info", lambda _: usage)
        limit = usage.rss - getattr(usage, "shared", 0) + free_bytes
        write_cgroup_files(directory, "0::/job", ("/", V2), {"job/memory.max": limit})
        monkeypatch.setattr(memory, "PROCESS_DIRECTORY", directory)

    return set_limit


@pytest.mark.parametrize(
    ("membership", "mount", "limits", "expected"),
    [
        ("0::/job", ("/", V2), {"job/memory.max": 5000}, 5000),
        ("0::/job", ("/", V2), {"job/memory.max": "max", "other/memory.max": 1}, None),
        ("0::/job/step", ("/", V2), {"job/memory.max": 5000, "job/step/memory.max": "max"}, 5000),
        ("0::/", ("/", V2), {"memory.max": 5000}, 5000),
        (
            "4:memory:/job/step",
            ("/", V1),
            {"job/memory.limit_in_bytes": 5000, "job/step/memory.limit_in_bytes": 2**63 - 4096},
            5000,
        ),
        ("4:memory:/docker/a", ("/docker/a", V1), {"memory.limit_in_bytes": 5000}, 5000),
        ("4:memory:/docker/a", ("/docker/b", V1), {"memory.limit_in_bytes": 5000}, None),
    ],
)
def test_read_cgroup_limit_is_lowest_of_ancestors(tmp_path, membership, mount, limits, expected):
    write_cgroup_files(tmp_path, membership, mount, limits)
    assert memory.read_cgroup_limit(tmp_path) == expected


def test_read_cgroup_limit_is_none_without_proc(tmp_path):
    assert memory.read_cgroup_limit(tmp_path / "missing") is None


def test_require_memory_accepts_exactly_what_fits(set_free_bytes):
    set_free_bytes(10**8)
    memory.require_memory(10**8, "The job", "Crop it")
    with pytest.raises(SrzooError, match=r"The job needs about 0\.10 GB.*cgroup.*Crop it"):
        memory.require_memory(10**8 + 1, "The job", "Crop it")


def test_require_memory_of_plan_depends_on_the_method(set_free_bytes):
    scan, grids = SimpleNamespace(name="scan.nii"), [SimpleNamespace(shape=(600, 600, 200))]
    set_free_bytes(12 * 10**8)
    with pytest.raises(SrzooError, match="600×600×200 from scan"):
        _require_memory(scan, grids, ImageType.INTENSITY, uses_network=True)
    _require_memory(scan, grids, ImageType.INTENSITY, uses_network=False)
    set_free_bytes(10**8)
    _require_memory(scan, grids, ImageType.LABELS, uses_network=False)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces resource limits")
@pytest.mark.parametrize(("resource", "measure"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
@pytest.mark.parametrize(("voxel_size", "fits"), [(0.1, False), (1, True)])
def test_upscale_command_checks_resource_limit_before_work(
    tmp_path, resource, measure, voxel_size, fits
):
    voxels = np.random.default_rng(0).random((80, 80, 10), np.float32) * 100
    nib.save(nib.Nifti1Image(voxels, np.diag([1, 1, 5, 1])), input_path := tmp_path / "in.nii")
    argv = ["upscale", input_path, tmp_path / "out.nii", "--voxel-size", voxel_size]
    command = [sys.executable, "-c", UPSCALE_SCRIPT, resource, measure, 2 * 10**9, *argv]
    process = subprocess.run(
        [*map(str, command), "--checkpoint", "spline"], capture_output=True, text=True
    )
    assert process.returncode == (0 if fits else 1), process.stderr
    assert (tmp_path / "out.nii").exists() == fits
    if not fits:
        (message,) = process.stderr.splitlines()
        assert message.startswith("Error: A volume of 800×800×500")
        assert "ulimit" in message


def test_runner_limits_workers_and_refuses_scratch_beyond_cgroup_limit(
    make_small_model, set_free_bytes, monkeypatch
):
    model = make_small_model()
    network_runner = runner.NetworkRunner(model.module, model.params, "csn")
    monkeypatch.setattr(runner, "get_platform", lambda: "cpu")
    monkeypatch.setattr(runner, "get_core_count", lambda: 64)
    set_free_bytes(10**8)
    assert network_runner._get_worker_count(12 * 10**6, 1) == 4
    assert network_runner._get_worker_count(10**8, 1) == 1
    with pytest.raises(SrzooError, match=r"csn.*cgroup.*Crop the image"):
        network_runner._get_worker_count(10**8 + 1, 1)


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.ones(2**55),
        lambda: jnp.ones(2**55).block_until_ready(),
        lambda: raise_error(MemoryError()),
        lambda: raise_error(OSError(errno.ENOMEM, "Cannot allocate memory")),
    ],
)
def test_command_reports_failed_allocation_in_one_message(run_command, monkeypatch, allocate):
    monkeypatch.setattr(pkgutil, "resolve_name", lambda _: lambda *_: allocate())
    status, output = run_command("list")
    assert status == 1
    (message,) = output.splitlines()
    assert message.startswith("Error: Out of memory")


def test_command_propagates_other_errors(run_command, monkeypatch):
    monkeypatch.setattr(pkgutil, "resolve_name", lambda _: raise_error(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        run_command("list")
