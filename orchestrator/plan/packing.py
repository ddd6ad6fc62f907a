"""From a sweep file to a packed plan, and from a packed cell back to the cell."""

import pickle
from collections.abc import Callable
from dataclasses import replace

import torch

from orchestrator.plan.packed import PackedCell, PackedPlan
from orchestrator.plan.planner import ready_plan
from orchestrator.plan.steps import Cell, Plan
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.core.registry import UserCode
from tasks.evaluations.tally import chunk_count


def packed_plan(
    document: Document, store: Store, announce: Callable[[str], None], may_be_elsewhere: bool = False
) -> PackedPlan | Document:
    """If inputs that `may_be_elsewhere` are not on this machine: the document, now holding the user's code."""
    plan = ready_plan(expand(document), announce, may_be_elsewhere)
    return document if plan.missing else pack(plan, store)


def pack(plan: Plan, store: Store) -> PackedPlan:
    document, setups = plan.grid.document, {cell.model_key: cell.setup for cell in plan.cells if cell.setup}
    pickled = {key: pickle.dumps(setup.without_indexes()) for key, setup in setups.items()}
    selections = {
        selection.fingerprint: selection
        for setup in setups.values()
        if setup.data
        for selection in (setup.data.eval, setup.data.train)
        if selection
    }
    return PackedPlan(
        plan.sweep_map(store),
        [_packed_cell(cell, pickled[cell.model_key]) for cell in plan.cells],
        plan.notes,
        plan.grid.resources,
        UserCode(document.base, dict(document.plugin_sources()), document.modules),
        {fingerprint: parquet_bytes(selection.index) for fingerprint, selection in selections.items()},
        sorted({path for setup in setups.values() for path in setup.local_paths()}),
        torch.backends.mps.is_available(),
    )


def _packed_cell(cell: Cell, setup: bytes) -> PackedCell:
    assert cell.setup is not None and cell.setup.data is not None
    passes = {step.id: step.passes or 0 for step in (cell.training, *cell.evaluations) if step and step.id}
    batch_size = cell.training.recipe.batch_size if cell.training else None
    return PackedCell(
        pickle.dumps(replace(cell, setup=None)), setup, passes, batch_size, chunk_count(cell.setup.data.eval.count)
    )


def unpack(packed: PackedCell) -> Cell:
    """The sweep's plug-ins must have been loaded."""
    return replace(pickle.loads(packed.cell), setup=pickle.loads(packed.setup))
