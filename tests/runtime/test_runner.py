import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srzoo.layers.compiler import tracing_for
from srzoo.models.network import Network
from srzoo.runtime.runner import NetworkRunner


@pytest.fixture
def runner(make_small_model):
    model = make_small_model()
    return NetworkRunner(model.module, model.params, "csn")


def make_inputs(module, image_count=3):
    low_res = np.random.default_rng(0).random((image_count, 10, 12, 1), np.float32)
    return low_res, module.get_initial_estimate(low_res)


def apply_module(runner, low_res, base):
    return runner.module.apply({"params": runner.params}, low_res, base, method="refine")


def assert_close(actual, expected):
    """Allow float32 rounding, or that of a GPU's TensorFloat-32."""
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 1e-2
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def test_refine_numpy_matches_module(runner):
    inputs = make_inputs(runner.module)
    actual = runner.refine(*inputs)
    assert isinstance(actual, np.ndarray)
    assert_close(actual, jax.jit(apply_module, static_argnums=0)(runner, *inputs))


def test_refine_jax_array_stays_on_its_device_and_compiles_once(runner, executables):
    device = jax.local_devices()[-1]
    for image_count in (2, 19):
        inputs = make_inputs(runner.module, image_count)
        actual = runner.refine(*jax.device_put(inputs, device))
        assert actual.devices() == {device}
        assert len(executables) == 1
    assert_close(actual, runner.refine(*inputs))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_refine_under_jit_matches_numpy_without_side_effects(runner, executables, platform):
    inputs, progress_calls = make_inputs(runner.module, 19), []
    with jax.checking_leaks(), tracing_for(platform):
        actual = jax.jit(lambda *x: runner.refine(*x, lambda *y: progress_calls.append(y)))(*inputs)
    assert not progress_calls
    assert not executables
    assert_close(actual, runner.refine(*inputs))


def test_refine_gradient_matches_module(runner):
    low_res, base = make_inputs(runner.module)
    actual = jax.jit(jax.grad(lambda x: jnp.square(runner.refine(x, base)).sum()))(low_res)
    expected = jax.jit(jax.grad(lambda x: jnp.square(apply_module(runner, x, base)).sum()))(low_res)
    assert_close(actual, expected)


def test_refine_supports_vmap_and_export(runner):
    inputs = make_inputs(runner.module)
    stacked = jax.tree.map(lambda x: np.stack([0 * x, x]), inputs)
    exported = jax.export.export(jax.jit(jax.vmap(runner.refine)))(*stacked)
    assert_close(exported.call(*stacked)[1], runner.refine(*inputs))


def test_refine_caches_no_tracer_for_constant_inputs_under_jit(runner):
    inputs = make_inputs(runner.module)
    actual = jax.jit(lambda gain: gain * runner.refine(*inputs))(1.0)
    assert_close(actual, runner.refine(*inputs))


class TwoOutputNetwork(Network):
    """One input channel, three in `base`, and two output channels."""

    @property
    def spec(self):
        return super().spec._replace(output_channels=2)

    @nn.compact
    def refine(self, low, base):
        return nn.Dense(2, use_bias=False, name="mix")(base)


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_refine_takes_output_channels_from_spec(to_array):
    rng = np.random.default_rng(0)
    low_res, base, kernel = (
        rng.random(x, np.float32) for x in [(3, 4, 5, 1), (3, 8, 10, 3), (3, 2)]
    )
    runner = NetworkRunner(TwoOutputNetwork(), {"mix": {"kernel": kernel}}, "two-outputs")
    assert_close(runner.refine(to_array(low_res), to_array(base)), base @ kernel)
