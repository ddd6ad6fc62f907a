"""Opens a sweep's results in the store. Every command that only reads results starts here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from orchestrator.results.table import image_rows
from orchestrator.store.selection import select_cells
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellRecord, SweepMap, without_seed
from orchestrator.sweep.document import KEYS, Document, overridden_keys
from orchestrator.sweep.source import KEYS_WITHOUT_EFFECT, differences, setting_digests
from tasks.core.errors import InputError, some, suggest

_RUN_FIRST = "Run the sweep with these overrides first, which redoes no finished step, or leave them out."


def existing_store(location: str) -> Store:
    """Open the store at a path or URI, or raise `InputError` if no sweep has created one there."""
    store = Store(location)
    if not store.exists:
        raise InputError(f"there is no store at {store}. Run a sweep first, or pass --store.")
    return store


@dataclass(frozen=True)
class OpenedSweep:
    """A sweep that has been read from a store: the record of its latest run, and the current state of each cell."""

    store: Store
    sweep: SweepMap
    states: list[CellState]
    notes: list[str] = field(default_factory=list)
    """Warnings for the reader of the results, such as that the sweep file has changed since the run."""

    @classmethod
    def named(cls, store: Store, name: str) -> "OpenedSweep":
        """Read the named sweep's latest run and its cells' states from the store, without looking at a sweep file."""
        sweep = SweepMap.load(store, name)
        return cls(store, sweep, read_states(store, sweep.cells))

    @classmethod
    def open(cls, file: str | Path, overrides: Sequence[str], location: str) -> "OpenedSweep":
        """Read a sweep's latest run and its cells' states from the store at `location`, given its file or its name.

        The result's `notes` hold warnings if the results may be outdated or wrong, as when the file has been edited.

        Raises:
            InputError: The sweep has not run, or its latest run was of another file or lacks these overrides.
        """
        store = Store(location)
        is_name = not overrides and not Path(file).is_file() and str(file) in store.sweep_names()
        if is_name:
            opened = cls.named(store, str(file))
            return replace(opened, notes=opened.sweep.doubts)
        document = Document.read(file, overrides)
        opened = cls.named(store, document.name)
        source = opened.sweep.source
        changes = differences(source, document, store) if source.is_known else []
        return replace(opened, states=_selected_states(opened, document), notes=changes + opened.sweep.doubts)

    @classmethod
    def all_in(cls, location: str) -> list["OpenedSweep"]:
        """Read the latest run and the cells' states of every sweep in the store at this path or URI."""
        store = existing_store(location)
        return [cls.named(store, name) for name in store.sweep_names()]

    @property
    def tested_cells(self) -> list[CellRecord]:
        """The cells that are not tuning candidates."""
        return [state.record for state in self.states if not state.record.candidate]

    def only(self, selectors: Sequence[str]) -> "OpenedSweep":
        """Return the part of the sweep that any of the selectors matches, with the tuning studies behind it."""
        cells = [cell for selector in selectors for cell in select_cells(self.tested_cells, selector, "--only")]
        ids = {cell.id for cell in cells}
        studies = {without_seed(cell.names) for cell in cells}
        states = [
            state
            for state in self.states
            if state.record.id in ids or (state.record.candidate and without_seed(state.record.names) in studies)
        ]
        shown = [set(names) for names in zip(*studies, strict=True)]
        excluded = [
            names
            for names in self.sweep.excluded
            if all(name in axis for name, axis in zip(without_seed(names), shown, strict=True))
        ]
        return replace(self, sweep=replace(self.sweep, excluded=excluded), states=states)

    def image_rows(self, evaluation: str | None) -> Iterator[pa.Table]:
        """Yield a table of per-image results for each finished evaluation of the given kind."""
        return image_rows(self.store, self.sweep, self.states, evaluation)


def _selected_states(opened: OpenedSweep, document: Document) -> list[CellState]:
    """Return the cells that `key=value` overrides select, for a command that only reads results.

    An override may choose among the seeds that ran, or repeat one that the run had. Any other is refused, because it
    would have no effect on the results shown.
    """
    states = opened.states
    source = opened.sweep.source
    asked = setting_digests(document)
    for key in overridden_keys(document.overrides):
        if key not in KEYS and not key.startswith("x-"):
            raise InputError(f"the override of '{key}' names no key of a sweep. {suggest(key, KEYS)}")
        repeats_the_run = source.is_known and source.ran.get(key) == asked.get(key)
        if key in KEYS_WITHOUT_EFFECT or repeats_the_run:
            continue
        if key != "seeds":
            raise InputError(f"the latest run of '{document.name}' is not known to have had this {key}. {_RUN_FIRST}")
        seeds = [seed.plain() for seed in document.root.content[key].each()]
        seeds_run = {state.record.names["seed"] for state in states}
        absent = [seed for seed in seeds if not isinstance(seed, int) or seed not in seeds_run]
        if absent:
            raise InputError(f"the latest run of '{document.name}' has no seed {some(absent)}. {_RUN_FIRST}")
        states = [state for state in states if state.record.names["seed"] in seeds]
    return states
