"""Resolving a user's settings into the configuration of a run, without writing anything."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import jax

from srzoo.inference.loading import load
from srzoo.models import registry
from srzoo.progress import Progress
from srzoo.runs.checkpoints import Checkpoints
from srzoo.runs.manifest import inspect_workdir
from srzoo.runtime.memory import get_memory_limit
from srzoo.training.adversarial import Vgg, read_vgg
from srzoo.training.data import TrainingData, load_training_data
from srzoo.training.initialization import select_inherited_params
from srzoo.training.plan import FieldGetter, TrainingPlan, make_training_plan
from srzoo.training.resumption import restore_run
from srzoo.training.settings import Intervals, TrainSettings
from srzoo.weights.files import Params, hash_params


class RunConfig(NamedTuple):
    """All the inputs of a run, read and validated."""

    workdir: Path
    is_new: bool
    """Whether `workdir` has no manifest yet."""
    settings: TrainSettings
    plan: TrainingPlan
    flags: dict[str, Any]
    """The values that must be the same on resuming, by flag name."""
    data: TrainingData
    intervals: Intervals
    pool_gb: float
    inherited_params: Params
    """The parameters taken from `--init`, by path."""
    starts_with_references: bool
    """Whether those parameters were trained with references."""
    vgg: Vgg | None

    @property
    def explicit_settings(self) -> dict[str, Any]:
        """The flags that repeat the run, with every default filled in."""
        plan = self.plan
        values = {
            name: plan.flags.get(name, value)
            for name, value in vars(self.settings).items()
            if name not in {"settings", "workdir", "coordinator", "processes", "process_id"}
        }
        return {
            **values,
            **registry.get_fields(plan.network),
            "axis": self.settings.axis,
            "pool_gb": self.pool_gb,
            "validate_every": self.intervals.validate_every,
            # The adversarial recipe refuses --loss, and the slices degradation refuses --scale.
            "loss": None if plan.recipe.adversarial else plan.recipe.loss,
            "scale": None if plan.network.is_through_plane else plan.network.scale,
        }


def load_run_config(
    settings: TrainSettings, get_fields: FieldGetter, exit_stack: ExitStack, progress: Progress
) -> RunConfig:
    """Resolve `settings`, and the model fields from `get_fields`, for a new or a resumed run.

    Every check that needs no data comes before the data is read, which reports `progress`. A
    resumed run stays locked until `exit_stack` closes.
    """
    manifest = inspect_workdir(settings.workdir) if settings.workdir else None
    # A run with a checkpoint needs only its own card: the source of --init may no longer exist.
    parent, parent_card = None, manifest.card if manifest and settings.init else None
    if settings.init and not (settings.workdir and Checkpoints(settings.workdir).steps):
        parent = load(settings.init).select_model(settings.degradation)
    plan = make_training_plan(settings, get_fields, parent.card if parent else parent_card)
    if not (workdir := settings.workdir):
        manifest = inspect_workdir(
            workdir := Path(f"runs/{plan.architecture}-{plan.format_degradation('-x')}")
        )

    flags = {"init": settings.init, "subject_pattern": settings.subject_pattern}
    if vgg := read_vgg(settings.vgg) if plan.recipe.adversarial else None:
        flags["vgg"] = hash_params(vgg)[:16]
    inherited_params = select_inherited_params(plan, parent, str(settings.init)) if parent else {}
    if manifest:
        plan, data = restore_run(workdir, manifest, settings, plan, flags, exit_stack, progress)
    else:
        data = load_training_data(settings, plan, progress)
        plan = dataclasses.replace(plan, history=data.add_to_card(plan.history))
    return RunConfig(
        workdir=workdir,
        is_new=manifest is None,
        settings=settings,
        plan=plan,
        flags=plan.flags | flags,
        data=data,
        intervals=Intervals.from_settings(settings, plan.recipe.steps),
        pool_gb=settings.pool_gb or (manifest.flags["pool_gb"] if manifest else _choose_pool_gb()),
        inherited_params=inherited_params,
        starts_with_references=bool(parent and parent.reference_slots),
        vgg=vgg,
    )


def _choose_pool_gb() -> float:
    """Return an eighth of a device's memory, since two buffers exist while one replaces the other.

    More than 4 GB would delay the first step, and exceed the limit of a job on a shared host.
    """
    statistics = jax.local_devices()[0].memory_stats() or {}
    return min(round(statistics.get("bytes_limit", get_memory_limit().total_bytes) / 8e9, 2), 4.0)
