"""What the store says of each cell of a sweep's map: done, running, failed, stopped or waiting."""

from dataclasses import dataclass, field

from orchestrator.store import layout
from orchestrator.store.claims import live_claims, stalls_of
from orchestrator.store.steps import Manifest, Store
from orchestrator.store.sweep_map import CellRecord, EvaluationRecord

DONE, RUNNING, FAILED, WAITING, NOT_APPLICABLE = "done", "running", "failed", "waiting", "not applicable"
STOPPED = "stopped"
"""Of a candidate that its search has given up, which is no failure."""


@dataclass
class CellState:
    record: CellRecord
    manifests: dict[str, Manifest]
    """Of the steps that are done."""
    failures: dict[str, str] = field(default_factory=dict)
    claimed: bool = False
    started: bool = False
    stall: str | None = None
    """Why a cell that is claimed gets nowhere."""

    @property
    def training(self) -> Manifest | None:
        return self.manifests.get(self.record.training or "")

    @property
    def missing(self) -> list[str]:
        return [step for step in self.record.step_ids if step not in self.manifests]

    @property
    def status(self) -> str:
        if not self.missing:
            return STOPPED if self.record.stop else WAITING if self.record.pending else DONE
        return RUNNING if self.claimed else FAILED if self.failures else WAITING

    @property
    def cause(self) -> str:
        return self.record.stop.cause if self.record.stop else next(iter(self.failures.values()), "")

    @property
    def flaw(self) -> str:
        """Of a finished candidate: why it cannot win, or why it ranks below its score."""
        return self.record.candidate.flaw if self.record.candidate else ""

    @property
    def is_over(self) -> bool:
        return self.status in (DONE, STOPPED)

    def metric(self, name: str) -> float | None:
        """Of its first evaluation, if that has finished. A candidate has no other."""
        manifest = self.manifests.get(self.record.evaluations[0].id or "")
        return next((m["value"] for m in manifest.result["metrics"] if m["metric"] == name), None) if manifest else None

    def status_of(self, evaluation: EvaluationRecord) -> str:
        if evaluation.not_applicable:
            return NOT_APPLICABLE
        if evaluation.id in self.manifests:
            return DONE
        if self.record.stop:
            return STOPPED
        return FAILED if self.failures.keys() & {evaluation.id, self.record.training} else WAITING


def finished_steps(record: CellRecord, manifests: dict[str, Manifest]) -> dict[str, Manifest]:
    """An evaluation counts only if it was made with the very weights that the store now holds."""
    weights = manifests[record.training].weights if record.training in manifests else None
    return {
        step: manifests[step]
        for step in record.step_ids
        if step in manifests and (record.training is None or (weights and manifests[step].weights == weights))
    }


def read_states(store: Store, records: list[CellRecord]) -> list[CellState]:
    manifests = store.manifests({step for record in records for step in record.step_ids})
    holders = live_claims(store.files)
    claimed = {key for holder in holders for key in holder.keys}
    stalls = {key: stall for holder, stall in stalls_of(store.files, holders) for key in holder.keys}
    failed, begun = set(store.files.names(layout.FAILURES)), set(store.files.names(layout.WORK))
    states = []
    for record in records:
        state = CellState(record, finished_steps(record, manifests))
        state.failures = {step: cause for step in state.missing if step in failed and (cause := store.failure(step))}
        state.claimed = not claimed.isdisjoint(state.missing)
        state.stall = next((stalls[step] for step in state.missing if step in stalls), None)
        state.started = bool(state.manifests or state.failures or state.claimed or begun.intersection(state.missing))
        state.started |= record.stop is not None
        states.append(state)
    return states
