"""A sweep as the store has it: what every verb but `run` and `plan` starts from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from orchestrator.results.older_maps import doubts_about, upgraded
from orchestrator.results.table import image_rows
from orchestrator.results.tracking.connection import Tracking, failures_explained
from orchestrator.results.tracking.mirror import Mirror
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.sweep.document import KEYS, Document, overridden_keys
from orchestrator.sweep.source import HARMLESS_KEYS, differences, settings_of
from tasks.core.errors import InputError, some, suggest
from tasks.core.registry import EVALUATIONS
from tasks.evaluations.declarations import Declarations


def existing_store(location: str) -> Store:
    store = Store(location)
    if not store.exists:
        raise InputError(f"there is no store at {store}. Run a sweep first, or pass --store.")
    return store


@dataclass(frozen=True)
class OpenedSweep:
    store: Store
    sweep: SweepMap
    states: list[CellState]
    notes: list[str] = field(default_factory=list)
    """What whoever reads the results should know of them."""

    @classmethod
    def named(cls, store: Store, name: str) -> "OpenedSweep":
        sweep = SweepMap.load(store, name)
        return cls(store, *upgraded(sweep, read_states(store, sweep.cells)))

    @classmethod
    def open(cls, file: str | Path, overrides: Sequence[str], location: str) -> "OpenedSweep":
        """`file` is a sweep file, or just the name of a sweep in the store."""
        store = Store(location)
        by_name = not overrides and not Path(file).is_file() and str(file) in store.sweep_names()
        if by_name:
            opened = cls.named(store, str(file))
            return replace(opened, notes=doubts_about(opened.sweep))
        document = Document.read(file, overrides)
        opened = cls.named(store, document.name)
        source = opened.sweep.source
        notes = differences(source, document, store) if source else []
        notes += doubts_about(opened.sweep)
        return replace(opened, states=_selected(opened, document), notes=notes)

    @classmethod
    def all_in(cls, location: str) -> list["OpenedSweep"]:
        store = existing_store(location)
        return [cls.named(store, name) for name in store.sweep_names()]

    def image_rows(self, evaluation: str | None) -> Iterator[pa.Table]:
        return image_rows(self.store, self.sweep, self.states, evaluation)

    def declarations(self, kind: str) -> Declarations:
        if self.sweep.declarations is not None:
            return self.sweep.declarations[kind]
        from tasks.evaluations.base import Evaluation  # an older map has none, and only this needs PyTorch

        return (EVALUATIONS.get(kind) or Evaluation).declarations()

    def sync(self, tracking: Tracking) -> Mirror:
        def mirror_everything() -> Mirror:
            mirror = Mirror(self.store, self.sweep, tracking)
            mirror.everything(self.states)
            return mirror

        with failures_explained(self.store, tracking.uri):
            return self.store.files.outlast(mirror_everything)


def _selected(opened: OpenedSweep, document: Document) -> list[CellState]:
    """Overrides may choose among the seeds that ran, or repeat those of the run. Any other would be ignored."""
    states, source, asked = opened.states, opened.sweep.source, settings_of(document)
    for key in overridden_keys(document.overrides):
        if key not in KEYS and not key.startswith("x-"):
            raise InputError(f"the override of '{key}' names no key of a sweep. {suggest(key, KEYS)}")
        if key in HARMLESS_KEYS or (source and source.ran.get(key) == asked.get(key)):
            continue
        remedy = "Run the sweep with these overrides first, which redoes no finished step, or leave them out."
        if key != "seeds":
            raise InputError(f"the latest run of '{document.name}' is not known to have had this {key}. {remedy}")
        seeds, ran = (
            [seed.plain() for seed in document.root.content[key].each()],
            {s.record.names["seed"] for s in states},
        )
        if absent := [seed for seed in seeds if not isinstance(seed, int) or seed not in ran]:
            raise InputError(f"the latest run of '{document.name}' has no seed {some(absent)}. {remedy}")
        states = [state for state in states if state.record.names["seed"] in seeds]
    return states
