"""A plan reduced to plain values, which the launcher and its trials can hold without importing PyTorch or plug-ins."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.store.sweep_map import CellRecord, SweepMap
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import Resources
from tasks.core.registry import UserCode


@dataclass(frozen=True)
class PackedCell:
    """A planned cell, pickled for sending to the replicas, together with the few plain values that scheduling needs.

    Only a replica unpickles it. It travels between the processes of one run, and never enters the store.
    """

    record: CellRecord
    pickled_cell: bytes
    pickled_setup: bytes
    """The cell's model and data, which are kept apart from the rest because many cells share them."""
    passes: dict[str, float]
    """The most forward passes that each step can take, by step id."""
    total_passes: float
    """The same for the whole cell. A pending cell has this, although it has no step ids yet."""
    batch_size: int | None
    """The training's batch size, or None if the cell does not train."""
    chunks: int
    """The number of chunks into which the evaluation images are cut, over all the datasets that it is evaluated on."""


@dataclass(frozen=True)
class PackedPlan:
    """A planned sweep as plain values and pickled cells, which a process can hold without importing PyTorch."""

    sweep: SweepMap
    cells: list[PackedCell]
    """In the order of `sweep.cells`."""
    notes: list[str]
    """Lines to show to the user."""
    resources: Resources
    code: UserCode
    indexes: dict[str, bytes]
    """The list of images in each selection from a data set, as Parquet, by the selection's fingerprint."""
    seen: dict[str, bytes]
    """The hashes of the images that the sweep's models and their parents are trained on, in the same form."""
    local_paths: list[str]
    """The data and weights that a worker must be able to read."""
    has_mps: bool
    """Whether the machine that made the plan has Apple's GPU."""

    @property
    def pending_cells(self) -> list[PackedCell]:
        """The cells that are waiting for tuning to choose their training hyperparameters."""
        return [cell for cell in self.cells if cell.record.pending]


MakePlan = Callable[[], PackedPlan]
"""Returns a sweep's current plan each time that it is called, wherever the planning is done."""


class InputsElsewhere(Exception):
    """A sweep's data or weights are not on this machine, so it must be planned on one of the cluster's workers."""

    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.document = document
        """The sweep file, which now carries the user's code with it."""
