"""Waits for a store that is temporarily unavailable. All retrying of store operations happens here."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from orchestrator.console.terminal import Terminal, duration
from orchestrator.store.errors import StoreAway

T = TypeVar("T")
READER_SECONDS = 30.0  # for every command but `run`: nothing is lost if they fail, and someone is waiting
LONGEST_PAUSE = 2.0
LEAST_TRIES = 3  # made even by a run that is stopping. A failure that they cure is not announced
SAME_OUTAGE_SECONDS = 15.0  # reports that are closer together than this are of one outage


class Patience:
    """A policy that retries store operations during an outage, with growing pauses. A process's threads share one.

    Args:
        seconds: How long to wait for the store before giving up.
        on_wait: Called with the problem before each pause, once the outage has outlasted the first few tries.
        in_a_hurry: Says whether to give up early, as when the run has been told to stop.
    """

    def __init__(
        self,
        seconds: float | None = None,
        on_wait: Callable[[str], None] = lambda problem: None,
        in_a_hurry: Callable[[], bool] = lambda: False,
    ) -> None:
        self.seconds = READER_SECONDS if seconds is None else seconds
        self.on_wait = on_wait
        self.in_a_hurry = in_a_hurry
        self.problem: str | None = None
        """The failure that is being waited out, if any."""
        self.gave_up: StoreAway | None = None
        """The error of the last outage that outlasted `seconds`."""
        self.last_outage = -math.inf
        """When the store was last waited for, by `time.monotonic`."""
        self._failing_since = math.inf

    def call(self, operation: Callable[[], T]) -> T:
        """Return what `operation` returns, calling it again for as long as it raises `StoreAway`."""
        began = math.inf

        def should_stop(state: tenacity.RetryCallState) -> bool:
            # The time counts from the outage's first failure, so that each operation does not get all of it anew.
            nonlocal began
            began = self._failing_since = min(began, self._failing_since, time.monotonic())
            is_out_of_time = time.monotonic() - began >= self.seconds or self.in_a_hurry()
            return is_out_of_time and state.attempt_number >= LEAST_TRIES

        result = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StoreAway),
            wait=tenacity.wait_exponential(0.1, max=LONGEST_PAUSE),
            stop=should_stop,
            before_sleep=self._announce,
            retry_error_callback=lambda state: self._give_up(_error_of(state), time.monotonic() - began),
        )(operation)
        self.problem = None
        self._failing_since = math.inf
        return result

    def _announce(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number >= LEAST_TRIES:
            self.problem = _error_of(state).problem
            self.last_outage = time.monotonic()
            self.on_wait(self.problem)

    def _give_up(self, error: StoreAway, waited: float) -> None:
        self.problem = None
        if waited >= self.seconds:
            remedy = f"Gave up after waiting {duration(waited)}. Once the store is back, run the same command again."
            error = self.gave_up = StoreAway(error.problem, remedy)
        raise error from None


def _error_of(state: tenacity.RetryCallState) -> StoreAway:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, StoreAway)
    return error


class OutageNotice:
    """A callback that warns once per store outage, however many threads and trials report it."""

    def __init__(self, terminal: Terminal, seconds: float) -> None:
        self._terminal = terminal
        self._seconds = seconds
        self._last_report = -math.inf

    def __call__(self, problem: str) -> None:
        now = time.monotonic()
        is_new = now - self._last_report > SAME_OUTAGE_SECONDS
        self._last_report = now
        if is_new:
            self._terminal.warn(f"{problem}. Waiting up to {duration(self._seconds)} for the store to come back.")
