import importlib.metadata
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from srzoo.cache import get_cache_directory
from srzoo.errors import SrzooError
from srzoo.layers.winograd import abi, object_code, operations
from srzoo.layers.winograd.linking import hash_inputs, link_kernel, register_handler

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The kernels need a CPU")

CONVOLVE_SCRIPT = """
import sys
import numpy as np
from srzoo.layers.winograd.operations import convolve
result = convolve(np.ones((1, 3, 3, 16), "f4"), np.ones((3, 3, 16, 16), "f4"))
print(round(float(result[0, 1, 1, 0])), "numba" in sys.modules)
"""


def run_in_subprocess(setup="", cwd=None, **environment):
    command, environment = [sys.executable, "-c", setup + CONVOLVE_SCRIPT], os.environ | environment
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True).split()


def compile_empty_handler(name):
    from srzoo.layers.winograd import calls

    handler = calls.compile_handler(calls.compile_native(lambda operands, results: None))
    return object_code.emit_object(handler, name)


def test_link_kernel_loads_cached_code_without_numba():
    link_kernel(("convolution", 3))
    assert run_in_subprocess() == ["144", "False"]


@pytest.mark.slow
def test_link_kernel_recompiles_a_corrupt_cache_entry(tmp_path):
    link_kernel(("convolution", 3))
    (tmp_path / "srzoo").mkdir()
    for path in get_cache_directory().glob("srzoo_convolution_3-*"):
        (tmp_path / "srzoo" / path.name).write_bytes(path.read_bytes()[:-100])
    assert run_in_subprocess(XDG_CACHE_HOME=str(tmp_path)) == ["144", "True"]
    assert run_in_subprocess(XDG_CACHE_HOME=str(tmp_path)) == ["144", "False"]


@pytest.mark.slow
def test_link_kernel_works_with_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert run_in_subprocess(XDG_CACHE_HOME=str(tmp_path / "file")) == ["144", "True"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["environment", "file", "assignment"])
def test_link_kernel_ignores_numba_settings(source, tmp_path):
    options = {"XDG_CACHE_HOME": str(tmp_path)}
    if source == "environment":
        options |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_DISABLE_JIT": "1"}
    elif source == "file":
        pytest.importorskip("yaml")
        (tmp_path / ".numba_config.yaml").write_text("boundscheck: 1")
        options["cwd"] = tmp_path
    else:
        options["setup"] = "import numba; numba.config.BOUNDSCHECK = 1"
    assert run_in_subprocess(**options)[0] == "144"
    assert run_in_subprocess(XDG_CACHE_HOME=str(tmp_path)) == ["144", "False"]


def test_compile_kernel_uses_a_subprocess_only_after_a_setting_changes():
    script = """
from srzoo.layers.winograd import object_code
object_code._compile_in_process = lambda _: print("in-process")
object_code._compile_in_subprocess = lambda _: print("subprocess")
object_code.compile_kernel(("convolution", 3))
import numba
numba.njit(lambda: 0)()
object_code.compile_kernel(("convolution", 5))
numba.config.LOOP_VECTORIZE = 0
object_code.compile_kernel(("kernel_gradient", 3))
"""
    environment = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["in-process", "in-process", "subprocess"]


def test_hash_inputs_covers_the_numba_version(monkeypatch):
    before = hash_inputs.__wrapped__()
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99.0")
    assert hash_inputs.__wrapped__() != before


def test_emit_object_error_names_an_unresolved_symbol():
    import numba

    allocating_handler = numba.cfunc("float64(int64)")(lambda count: np.ones(count).sum())
    with pytest.raises(SrzooError, match="unresolved symbol NRT_MemInfo_alloc"):
        object_code.emit_object(allocating_handler, "srzoo_test")


def test_register_handler_rejects_a_missing_entry_point():
    with pytest.raises(SrzooError, match="symbol srzoo_missing of a CPU kernel is unresolved"):
        register_handler("srzoo_missing", compile_empty_handler("srzoo_other"))


@pytest.mark.parametrize("version", [(0, 1000), (1, 0)])
def test_register_handler_reports_an_ffi_version_that_xla_refuses(version, monkeypatch):
    monkeypatch.setattr(abi, "API_VERSION", version)
    with pytest.raises(SrzooError, match=r"Install a version of JAX.*\({}\.{}\)".format(*version)):
        register_handler("srzoo_incompatible", compile_empty_handler("srzoo_incompatible"))


@pytest.mark.parametrize("vector_count", [1, 4])
def test_convolve_matches_einsum_for_each_panel_width(vector_count, monkeypatch):
    monkeypatch.setattr(operations, "MAX_PANEL_VECTORS", vector_count)
    rng = np.random.default_rng(0)
    images, kernel = (
        rng.random((1, 3, 3, 20 + vector_count), "f4"),
        rng.random((3, 3, 20 + vector_count, 60), "f4"),
    )
    centre, vjp_fn = jax.vjp(lambda k: operations.convolve(images, k)[0, 1, 1], kernel)
    np.testing.assert_allclose(centre, np.einsum("hwi,hwio", images[0], kernel), rtol=1e-5)
    np.testing.assert_allclose(
        vjp_fn(kernel[0, 0, 0])[0], images[0, ..., None] * kernel[0, 0, 0], atol=1e-5
    )
