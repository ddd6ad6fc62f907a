"""Passes a running sweep's curves and results on to MLflow."""

from contextlib import suppress
from dataclasses import replace

from orchestrator.scheduling.events import CandidateStopped, CellFinished, Event, PlanChanged, TrialReported
from orchestrator.store.errors import StoreError
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellRecord
from orchestrator.tracking.background import BackgroundMirror
from tasks.core.values import Curve


class MlflowListener:
    """Listens to the trial queue, and queues each cell's new curve points and final results for sending to MLflow."""

    def __init__(self, mirror: BackgroundMirror, store: Store) -> None:
        self._mirror = mirror
        self._store = store
        self._planned_states: dict[str, CellState] = {}
        self._points_sent: dict[str, int] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case PlanChanged(states=states):
                self._planned_states |= {state.record.id: state for state in states}
            case TrialReported(assignment, progress) if assignment.helps is None:
                self._send_curve(assignment.record.id, progress.curve)
            case CellFinished(assignment):
                self._send_results(assignment.record)
            case CandidateStopped(assignment):  # only the newest plan's record says that it was stopped
                self._send_results(self._planned_states[assignment.record.id].record)

    def _send_curve(self, cell_id: str, curve: Curve) -> None:
        if self._points_sent.get(cell_id) != len(curve):
            self._points_sent[cell_id] = len(curve)
            self._mirror.update(replace(self._planned_states[cell_id], claimed=True, started=True), curve)

    def _send_results(self, record: CellRecord) -> None:
        with suppress(StoreError):  # the end of the run mirrors every cell again
            (state,) = read_states(self._store, [record])
            self._mirror.update(state)
