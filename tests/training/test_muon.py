import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

from srzoo.training.muon import make_muon

SHAPES = {
    "a": (3, 3, 4, 6),
    "b": (3, 3, 4, 6),
    "c": (3, 3, 4, 6),
    "wide": (1, 1, 2, 9),
    "bias": (6,),
}


@pytest.mark.parametrize("device_count", [1, 2])
def test_muon_matches_optax_in_parameters_and_state(device_count):
    rng = np.random.default_rng(0)
    initial_params, *step_gradients = (
        {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
        for _ in range(4)
    )
    matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    dimensions = {name: matrix if len(shape) == 4 else None for name, shape in SHAPES.items()}

    def get_learning_rate(step):
        return 0.1 / (1 + step)

    def run_steps(optimiser):
        params, state = initial_params, optimiser.init(initial_params)
        for gradients in step_gradients:
            updates, state = optimiser.update(gradients, state, params)
            params = optax.apply_updates(params, updates)
        return params, state

    reference = optax.contrib.muon(
        get_learning_rate, weight_decay=0.02, muon_weight_dimension_numbers=dimensions
    )
    run_sharded = jax.shard_map(
        lambda: run_steps(make_muon(get_learning_rate, lambda _, leaf: leaf.ndim == 4, "batch")),
        mesh=Mesh(jax.devices("cpu")[:device_count], "batch"),
        in_specs=(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    with jax.default_matmul_precision("highest"):
        actual, expected = jax.jit(run_sharded)(), jax.jit(lambda: run_steps(reference))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)
