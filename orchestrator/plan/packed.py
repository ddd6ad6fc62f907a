"""A plan as plain values. A launcher and its trials hold it without importing PyTorch or the plug-ins."""

from dataclasses import dataclass

from orchestrator.store.sweep_map import SweepMap
from orchestrator.sweep.resources import Resources
from tasks.core.registry import UserCode


@dataclass(frozen=True)
class PackedCell:
    """Only a replica unpacks it. These pickles travel between a run's processes, and never enter the store."""

    cell: bytes
    setup: bytes
    """Apart from the rest, because many cells share one."""
    passes: dict[str, float]
    """The most forward passes, by step id. A pending cell has no steps yet, and has their sum under its own id."""
    batch_size: int | None
    chunks: int
    """Into how many its evaluations' images are cut."""


@dataclass(frozen=True)
class PackedPlan:
    sweep: SweepMap
    cells: list[PackedCell]
    """In the map's order."""
    notes: list[str]
    """Lines for the user."""
    resources: Resources
    code: UserCode
    indexes: dict[str, bytes]
    """Each selection of images as Parquet, by its fingerprint."""
    seen: dict[str, bytes]
    """The hashes of the images that its models and their parents train on, in the same way."""
    local_paths: list[str]
    """The data and weights that a worker must be able to read."""
    has_mps: bool
    """The machine that planned it has Apple's GPU."""
