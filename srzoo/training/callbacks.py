"""A run's callbacks on each host: dispatch length, progress, and saving before it stops."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from srzoo.errors import SrzooError
from srzoo.progress import Progress
from srzoo.runs import distributed
from srzoo.runs.signals import DeferredSignals
from srzoo.training.run_logger import RunLogger
from srzoo.training.settings import Intervals
from srzoo.training.update import LOSS_HISTORY_LENGTH, Losses, TrainingState

log = logging.getLogger(__name__)

DISPATCH_SECONDS = 5.0
"""How long a CPU computes before the loop reports progress and handles a signal.

Each dispatch page-faults its scratch memory again, which for CSN takes a third of a second.
"""


class TrainingCallbacks:
    """The `fit.Callbacks` of a run."""

    def __init__(
        self,
        intervals: Intervals,
        signals: DeferredSignals,
        run_logger: RunLogger | None,
        progress: Progress,
    ) -> None:
        """Stop at `intervals` and for `signals`. Only the primary process has a `run_logger`."""
        self._intervals, self._signals = intervals, signals
        self._run_logger, self._progress = run_logger, progress
        self._is_cpu = jax.default_backend() == "cpu"
        self._steps_per_dispatch, self._dispatch_time = 1, time.perf_counter()
        self._pending_losses: tuple[int, int, Losses] | None = None

    @contextmanager
    def on_idle(self, state: TrainingState, step: int) -> Iterator[None]:
        """Validate `state` if that is due at `step`, and save it if the block is interrupted."""
        try:
            with distributed.synchronize_errors(), self._signals.allow_interrupts():
                if self._run_logger:
                    self._run_logger.validate_if_due(state, step)
                yield
        except distributed.HostFailureError:
            self._save_checkpoint(state, step)
            raise
        except KeyboardInterrupt, SrzooError:
            # A scheduler may kill all processes once the first has exited.
            with distributed.synchronize_errors():
                self._save_checkpoint(state, step)
            if step:
                log.info("Saved step %d. The same command resumes from it.", step)
            raise
        self._dispatch_time = time.perf_counter()

    def get_max_step_count(self, step: int) -> int:
        """Return the number of steps from `step` to the next time that the host must act."""
        intervals = self._intervals
        return min(
            *(n - step % n for n in (intervals.validate_every, intervals.checkpoint_every)),
            # A log line needs all its losses, so no dispatch may overwrite unread ones.
            LOSS_HISTORY_LENGTH - step % intervals.log_every,
            *(distributed.gather_values(self._steps_per_dispatch) if self._is_cpu else []),
        )

    def on_steps_end(self, state: TrainingState, start: int, stop: int, losses: Losses) -> None:
        """Log the `losses` of the steps from `start` to `stop`, and save `state` if it is due."""
        with distributed.synchronize_errors():
            # On an accelerator, the host reads a dispatch's losses after it has queued the next.
            self._flush_losses()
            self._pending_losses = (start, stop, losses)
            if self._is_cpu:
                self._flush_losses()
                seconds = time.perf_counter() - self._dispatch_time
                self._steps_per_dispatch = math.ceil(DISPATCH_SECONDS * (stop - start) / seconds)
            if self._run_logger and self._run_logger.is_checkpoint_due(stop):
                self._save_checkpoint(state, stop)

    def _flush_losses(self) -> None:
        if not self._pending_losses:
            return
        (start, stop, history), self._pending_losses = self._pending_losses, None
        steps = range(start - start % self._intervals.log_every, stop)
        losses = jax.tree.map(lambda ring: ring.take(steps, mode="wrap"), jax.device_get(history))
        if self._run_logger:
            self._run_logger.log_losses(steps.start, losses)
        self._progress("Training", stop, self._intervals.steps, f"loss {losses['loss'].mean():.5f}")

    def _save_checkpoint(self, state: TrainingState, step: int) -> None:
        self._flush_losses()
        if self._run_logger:
            self._run_logger.save_checkpoint(state, step)
