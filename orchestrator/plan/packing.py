"""From a sweep file to a packed plan, and from a packed cell back to the cell."""

import pickle
from collections.abc import Callable
from dataclasses import replace

import torch

from orchestrator.plan.packed import PackedCell, PackedPlan
from orchestrator.plan.planner import ready_plan
from orchestrator.plan.steps import Cell, Plan
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.seen import seen_file
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.core.registry import UserCode
from tasks.data.copies import hashes_in
from tasks.evaluations.tally import chunk_count


class Packer:
    """Plans a sweep when it is first asked to, and again whenever a search has moved on."""

    def __init__(
        self, document: Document, store: Store, announce: Callable[[str], None], may_be_elsewhere: bool
    ) -> None:
        self._document, self._store = document, store
        self._announce, self._may_be_elsewhere = announce, may_be_elsewhere
        self._plan: Plan | None = None

    def packed(self) -> PackedPlan | Document:
        """If inputs that `may_be_elsewhere` are not on this machine: the document, now holding the user's code."""
        if self._plan is None:
            self._plan = ready_plan(expand(self._document, self._store), self._announce, self._may_be_elsewhere)
            return self._document if self._plan.missing else pack(self._plan, self._store)
        self._store.files.is_store = True  # the run has created it by now
        plan = self._store.files.outlast(self._plan.again)
        if plan.missing:
            raise plan.missing[0]
        return pack(plan, self._store)


def pack(plan: Plan, store: Store) -> PackedPlan:
    document, setups = plan.grid.document, {cell.model_key: cell.setup for cell in plan.cells if cell.setup}
    pickled = {key: pickle.dumps(setup.without_indexes()) for key, setup in setups.items()}
    selections = {
        selection.fingerprint: selection
        for setup in setups.values()
        if setup.data
        for selection in (setup.data.eval, setup.data.train, setup.data.tuned_on)
        if selection
    }
    trainings = (cell.setup.data.train for cell in plan.cells if cell.training and cell.setup and cell.setup.data)
    trained_on = {selection.fingerprint: selection.index for selection in trainings if selection}
    seen = plan.inherited | {fingerprint: hashes_in(index) for fingerprint, index in trained_on.items()}
    return PackedPlan(
        plan.sweep_map(store),
        [_packed_cell(cell, pickled[cell.model_key]) for cell in plan.cells],
        [*plan.data_lines, *(f"Note: {note}" for note in plan.notes)],
        plan.grid.resources,
        UserCode(document.base, dict(document.plugin_sources()), document.modules),
        {fingerprint: parquet_bytes(selection.index) for fingerprint, selection in selections.items()},
        {fingerprint: seen_file(hashes) for fingerprint, hashes in seen.items()},
        sorted({path for setup in setups.values() for path in setup.local_paths()}),
        torch.backends.mps.is_available(),
    )


def _packed_cell(cell: Cell, setup: bytes) -> PackedCell:
    assert cell.setup is not None and cell.setup.data is not None
    steps = [step for step in (cell.training, *cell.evaluations) if step]
    passes = {step.id: step.passes or 0 for step in steps if step.id}
    if cell.training and (unmasked := cell.training.unmasked) and unmasked.id:
        passes[unmasked.id] = unmasked.passes
    if cell.pending:
        passes[cell.id] = sum(step.passes or 0 for step in steps)
    batch_size = cell.training.recipe.batch_size if cell.training else None
    return PackedCell(
        pickle.dumps(replace(cell, setup=None)), setup, passes, batch_size, chunk_count(cell.setup.data.eval.count)
    )


def unpack(packed: PackedCell) -> Cell:
    """The sweep's plug-ins must have been loaded."""
    return replace(pickle.loads(packed.cell), setup=pickle.loads(packed.setup))
