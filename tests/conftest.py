"""Shared fixtures.

`SRZOO_TEST_DATA` names the directory of real scans. `SRZOO_TEST_CACHE` names a compilation cache
directory that persists between test runs; by default a temporary one is used.
"""

import contextlib
import functools
import http.server
import os
import threading
from pathlib import Path

import hypothesis
import jax
import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import srzoo
from srzoo.cli.main import main
from srzoo.datasets.synthetic import generate_slices
from srzoo.models.registry import get_fields
from srzoo.models.tracing import get_parameter_shapes
from srzoo.runtime.devices import configure_cpu_devices
from srzoo.weights.model_card import ModelCard

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Two CPU devices on any machine, so that the tests cover the data-parallel step.
with pytest.MonkeyPatch.context() as core_count_patch:
    core_count_patch.setattr(os, "process_cpu_count", lambda: 2)
    configure_cpu_devices()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data_directory" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def configure_compilation_cache(tmp_path_factory):
    """Share one cache among all workers and subprocesses, which often compile the same step."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    # Absolute, because tests change the working directory.
    directory = str(Path(os.environ.get("SRZOO_TEST_CACHE") or base_directory / "jax").absolute())
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": directory, "XDG_CACHE_HOME": directory}
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory `SRZOO_TEST_DATA`. A test that uses it is slow, and is skipped without it."""
    if not (directory := os.environ.get("SRZOO_TEST_DATA")):
        pytest.skip("SRZOO_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def make_phantom():
    """A factory of (height, width, slices) volumes of up to 96×96×16, in scanner units."""

    def make_volume(seed=0, shape=(32, 32, 3)):
        return 900 * generate_slices(seed).ground_truth.voxels[: shape[0], : shape[1], : shape[2]]

    return make_volume


@pytest.fixture(scope="session")
def write_nifti():
    """A function that saves `voxels` to `path`, by default with a voxel size of 1×1×4 mm."""

    def write_file(path, voxels, affine=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        affine = np.diag([1, 1, 4, 1.0]) if affine is None else affine
        nib.save(nib.Nifti1Image(voxels, affine), path)
        return path

    return write_file


@pytest.fixture(scope="session")
def scan_directory(tmp_path_factory, make_phantom, write_nifti):
    """A BIDS tree of five subjects. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("scans")
    for seed in range(5):
        subject = f"sub-{seed:02}"
        write_nifti(directory / subject / "anat" / f"{subject}_T1w.nii.gz", make_phantom(seed))
    return directory


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory, make_phantom):
    """A directory of five 50×41 RGB images. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("photos")
    for seed in range(5):
        pixels = (make_phantom(seed, (50, 41, 3)) / 4).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{seed:04}.png")
    return directory


@pytest.fixture(scope="session")
def serve_directory():
    """A context manager that serves `directory` over HTTP on loopback, and yields its URL."""

    @contextlib.contextmanager
    def run_server(directory):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
        with (
            http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setenv("no_proxy", "127.0.0.1")
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()

    return run_server


@pytest.fixture(scope="session")
def minimal_train_options():
    """Keywords of `srzoo.train` for 12 steps of a very small network."""
    model_options = {"model": "csn-small", "blocks": 1, "stages": 1, "features": 12, "growth": 4}
    return model_options | {"recipe": "paper", "steps": 12, "batch_size": 4, "patch_size": 8}


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory, scan_directory, minimal_train_options):
    """The workdir of a finished run on `scan_directory`. Tests must not modify it."""
    workdir = tmp_path_factory.mktemp("run")
    srzoo.train(**minimal_train_options, data=scan_directory, workdir=workdir, validate_every=4)
    return workdir


@pytest.fixture(scope="session")
def make_random_model():
    """A factory of `Model`s with all parameters random, so that no initial 0 or 1 masks a bug."""

    def make_model(name, **fields):
        module, rng = srzoo.create(name, **fields), np.random.default_rng(0)

        def sample_parameter(leaf):
            if leaf.ndim == 4:
                return rng.normal(0, np.prod(leaf.shape[:3]) ** -0.5, leaf.shape).astype("f4")
            return rng.uniform(-0.5, 0.5, leaf.shape).astype("f4")

        model_card = ModelCard(name, get_fields(module), module.scale, module.degradation)
        params = jax.tree.map(sample_parameter, get_parameter_shapes(module))
        return srzoo.Model(module, params, model_card)

    return make_model


@pytest.fixture
def run_command(capsys):
    """A function that runs `srzoo` in-process, with keywords as flags: (exit status, output)."""

    def call_main(*argv, **flags):
        for name, value in flags.items():
            argv += (f"--{name.replace('_', '-')}", *([] if value is True else [value]))
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as system_exit:
            status = system_exit.code
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return call_main
