"""The training state, and the pure function that advances it by one step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from srzoo.layers import get_platform
from srzoo.models import BATCH_AXIS, STAGES_COLLECTION, STATE_KEY, Params, to_variables
from srzoo.training import adversarial
from srzoo.training.losses import LOSSES
from srzoo.training.recipes import Recipe
from srzoo.training.sampling import DeviceBuffer, PatchSampler

LOSS_HISTORY_LENGTH = 100
"""The number of recent steps whose losses the state keeps, and so the most in one dispatch."""

ERROR_MAP_WEIGHT = 0.05
"""The weight of the error map's least-squares fit in the loss."""

Losses = dict[str, Array]


class NetworkState(NamedTuple):
    """A network's parameters and optimiser state. Checkpoints store the names of these fields."""

    params: Params
    optimiser: optax.OptState


class TrainingState(NamedTuple):
    """All that a training step reads and updates, apart from the data."""

    step: Array
    network: NetworkState
    losses: Losses
    """Ring buffers of `loss` and of its terms, indexed by the step modulo their length."""
    discriminator: NetworkState | None = None
    vgg: adversarial.Vgg | None = None


def create_state(params: Params, recipe: Recipe, channels: int = 1) -> TrainingState:
    """Create the state at step 0 of `recipe`, for a network with `params` and `channels`."""
    optimiser, loss_names, discriminator = recipe.make_optimiser(), ["loss"], None
    if recipe.adversarial:
        loss_names += [*adversarial.LOSS_WEIGHTS, "discriminator"]
        key, example = jax.random.key(recipe.seed), jnp.zeros((1, 8, 8, channels))
        initial_params = adversarial.Discriminator().init(key, example)["params"]
        discriminator = NetworkState(initial_params, optimiser.init(initial_params))
    losses = {name: jnp.zeros(LOSS_HISTORY_LENGTH) for name in loss_names}
    network = NetworkState(params, optimiser.init(params))
    return TrainingState(jnp.zeros((), jnp.int32), network, losses, discriminator)


def update_state(
    sampler: PatchSampler, state: TrainingState, buffer: DeviceBuffer
) -> TrainingState:
    """Advance `state` by one step, on the patches that `sampler` takes from `buffer`.

    Each device of the mesh axis `BATCH_AXIS` runs this on its part of the batch. All random keys
    derive from the seed and the step, so resuming needs no further state.
    """
    module, recipe = sampler.module, sampler.recipe
    # If the batch does not divide between the devices, it is padded with patches of weight 0.
    per_device_count = -(-recipe.batch_size // lax.axis_size(BATCH_AXIS))
    indices = lax.axis_index(BATCH_AXIS) * per_device_count + jnp.arange(per_device_count)
    weights = (indices < recipe.batch_size) / recipe.batch_size
    patches = sampler.sample_patches(buffer, state.step, indices)
    dropout_key = jax.random.fold_in(recipe.get_step_key(state.step), ~indices[0])

    prefixes = tuple(recipe.freeze)
    frozen = {name: x for name, x in state.network.params.items() if name.startswith(prefixes)}

    def compute_loss(params: Params) -> tuple[Array, tuple[Losses, Array, Any]]:
        prediction, mutated = module.apply(
            to_variables(params | frozen),
            patches.low_res,
            patches.initial_estimate,
            method="refine",
            # Flax derives a random stream of any other name from "params".
            rngs={"dropout": dropout_key, "params": jax.random.fold_in(dropout_key, 1)},
            mutable=[STAGES_COLLECTION, *params.get(STATE_KEY, {})],
        )
        mutated = dict(mutated)
        prediction, error_map = jnp.split(prediction, [module.channels], axis=-1)
        outputs = [prediction, *jax.tree.leaves(mutated.pop(STAGES_COLLECTION, ()))]
        prediction, *stages = map(patches.apply_data_consistency, outputs)
        if state.discriminator and state.vgg:
            losses = adversarial.compute_generator_losses(
                prediction, patches.ground_truth, state.discriminator.params, state.vgg, recipe
            )
        else:
            losses = {"loss": recipe.compute_loss(prediction, stages, patches.ground_truth)}
        if module.predicts_error:
            error = lax.stop_gradient(jnp.abs(prediction - patches.noiseless))
            losses["loss"] += ERROR_MAP_WEIGHT * jax.vmap(LOSSES["rms"])(error_map, error)
        return (weights * losses["loss"]).sum(), (losses, prediction, mutated)

    network, discriminator = state.network, state.discriminator
    gradients, (losses, prediction, mutated) = jax.grad(compute_loss, has_aux=True)(network.params)
    network = _apply_gradients(network, gradients, recipe)
    network = network._replace(params=network.params | frozen)
    if mutated:
        network = network._replace(
            params=network.params | {STATE_KEY: lax.pmean(mutated, BATCH_AXIS)}
        )

    if discriminator:
        gradients, losses["discriminator"] = jax.grad(
            adversarial.compute_discriminator_loss, has_aux=True
        )(discriminator.params, prediction, patches.ground_truth, weights, recipe)
        discriminator = _apply_gradients(discriminator, gradients, recipe)

    means = lax.psum({name: (weights * loss).sum() for name, loss in losses.items()}, BATCH_AXIS)
    ring_index = state.step % LOSS_HISTORY_LENGTH
    history = {name: ring.at[ring_index].set(means[name]) for name, ring in state.losses.items()}
    return TrainingState(state.step + 1, network, history, discriminator, state.vgg)


def _apply_gradients(network: NetworkState, gradients: Params, recipe: Recipe) -> NetworkState:
    """Update `network` with the sum of all devices' `gradients`, by the optimiser of `recipe`."""
    flat, unflatten = ravel_pytree(gradients)  # Between hosts, each all-reduce costs a round trip.
    # Without the barrier, XLA on one device spends minutes undoing that for a deep network.
    gradients = unflatten(lax.optimization_barrier(lax.psum(flat, BATCH_AXIS)))
    # On GPUs, distributing the optimiser's work takes longer than repeating it on each.
    optimiser = recipe.make_optimiser(BATCH_AXIS if get_platform() == "cpu" else None)
    updates, optimiser_state = optimiser.update(gradients, network.optimiser, network.params)
    params: Any = optax.apply_updates(network.params, updates)
    return NetworkState(params, optimiser_state)
