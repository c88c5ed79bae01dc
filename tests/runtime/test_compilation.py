import contextlib
from pathlib import Path

import jax
import numpy as np
import pytest

from srzoo.runtime import compilation, compilation_cache


def test_executables_are_shared_between_slice_counts_and_sizes(make_small_model, executables):
    model, rng = make_small_model(growth=3), np.random.default_rng(0)
    for slice_count in (1, 5, 70):
        model.upscale(rng.random((9, 9, slice_count)))
    assert len(executables) == 1
    for height in range(17, 33):
        model.upscale(rng.random((height, 49 - height)))
    assert len(executables) == 3


def test_executables_are_reused_for_new_weights(make_small_model, make_phantom, monkeypatch):
    expected = make_small_model().upscale(make_phantom())
    monkeypatch.setattr(compilation, "load_or_compile", None)
    np.testing.assert_array_equal(make_small_model().upscale(make_phantom()), expected)


def test_compilation_cache_skips_tracing_and_replaces_corrupt_files(
    make_small_model, make_phantom, executables, monkeypatch, tmp_path, request
):
    def upscale_as_new_process():
        executables.clear()
        return model.upscale(make_phantom())

    if jax.default_backend() != "cpu":
        pytest.skip("Only CPU executables are cached")
    model, directory = make_small_model(), jax.config.values["jax_compilation_cache_dir"]
    request.addfinalizer(lambda: jax.config.update("jax_compilation_cache_dir", directory))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    expected = upscale_as_new_process()
    with monkeypatch.context() as patch:
        patch.setattr(type(model.module), "apply", None)
        np.testing.assert_array_equal(upscale_as_new_process(), expected)
    (path,) = tmp_path.glob("srzoo-*")
    path.write_bytes(path.read_bytes()[:-9])
    for _ in ("recompiling", "loading the new file"):
        np.testing.assert_array_equal(upscale_as_new_process(), expected)


def test_load_or_compile_keys_on_jax_settings_that_change_the_code(make_small_model, tmp_path):
    def count_cache_entries(**settings):
        settings["jax_compilation_cache_dir"] = str(tmp_path)
        with contextlib.ExitStack() as exit_stack:
            for name, value in settings.items():
                exit_stack.callback(jax.config.update, name, jax.config.values[name])
                jax.config.update(name, value)
            compilation_cache.load_or_compile(
                jax.numpy.negative, arguments, module, "negate", jax.stages.Lowered.compile
            )
        return len(list(tmp_path.glob("srzoo-*")))

    module, arguments = make_small_model().module, (jax.device_put(1.0, jax.devices("cpu")[0]),)
    assert count_cache_entries(jax_optimization_level="O0") == 1
    assert count_cache_entries() == 2
    assert count_cache_entries(jax_traceback_filtering="off") == 2


def test_hash_environment_covers_source_files_in_every_subpackage(monkeypatch, tmp_path):
    assert Path(compilation_cache.PACKAGE_DIRECTORY, "layers/convolution.py").is_file()
    monkeypatch.setattr(compilation_cache, "PACKAGE_DIRECTORY", tmp_path)
    hash_uncached = compilation_cache.hash_environment.__wrapped__
    before = hash_uncached()
    (tmp_path / "new/nested").mkdir(parents=True)
    (tmp_path / "new/nested/layer.py").write_text("SIZE = 3")
    assert hash_uncached() != before
