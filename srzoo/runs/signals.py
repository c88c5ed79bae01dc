"""Deferring Ctrl-C and SIGTERM until a run has saved a checkpoint."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DEBOUNCE_SECONDS = 1.0
"""A second Ctrl-C later than this is not deferred. Wrappers often forward one signal twice."""


class DeferredSignals:
    """A context that records SIGINT and SIGTERM, and raises the first of them again on exit."""

    def __init__(self) -> None:
        self._previous_handlers: dict[int, Any] = {}
        self._first_signal: tuple[int, float] | None = None
        """Its number, and its time of arrival."""
        self._is_deferring = True

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(signum) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signum] = signal.signal(signum, self._handle_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for signum, handler in self._previous_handlers.items():
            signal.signal(signum, handler)
        # Any other exception is more informative than the signal.
        if self._first_signal and error_type in (None, KeyboardInterrupt):
            signal.raise_signal(self._first_signal[0])

    @contextmanager
    def allow_interrupts(self) -> Iterator[None]:
        """Raise `KeyboardInterrupt` for any signal during the block, or recorded before it."""
        try:
            self._is_deferring = False
            if self._first_signal:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_deferring = True

    def _handle_signal(self, signum: int, _: object) -> None:
        self._first_signal = self._first_signal or (signum, time.monotonic())
        is_repeated = time.monotonic() - self._first_signal[1] > DEBOUNCE_SECONDS
        if (signum == signal.SIGINT and is_repeated) or not self._is_deferring:
            self._is_deferring = True
            raise KeyboardInterrupt
