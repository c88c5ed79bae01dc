"""The training loop. It does no I/O: logs, checkpoints and signals belong to its callbacks."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from srzoo.layers import (
    CompilerOptions,
    compile_with_fallback,
    get_compiler_options,
    get_platform,
    tracing_for,
)
from srzoo.models import (
    Network,
    get_parameter_shapes,
    iterate_equations,
    make_dummy_inputs,
    to_variables,
)
from srzoo.training.sampling import DeviceBuffer, PatchSampler
from srzoo.training.shards import Prefetcher
from srzoo.training.update import LOSS_HISTORY_LENGTH, Losses, TrainingState, update_state


class Callbacks(Protocol):
    """What `fit` calls around each dispatch, which is one call of the compiled step."""

    def on_idle(self, state: TrainingState, step: int) -> AbstractContextManager[None]:
        """Wrap the wait for data after `step`, during which `state` can be read or saved."""

    def get_max_step_count(self, step: int) -> int:
        """Return the most steps that the dispatch after `step` may take."""

    def on_steps_end(self, state: TrainingState, start: int, stop: int, losses: Losses) -> None:
        """Receive the `state` and `losses` of steps `start` to `stop`, maybe still computing."""


class CompiledTrainStep:
    """`update_state`, compiled to take many steps in one dispatch on all the devices of a mesh."""

    def __init__(
        self, sampler: PatchSampler, sharding: jax.NamedSharding, target: str | None = None
    ) -> None:
        """Train on `sampler`'s patches over `sharding`, for the platform `target` or JAX's own."""
        self._sampler, self._sharding = sampler, sharding
        self.total_steps, self._target = sampler.recipe.steps, target or get_platform()
        self.compiler_options = get_compiler_options(self._target)
        self._static_step_counts: tuple[int, ...] = ()
        """The step counts to compile an executable for. If empty, one executable takes any."""
        if self._target != "cpu":
            # An accelerator must know the count in advance, or it asks the host after every step.
            self._static_step_counts = (LOSS_HISTORY_LENGTH, 10, 1)
        elif _uses_xla_convolution(sampler.module):
            self._static_step_counts = (1,)  # On a CPU its gradient is 20 times as slow in a loop.
        self._compiled: Any = None

    def jit(self, options: CompilerOptions) -> Any:
        """Return the function that `__call__` runs, jitted with the compiler `options`."""
        return jax.jit(
            partial(_advance_state, self._sampler, self._sharding, self._target),
            donate_argnums=0,
            static_argnums=2 if self._static_step_counts else (),
            compiler_options=options,
        )

    def get_step_count(self, max_step_count: int) -> int:
        """Return the longest supported dispatch of at most `max_step_count` steps."""
        return max(n for n in self._static_step_counts or [max_step_count] if n <= max_step_count)

    def __call__(
        self, state: TrainingState, buffer: DeviceBuffer, step_count: int
    ) -> tuple[TrainingState, Losses]:
        """Take `step_count` steps on `buffer`. `state` is donated, and is invalid afterwards.

        The returned losses are a copy, which stays valid after the next dispatch.
        """
        self._compiled = self._compiled or compile_with_fallback(
            self.compiler_options,
            self.jit,
            lambda compiled: compiled(jax.tree.map(jnp.copy, state), buffer, step_count),
        )
        return self._compiled(state, buffer, step_count)


def fit(
    state: TrainingState,
    train_step: CompiledTrainStep,
    prefetcher: Prefetcher,
    callbacks: Callbacks,
) -> TrainingState:
    """Advance `state` to the last step with `train_step`, on the buffers of `prefetcher`.

    `callbacks` limit the length of each dispatch, and run before and after it.
    """
    step = int(state.step)
    while True:
        with callbacks.on_idle(state, step):
            if step == train_step.total_steps:
                return state
            prefetcher.advance_to(step)
        assert prefetcher.buffer
        max_step_count = min(callbacks.get_max_step_count(step), prefetcher.end_step - step)
        step_count = train_step.get_step_count(max_step_count)
        state, losses = train_step(state, prefetcher.buffer, step_count)
        callbacks.on_steps_end(state, step, step + step_count, losses)
        step += step_count


def _advance_state(
    sampler: PatchSampler,
    sharding: jax.NamedSharding,
    target: str,
    state: TrainingState,
    buffer: DeviceBuffer,
    step_count: int,
) -> tuple[TrainingState, Losses]:
    spec, unroll = sharding.spec, isinstance(step_count, int) and step_count == 1

    @partial(jax.shard_map, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    def run_on_device(state: TrainingState, buffer: DeviceBuffer) -> TrainingState:
        return jax.lax.fori_loop(
            0,
            step_count,
            lambda _, state: update_state(sampler, state, buffer),
            state,
            unroll=unroll,
        )

    # By default a GPU multiplies float32 with a 10-bit mantissa, which suffices only for bfloat16.
    precision = "highest" if target != "cpu" and sampler.recipe.precision == "float32" else None
    with tracing_for(target), jax.default_matmul_precision(precision):
        state = run_on_device(state, buffer)
    return state, jax.tree.map(jnp.copy, state.losses)


def _uses_xla_convolution(module: Network) -> bool:
    inputs = to_variables(get_parameter_shapes(module)), *make_dummy_inputs(module)
    jaxpr = jax.make_jaxpr(partial(module.apply, method="refine"))(*inputs).jaxpr
    return any(x.primitive is jax.lax.conv_general_dilated_p for x in iterate_equations(jaxpr))
