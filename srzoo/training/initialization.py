"""The state that a run starts from, in NumPy: a checkpoint, else `--init`, else random weights."""

import logging
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from srzoo.errors import SrzooError
from srzoo.inference.model import Model
from srzoo.models import Params, get_parameter_shapes, make_dummy_inputs, to_params, trace_network
from srzoo.progress import format_truncated_list
from srzoo.runs.checkpoints import Checkpoints, CorruptCheckpointError
from srzoo.training.plan import TrainingPlan
from srzoo.training.update import NetworkState, TrainingState, create_state
from srzoo.weights.model_card import ModelCard

log = logging.getLogger(__name__)


def select_inherited_params(plan: TrainingPlan, parent: Model, name: str) -> Params:
    """Return, by path, the parameters of `parent` (`--init name`) whose shapes fit `plan`.

    At another scale, those are all but the first and last layers'.
    """
    expected = flatten_dict(get_parameter_shapes(plan.network), sep="/")
    available = flatten_dict(parent.params, sep="/")
    if parent.module.is_through_plane and plan.network.is_through_plane:
        available = {
            k: _resize_kernel(v, expected.get(k), plan, parent) for k, v in available.items()
        }
    matches = {k: v for k, v in available.items() if k in expected and v.shape == expected[k].shape}
    is_same_class = type(parent.module) is type(plan.network)
    if not is_same_class or 2 * len(matches) < min(len(expected), len(available)):
        raise SrzooError(
            f"--init {name} is a {parent.card.architecture} whose weights do not fit this "
            f"{plan.architecture}. Omit --model and its fields to take them from --init."
        )
    return matches


def _resize_kernel(kernel: Any, expected: Any, plan: TrainingPlan, parent: Model) -> Any:
    """Pad a first or last `kernel` with zeros for new references or an error map, or crop it.

    Training then starts from exactly the parent's predictions without references.
    """
    new, old = plan.network.spec, parent.module.spec
    inputs = new.input_channels - old.input_channels
    outputs = (new.output_channels - old.output_channels) * plan.network.scale**2
    for growth in [(0, 0, inputs, 0), (0, 0, 0, outputs)] if kernel.ndim == 4 else []:
        if tuple(np.add(kernel.shape, growth)) == getattr(expected, "shape", None):
            padded = np.pad(kernel, [(0, max(0, count)) for count in growth])
            return padded[*map(slice, expected.shape)]
    return kernel


def create_initial_state(plan: TrainingPlan, inherited_params: Params) -> TrainingState:
    """Create the state at step 0 of `plan`: `inherited_params`, by path, and the rest random."""
    paths = flatten_dict(get_parameter_shapes(plan.network), sep="/").keys()
    if (missing := sorted(paths - inherited_params.keys())) and inherited_params:
        log.info("Not in --init at this size, so initialised: %s.", format_truncated_list(missing))
    # Under any recipe, a new branch for references must not change the parent's predictions.
    is_silent = plan.recipe.starts_silent or bool(inherited_params and plan.network.reference_slots)
    params = unflatten_dict(
        (_initialize_params(plan, is_silent) if missing else {}) | inherited_params, sep="/"
    )
    create = jax.jit(create_state, static_argnums=(1, 2))
    return jax.device_get(create(params, plan.recipe, plan.network.channels))


def _initialize_params(plan: TrainingPlan, is_silent: bool) -> Params:
    """Return the random initial parameters, by path. With `is_silent`, output layers are zero."""
    # Run eagerly, each kernel shape compiles once; one jitted function would compile every layer.
    network, key = plan.network, jax.random.key(plan.recipe.seed)
    inputs = jax.eval_shape(lambda: make_dummy_inputs(network))
    variables = network.lazy_init(key, *inputs, method=type(network).refine)
    params = flatten_dict(to_params(variables), sep="/")
    if is_silent:
        paths = ("/".join([*layer, "kernel"]) for layer in trace_network(network).output_layers)
        params |= {path: np.zeros_like(params[path]) for path in paths}
    return params


def make_zero_state(plan: TrainingPlan) -> TrainingState:
    """Return zeros in the structure, shapes and data types of the state of `plan`."""
    shapes = jax.eval_shape(
        lambda params: create_state(params, plan.recipe, plan.network.channels),
        get_parameter_shapes(plan.network),
    )
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def to_checkpoint_items(state: TrainingState) -> dict[str, Any]:
    """Return `state` under the keys that a checkpoint stores."""
    progress = {"step": state.step, "optimiser": state.network.optimiser, "losses": state.losses}
    progress |= {"discriminator": state.discriminator} if state.discriminator else {}
    return {"params": state.network.params, "progress": progress}


def load_or_create_state(
    plan: TrainingPlan, checkpoints: Checkpoints, inherited_params: Params
) -> tuple[TrainingState, ModelCard]:
    """Return the state and the card of the latest intact step in `checkpoints`.

    Without any checkpoint, return those of step 0 of `plan`, with `inherited_params`.
    """
    if not checkpoints.steps:
        return create_initial_state(plan, inherited_params), plan.card
    template = to_checkpoint_items(make_zero_state(plan))
    try:
        card, items = checkpoints.read("latest", lambda _: template)
    except CorruptCheckpointError as error:
        raise SrzooError(
            f"{error} No checkpoint is intact. Restore one from a backup, or choose another "
            "--workdir."
        ) from error
    if card.step < plan.recipe.steps:
        log.info("Resuming from step %d.", card.step)
    network = NetworkState(items["params"], items["progress"].pop("optimiser"))
    return TrainingState(network=network, **items["progress"]), card
