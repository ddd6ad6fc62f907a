"""A sweep's map from cells to step ids, and what the store says of each. Needs neither the data nor the weights."""

import json
from dataclasses import dataclass, field
from typing import Any

from orchestrator.store.claims import live_claims, stalls_of
from orchestrator.store.steps import Manifest, Store
from orchestrator.sweep_source import SweepSource
from tasks.errors import InputError, suggest

DONE, RUNNING, FAILED, WAITING, NOT_APPLICABLE = "done", "running", "failed", "waiting", "not applicable"


@dataclass(frozen=True)
class EvaluationRecord:
    id: str | None
    kind: str
    title: str
    columns: dict[str, Any]
    not_applicable: str | None
    label: str = ""
    """For people: the title, with any default that is a level of an axis. Older maps have none."""

    @property
    def shown(self) -> str:
        return self.label or self.title


@dataclass(frozen=True)
class CellRecord:
    id: str
    label: str
    names: dict[str, Any]
    """dataset, model, strategy and seed."""
    facts: dict[str, Any]
    """The architecture, the weights' origin, the preprocessing, and the split that is evaluated."""
    training: str | None
    train: dict[str, Any]
    evaluations: list[EvaluationRecord]
    model_key: str

    @property
    def step_ids(self) -> list[str]:
        return [step for step in (self.training, *(evaluation.id for evaluation in self.evaluations)) if step]

    @property
    def columns(self) -> dict[str, Any]:
        return self.names | {f"train_{key}": value for key, value in self.train.items()}


@dataclass(frozen=True)
class SweepMap:
    name: str
    cells: list[CellRecord]
    excluded: list[dict[str, Any]]
    column_types: dict[str, str]
    published: str | None
    models: dict[str, dict[str, Any]]
    """What `save-model` needs, by the key that cells name."""
    source: SweepSource | None = None
    """Older maps have none."""

    def save(self, store: Store) -> None:
        store.files.write(f"sweeps/{self.name}/sweep.json", json.dumps(self, default=vars).encode())

    @classmethod
    def load(cls, store: Store, name: str) -> "SweepMap":
        if (data := store.files.read(f"sweeps/{name}/sweep.json")) is None:
            known = store.sweep_names()
            others = f" It holds other sweeps. {suggest(name, known)}" if known else ""
            raise InputError(
                f"the sweep '{name}' has not been run in the store {store}. Run it, or pass --store.{others}"
            )
        try:
            saved = json.loads(data)
            cells = [
                CellRecord(**cell | {"evaluations": [EvaluationRecord(**step) for step in cell["evaluations"]]})
                for cell in saved["cells"]
            ]
            source = SweepSource(**saved["source"]) if saved.get("source") else None
            return cls(**saved | {"cells": cells, "source": source})
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{store}/sweeps/{name}/sweep.json is damaged. Run the sweep again to rebuild it; no step is redone."
            ) from error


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
            return DONE
        return RUNNING if self.claimed else FAILED if self.failures else WAITING

    @property
    def cause(self) -> str:
        return next(iter(self.failures.values()), "")

    def status_of(self, evaluation: EvaluationRecord) -> str:
        if evaluation.not_applicable:
            return NOT_APPLICABLE
        if evaluation.id in self.manifests:
            return DONE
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
    failed, begun = set(store.files.names("failures")), set(store.files.names("work"))
    states = []
    for record in records:
        state = CellState(record, finished_steps(record, manifests))
        state.failures = {step: cause for step in state.missing if step in failed and (cause := store.failure(step))}
        state.claimed = not claimed.isdisjoint(state.missing)
        state.stall = next((stalls[step] for step in state.missing if step in stalls), None)
        state.started = bool(state.manifests or state.failures or state.claimed or begun.intersection(state.missing))
        states.append(state)
    return states
