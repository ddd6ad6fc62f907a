"""Mirrors a running sweep to MLflow on a thread of its own, so that MLflow can never slow or fail the sweep."""

import threading
from collections.abc import Callable
from functools import partial

from orchestrator.console.redaction import redact
from orchestrator.console.terminal import Terminal
from orchestrator.store.states import CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.tracking.connection import Tracking, default_uri
from orchestrator.tracking.mirror import Mirror
from tasks.core.values import Curve

POLL_SECONDS = 0.5
RETRY_SECONDS = 60


def _mirror_cell(state: CellState, curve: Curve | None, mirror: Mirror) -> None:
    mirror.cell(state, curve)
    mirror.model(state)


class BackgroundMirror:
    """Sends the latest state of a running sweep's cells to MLflow from a background thread.

    If MLflow fails, the user is warned once and the sweep goes on. `finish` tries once more to send everything.
    """

    def __init__(self, store: Store, sweep: SweepMap, tracking: Tracking, terminal: Terminal) -> None:
        self._open = lambda: Mirror(store, sweep, tracking)
        self._uri = tracking.uri or default_uri(store)
        self._terminal = terminal
        self._files = store.files
        self._mirror: Mirror | None = None
        self._pending: dict[str, tuple[CellState, Curve | None]] = {}
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._ending = threading.Event()
        self._warned = False

    def start(self) -> None:
        """Start the background thread, which opens MLflow (a matter of seconds) and then sends the updates."""
        self._thread.start()

    def update(self, state: CellState, curve: Curve | None = None) -> None:
        """Queue a cell's state and live training curve for MLflow, in place of any that is still queued."""
        self._pending[state.record.id] = state, curve

    def _attempt(self, action: Callable[[Mirror], None]) -> bool:
        """Call `action` with the sweep's `Mirror`, which writes to MLflow, and return whether it succeeded.

        Errors are caught, and only the first one is shown to the user, as a warning.
        """

        def act() -> None:
            mirror = self._mirror or self._open()
            self._mirror = None  # if the action fails, a new mirror reads back what was really logged
            action(mirror)
            self._mirror = mirror

        try:
            self._files.outlast(act)  # the store's own database comes and goes with the store
            return True
        except Exception as error:
            if not self._warned:
                cause = redact(error).strip().splitlines()[0][:300] if str(error).strip() else type(error).__name__
                self._terminal.warn(
                    f"MLflow at {self._uri} cannot be updated ({cause}). The store has every result, and "
                    "masksweep sync fills the gap later."
                )
            self._warned = True
            return False

    def _follow(self) -> None:
        """Send the queued updates to MLflow until the sweep ends, with a long pause after each failure."""
        pause = 0.0 if self._attempt(lambda mirror: None) else RETRY_SECONDS
        while not self._ending.wait(pause):
            pause = POLL_SECONDS
            while self._pending and not self._ending.is_set():
                oldest = next(iter(list(self._pending)))  # a copy, since another thread adds to the queue
                state, curve = self._pending.pop(oldest)
                if not self._attempt(partial(_mirror_cell, state, curve)):
                    pause = RETRY_SECONDS
                    break

    def finish(self, states: list[CellState]) -> None:
        """Stop the background thread, and write the final state of the whole sweep to MLflow."""
        self._ending.set()
        if self._thread.is_alive():
            self._thread.join()
        self._attempt(lambda mirror: mirror.everything(states))
