"""A sweep as the store has it: what every verb but `run` and `plan` starts from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from orchestrator import results
from orchestrator.redaction import redact
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep_map import CellState, SweepMap, read_states
from orchestrator.tracking import Mirror, default_uri
from tasks.errors import InputError, some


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

    @classmethod
    def named(cls, store: Store, name: str) -> "OpenedSweep":
        sweep = SweepMap.load(store, name)
        return cls(store, sweep, read_states(store, sweep.cells))

    @classmethod
    def open(cls, file: str | Path, overrides: Sequence[str], location: str) -> "OpenedSweep":
        """`file` is a sweep file, or just the name of a sweep in the store."""
        store = Store(location)
        by_name = not overrides and not Path(file).is_file() and str(file) in store.sweep_names()
        return cls.named(store, str(file) if by_name else Document.read(file, overrides).name)

    @classmethod
    def all_in(cls, location: str) -> list["OpenedSweep"]:
        store = existing_store(location)
        return [cls.named(store, name) for name in store.sweep_names()]

    def image_rows(self, evaluation: str | None) -> Iterator[pa.Table]:
        return results.image_rows(self.store, self.sweep, self.states, evaluation)

    def cell(self, selector: str) -> CellState:
        """The one cell whose label or names hold all the selector's comma-separated words."""
        words = {word.strip() for word in selector.split(",") if word.strip()}
        hits = [
            state
            for state in self.states
            if words
            <= {
                state.record.label,
                *state.record.label.split(),
                f"seed={state.record.names['seed']}",
                *map(str, state.record.names.values()),
            }
        ]
        if len(hits) != 1:
            labels = some((f"'{state.record.label}'" for state in hits or self.states), 8)
            raise InputError(
                f"'{selector}' fits {len(hits)} cells. Choose one by words of its label, joined by commas: {labels}."
            )
        return hits[0]

    def sync(self, tracking_uri: str | None) -> str:
        """Returns the id of the sweep's experiment."""
        try:
            mirror = Mirror(self.store, self.sweep, tracking_uri)
            mirror.everything(self.states)
            return mirror.experiment
        except InputError:
            raise
        except Exception as error:
            remedy = "Check the server" if tracking_uri else "If mlflow.db is damaged, delete it"
            raise InputError(
                f"cannot update MLflow at {redact(tracking_uri or default_uri(self.store))}: "
                f"{redact(error):.200}. {remedy}, then try again."
            ) from error
