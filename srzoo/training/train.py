"""Executing a training run, on one process or on several."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import jax

from srzoo.inference.loading import load
from srzoo.inference.model import Model
from srzoo.progress import Progress, format_count, no_progress
from srzoo.runs import checkpoints, distributed, manifest, signals
from srzoo.runtime.devices import configure_cpu_devices
from srzoo.training.callbacks import TrainingCallbacks
from srzoo.training.fit import CompiledTrainStep, fit
from srzoo.training.initialization import load_or_create_state, make_zero_state
from srzoo.training.plan import FieldGetter
from srzoo.training.run_config import RunConfig, load_run_config
from srzoo.training.run_logger import RunLogger
from srzoo.training.settings import TrainSettings, read_settings, write_settings
from srzoo.training.shards import Prefetcher, Shards
from srzoo.training.update import TrainingState

log = logging.getLogger(__name__)


def train(model: str | None = None, *, progress: Progress = no_progress, **flags: Any) -> Model:
    """Train the architecture `model` as `train.py` does, and return the best checkpoint's model.

    `flags` are the flags of `train.py` as keywords. `progress(task, done, total, detail)` is
    called as the run advances.

    >>> srzoo.train("csn-small", data="my_scans", steps=2000, blocks=3, workdir="runs/mine")
    """
    flags = {name: value for name, value in (flags | {"model": model}).items() if value is not None}
    file_flags = read_settings(Path(flags["settings"])) if "settings" in flags else {}
    settings, fields = TrainSettings.from_keywords(**file_flags | flags)
    return load(run_training(settings, lambda _: fields, progress))


def run_training(settings: TrainSettings, get_fields: FieldGetter, progress: Progress) -> Path:
    """Train with `settings` and the model fields from `get_fields`; return the run's directory."""
    configure_cpu_devices()
    distributed.initialize(settings.coordinator, settings.processes, settings.process_id)
    with ExitStack() as exit_stack:
        with distributed.synchronize_errors():
            config = load_run_config(settings, get_fields, exit_stack, progress)
        distributed.require_agreement(
            config.flags | config.intervals._asdict() | config.data.digests
        )
        config = config._replace(pool_gb=distributed.gather_values(config.pool_gb)[0])
        with distributed.synchronize_errors():
            state, run_logger = _open_run(config, exit_stack)
        if distributed.gather_values(run_logger is not None)[0]:
            _run_steps(config, distributed.broadcast_from_primary(state), run_logger, progress)
        else:
            log.info(
                "The run in %s has already taken its %d steps.",
                config.workdir,
                config.intervals.steps,
            )
    return config.workdir


def _open_run(config: RunConfig, exit_stack: ExitStack) -> tuple[TrainingState, RunLogger | None]:
    """Prepare the run's directory, and return the state to start from and the run's logger.

    A secondary process writes nothing and gets a state of zeros. Neither it nor a finished run
    gets a logger.
    """
    plan, workdir = config.plan, config.workdir
    if not distributed.is_primary_process():
        return make_zero_state(plan), None
    if config.is_new:
        exit_stack.enter_context(manifest.lock_workdir(workdir))
        flags = config.flags | {"pool_gb": config.pool_gb} | config.data.digests
        manifest.create_manifest(workdir, flags, plan.card)
    write_settings(workdir, config.explicit_settings)
    store = checkpoints.Checkpoints(workdir)
    state, card = load_or_create_state(plan, store, config.inherited_params)
    if card.step == plan.recipe.steps and card.validation_psnr is not None:
        return state, None
    run_logger = RunLogger(plan, config.intervals, store, card, config.data.validation_cases)
    exit_stack.callback(run_logger.writer.close)
    return state, run_logger


def _run_steps(
    config: RunConfig, state: TrainingState, run_logger: RunLogger | None, progress: Progress
) -> None:
    plan, sampler, recipe = config.plan, config.plan.sampler, config.plan.recipe
    sharding = distributed.make_replicated_sharding(recipe.batch_size)
    distributed.open_connections(sharding)
    log.info(
        "Training %s (%s) for %s with the %s recipe, in %s on %s.",
        plan.architecture,
        format_count(sum(leaf.size for leaf in jax.tree.leaves(state.network.params)), "parameter"),
        *(plan.format_degradation(" ×"), recipe.name, recipe.precision),
        format_count(sharding.mesh.size, f"{jax.default_backend().upper()} device"),
    )
    shards = Shards(config.data.datasets, sampler, config.pool_gb * 1e9)
    if shards.shard_count > 1:
        log.info(
            "The data streams in %d shards of up to %g GB, each for %s.",
            *(shards.shard_count, config.pool_gb, format_count(shards.steps_per_buffer, "step")),
        )
    train_step = CompiledTrainStep(sampler, sharding)
    state = distributed.replicate(state._replace(vgg=config.vgg), sharding)
    with (
        closing(Prefetcher(shards, sharding, progress)) as prefetcher,
        signals.DeferredSignals() as deferred_signals,
        distributed.detect_host_failure(),
    ):
        callbacks = TrainingCallbacks(config.intervals, deferred_signals, run_logger, progress)
        fit(state, train_step, prefetcher, callbacks)
