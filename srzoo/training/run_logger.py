"""A run's outputs during training: its logs, its checkpoints and their validation scores."""

import dataclasses
import logging
import time
from functools import cached_property
from typing import Any

import jax
import numpy as np

from srzoo.datasets.case import Case
from srzoo.errors import SrzooError
from srzoo.evaluation.methods import ModelMethod
from srzoo.evaluation.references import ReferenceCache
from srzoo.evaluation.scoring import CaseResult, compute_mean_score, score_cases
from srzoo.inference.loading import load
from srzoo.inference.model import Model
from srzoo.runs.checkpoints import Checkpoints
from srzoo.training.initialization import to_checkpoint_items
from srzoo.training.plan import TrainingPlan
from srzoo.training.settings import Intervals
from srzoo.training.update import TrainingState
from srzoo.weights.model_card import ModelCard

log = logging.getLogger(__name__)

MAX_UNSAVED_SECONDS = 600
"""The longest that a run trains without a checkpoint, whatever its intervals."""


class RunLogger:
    """Writes a run's logs and checkpoints. Only the primary process has one."""

    def __init__(
        self,
        plan: TrainingPlan,
        intervals: Intervals,
        checkpoints: Checkpoints,
        card: ModelCard,
        validation_cases: list[Case],
        starts_with_references: bool = False,
    ) -> None:
        """Continue from the step of `card`, and discard any later logs and `checkpoints`.

        Step 0 is validated without references, unless the network `starts_with_references`.
        """
        from srzoo.runs.events import MetricWriter  # tensorboardX is slow to import.

        self._plan, self._intervals, self._validation_cases = plan, intervals, validation_cases
        self._checkpoints, self._saved_card, self._save_time = checkpoints, card, time.monotonic()
        self._schedule = jax.jit(plan.recipe.make_schedule())
        self._baseline = plan.degradation_config.acquisition.baselines[0]
        self._reference_cache = ReferenceCache()
        self._starts_with_references = starts_with_references
        checkpoints.discard_after(card.step)
        is_validated = card.validation_psnr is not None
        self.writer = MetricWriter(checkpoints.workdir, card.step, is_validated, self._baseline)

    def log_losses(self, logged_step: int, losses: dict[str, np.ndarray]) -> None:
        """Write the log lines that are due, from the `losses` of each step after `logged_step`."""
        if not (is_finite := np.isfinite(losses["loss"])).all():
            raise self._make_divergence_error("The loss", logged_step + 1 + int(is_finite.argmin()))
        for start in range(0, len(is_finite), self._intervals.log_every):
            stop = min(start + self._intervals.log_every, len(is_finite))
            if self._is_due(step := logged_step + stop, self._intervals.log_every):
                means = {name: float(loss[start:stop].mean()) for name, loss in losses.items()}
                self.writer.write_scalars(
                    step, **means, learning_rate=float(self._schedule(step - 1))
                )

    def is_checkpoint_due(self, step: int) -> bool:
        """Return whether `step` must be saved, by the intervals or by the elapsed time."""
        return time.monotonic() - self._save_time > MAX_UNSAVED_SECONDS or self._is_due(
            step, self._intervals.checkpoint_every, self._intervals.validate_every
        )

    def save_checkpoint(self, state: TrainingState, step: int) -> None:
        """Save `state` as the checkpoint of `step`, unless that step is saved already."""
        if step == self._saved_card.step:
            return
        # Copies, since a view would alias memory that the next step reuses.
        items = jax.tree.map(np.array, to_checkpoint_items(state))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(items)):
            raise self._make_divergence_error("A weight or the optimiser's state", step)
        self.writer.sync()
        self._checkpoints.save(card := dataclasses.replace(self._plan.card, step=step), items)
        self._saved_card, self._save_time = card, time.monotonic()

    def validate_if_due(self, state: TrainingState, step: int) -> None:
        """Score `state` if `step` is saved, unscored and due for validation.

        Saving before scoring lets a run stop during a long validation.
        """
        is_unscored = step == self._saved_card.step and self._saved_card.validation_psnr is None
        if not (is_unscored and self._is_due(step, self._intervals.validate_every)):
            return
        model = Model(
            self._plan.network, jax.tree.map(np.array, state.network.params), self._saved_card
        )
        (baseline_psnr, baseline), (psnr, result) = self._baseline_score, self._score_model(model)
        scores: dict[str, Any] = {"validation_psnr": psnr, f"{self._baseline}_psnr": baseline_psnr}
        self.writer.write_scalars(step, **scores)
        self.writer.write_comparison(
            step,
            [baseline.previews[self._baseline], result.previews[model.name], result.ground_truth],
        )
        self.writer.sync()
        self._saved_card = dataclasses.replace(self._saved_card, **scores)
        if step:  # Step 0 is in the logs, but has no checkpoint.
            self._checkpoints.update_card(self._saved_card)
        log.info(
            "Step %d: validation PSNR %.2f dB, %s %.2f dB (%+.2f).",
            *(step, psnr, self._baseline, baseline_psnr, psnr - baseline_psnr),
        )

    def _score_model(self, model: Model) -> tuple[float, CaseResult]:
        """Return the validation PSNR, computed as in an evaluation, and the first case's result."""
        methods, config = {model.name: ModelMethod(model)}, self._plan.degradation_config
        if not (model.card.step or self._starts_with_references):
            config = dataclasses.replace(config, references=())
        cases, cache = self._validation_cases, self._reference_cache
        results = list(score_cases(cases, methods, config, reference_cache=cache))
        scores = [score for result in results for score in result.scores]
        return compute_mean_score(scores, model.name, "psnr"), results[0]

    @cached_property
    def _baseline_score(self) -> tuple[float, CaseResult]:
        return self._score_model(load(self._baseline, scale=self._plan.network.scale))

    def _is_due(self, step: int, *intervals: int) -> bool:
        return step == self._intervals.steps or any(step % interval == 0 for interval in intervals)

    def _make_divergence_error(self, quantity: str, step: int) -> SrzooError:
        hint = "Restart in another --workdir with a lower --learning-rate"
        if steps := self._checkpoints.steps:
            workdir = self._checkpoints.workdir
            hint = f"The steps {steps} are saved. {hint}, and --init {workdir} to use the best"
        return SrzooError(f"{quantity} is not finite at step {step}. {hint}.")
