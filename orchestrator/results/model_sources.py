"""Where to find the parts of a saved model that no step holds: its initial weights, and the user's own code."""

from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.store import layout
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SavableModel, SweepMap
from tasks.models.weights import Origin


@dataclass(frozen=True)
class GivenWeights:
    """How to get the weights of a cell that trains nothing: from a file, a hub or a random seed.

    The `repr` is part of how a model is recognised in MLflow, so renaming the class or a field would log those models
    again.
    """

    origin: Origin | None
    digest: str | None
    seed: int
    kept_outputs: tuple[int, ...]

    @classmethod
    def of(cls, saved: SavableModel, seed: int) -> "GivenWeights":
        """Describe where a stored model's initial weights come from, for the cell with this seed."""
        return cls(saved["origin"], saved["digest"], seed, tuple(saved.get("kept_outputs", ())))

    def found_in(self, store: str) -> "GivenWeights":
        """Return this description of weights with its path corrected for a store that has moved to `store`.

        It is returned unchanged unless an earlier sweep trained the weights and `store` holds their file.
        """
        if self.origin is None or self.origin.kind != "path":
            return self
        recorded = Path(self.origin.location)
        name = layout.step_file(recorded.parent.name, layout.WEIGHTS)
        in_store = Path(store, name)
        if recorded.match(name) and in_store.is_file():
            return replace(self, origin=replace(self.origin, location=str(in_store.absolute())))
        return self


def sweep_folders(store: Store, sweep: SweepMap) -> tuple[Path, ...]:
    """Return the folders that may hold a sweep's file, in which to look for the user's own Python modules.

    One is where the file was when the sweep ran. The other is where it is now if it was moved together with the store.
    """
    source = sweep.source
    if not source.is_known:
        return ()
    return Path(source.origin).parent, Path(store.files.root, source.from_store).parent
