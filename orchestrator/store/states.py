"""The state of each cell of a sweep according to the store: done, running, failed, stopped or waiting."""

from dataclasses import dataclass, field

from orchestrator.store import layout
from orchestrator.store.claims import live_claims, stalls_of
from orchestrator.store.steps import Manifest, Store
from orchestrator.store.sweep_map import CellRecord, EvaluationRecord

DONE = "done"
RUNNING = "running"
FAILED = "failed"
WAITING = "waiting"
NOT_APPLICABLE = "not applicable"
STOPPED = "stopped"
"""The status of a tuning candidate that was stopped early, which does not count as a failure."""


@dataclass
class CellState:
    """A snapshot of which of a cell's training and evaluations are finished, have failed, or are being worked on."""

    record: CellRecord
    manifests: dict[str, Manifest]
    """The manifests of the finished steps, by step id."""
    failures: dict[str, str] = field(default_factory=dict)
    """The cause of each failure, by step id."""
    claimed: bool = False
    """Whether a live process has claimed one of the unfinished steps."""
    started: bool = False
    """Whether the store shows any trace of work on the cell."""
    stall: str | None = None
    """Why the process that has claimed the cell is making no progress, if it is not."""

    @property
    def training(self) -> Manifest | None:
        """The stored record of the cell's training, or None if the cell has not finished one."""
        return self.manifests.get(self.record.training) if self.record.training else None

    def manifest_of(self, evaluation: EvaluationRecord) -> Manifest | None:
        """Return the stored record of one of the cell's evaluations, or None if that has not finished."""
        return self.manifests.get(evaluation.id) if evaluation.id else None

    def finished_evaluations(self) -> list[tuple[EvaluationRecord, Manifest]]:
        """Return each of the cell's finished evaluations together with its stored record, in the sweep's order."""
        return [(step, self.manifests[step.id]) for step in self.record.evaluations if step.id in self.manifests]

    @property
    def missing(self) -> list[str]:
        """The ids of the cell's training and evaluations that have not finished."""
        return [step for step in self.record.step_ids if step not in self.manifests]

    @property
    def status(self) -> str:
        """The cell's status: `DONE`, `RUNNING`, `FAILED`, `STOPPED` or `WAITING`."""
        if self.missing:
            if self.claimed:
                return RUNNING
            return FAILED if self.failures else WAITING
        if self.record.stop:
            return STOPPED
        return WAITING if self.record.pending else DONE

    @property
    def cause(self) -> str:
        """The reason why the cell was stopped or has failed, or an empty string."""
        return self.record.stop.cause if self.record.stop else next(iter(self.failures.values()), "")

    @property
    def flaw(self) -> str:
        """Why this tuning candidate may not win, or ranks lower than its score suggests. Empty if neither applies."""
        return self.record.candidate.flaw if self.record.candidate else ""

    @property
    def is_over(self) -> bool:
        """Whether the cell needs no more work, because it is done or was stopped."""
        return self.status in (DONE, STOPPED)

    def metric(self, name: str) -> float | None:
        """Return a metric of the cell's first evaluation, if finished. A tuning candidate has only that evaluation."""
        manifest = self.manifest_of(self.record.evaluations[0])
        if manifest is None or name not in manifest.metrics:
            return None
        return manifest.metrics[name]["value"]

    def status_of(self, evaluation: EvaluationRecord) -> str:
        """Return the status of one of the cell's evaluations. It has failed if the cell's training has."""
        if evaluation.not_applicable:
            return NOT_APPLICABLE
        if evaluation.id in self.manifests:
            return DONE
        if self.record.stop:
            return STOPPED
        return FAILED if self.failures.keys() & {evaluation.id, self.record.training} else WAITING


def finished_steps(record: CellRecord, manifests: dict[str, Manifest]) -> dict[str, Manifest]:
    """Pick out of `manifests` the stored records of a cell's finished training and evaluations.

    An evaluation counts only if it was made with exactly the trained weights that the store holds.
    """
    found = {step: manifests[step] for step in record.step_ids if step in manifests}
    if record.training is None:
        return found
    weights = manifests[record.training].weights if record.training in manifests else None
    return {step: manifest for step, manifest in found.items() if weights and manifest.weights == weights}


def _unsound_rules(store: Store, records: list[CellRecord]) -> dict[str, str]:
    """Return the cause of failure, by step id, for each evaluation whose plug-in defence an attack has ever broken.

    That is a fault of the defence's code, so it holds for every model and sweep until the code changes.
    """
    steps = (step for record in records for step in record.evaluations)
    rules = {step.id: step.defence.plugin_digest for step in steps if step.id and step.defence}
    causes = {rule: store.files.read(layout.unsound_rule(rule)) for rule in set(rules.values()) if rule}
    return {
        step: f"no certificate of this defence counts until its code is changed, after {cause.decode()}"
        for step, rule in rules.items()
        if rule and (cause := causes[rule])
    }


def read_states(store: Store, records: list[CellRecord]) -> list[CellState]:
    """Read the current state of each of these cells from the store."""
    manifests = store.manifests({step for record in records for step in record.step_ids})
    holders = live_claims(store.files)
    claimed = {key for holder in holders for key in holder.keys}
    stalls = {key: stall for holder, stall in stalls_of(store.files, holders) for key in holder.keys}
    failed = set(store.files.names(layout.FAILURES))
    begun = set(store.files.names(layout.WORK))
    unsound = _unsound_rules(store, records)
    manifests = {step: manifest for step, manifest in manifests.items() if step not in unsound}
    states = []
    for record in records:
        state = CellState(record, finished_steps(record, manifests))
        missing = state.missing
        causes = {step: store.failure(step) for step in missing if step in failed}
        state.failures = {step: cause for step, cause in causes.items() if cause}
        state.failures |= {step: unsound[step] for step in missing if step in unsound and step not in state.failures}
        state.claimed = not claimed.isdisjoint(missing)
        state.stall = next((stalls[step] for step in missing if step in stalls), None)
        has_saved_work = not begun.isdisjoint(missing)
        state.started = bool(state.manifests or state.failures or state.claimed or has_saved_work or record.stop)
        states.append(state)
    return states
