"""Packs a plan into plain values for the launcher, and unpacks a cell again on a replica."""

import pickle
from dataclasses import replace

import torch

from orchestrator.plan.packed_plan import PackedCell, PackedPlan
from orchestrator.plan.steps import Cell, Plan
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellRecord
from orchestrator.store.training_hashes import training_hashes_file
from tasks.core.registry import UserCode
from tasks.data.copies import hashes_in
from tasks.evaluations.tally import chunk_count
from tasks.models.setup import ModelSetup


def pack(plan: Plan, store: Store) -> PackedPlan:
    """Reduce a plan to values that can be held, and sent between processes, without importing PyTorch."""
    document = plan.grid.document
    sweep = plan.sweep_map(store)
    setups = {cell.model_key: cell.setup for cell in plan.cells if cell.setup}
    pickled_setups = {key: pickle.dumps(setup.without_indexes()) for key, setup in setups.items()}
    cells = [
        _pack_cell(cell, record, pickled_setups[cell.model_key])
        for cell, record in zip(plan.cells, sweep.cells, strict=True)
    ]
    return PackedPlan(
        sweep=sweep,
        cells=cells,
        notes=[*plan.data_lines, *(f"Note: {note}" for note in plan.notes)],
        resources=plan.grid.resources,
        code=UserCode(document.base, dict(document.plugin_sources()), document.modules),
        indexes=_index_files(list(setups.values())),
        seen=_seen_files(plan),
        local_paths=sorted({path for setup in setups.values() for path in setup.local_paths()}),
        has_mps=torch.backends.mps.is_available(),
    )


def unpack(packed: PackedCell) -> Cell:
    """Restore a planned cell from its packed form. The sweep's plug-ins must already be loaded in this process."""
    return replace(pickle.loads(packed.pickled_cell), setup=pickle.loads(packed.pickled_setup))


def _pack_cell(cell: Cell, record: CellRecord, pickled_setup: bytes) -> PackedCell:
    assert cell.setup is not None and cell.setup.data is not None
    steps = [step for step in (cell.training, *cell.evaluations) if step]
    passes = {step.id: step.passes or 0 for step in steps if step.id}
    unmasked = cell.training.unmasked if cell.training else None
    if unmasked and unmasked.id:
        passes[unmasked.id] = unmasked.passes
    return PackedCell(
        record=record,
        pickled_cell=pickle.dumps(replace(cell, setup=None)),
        pickled_setup=pickled_setup,
        passes=passes,
        total_passes=sum(step.passes or 0 for step in steps),
        batch_size=cell.training.recipe.batch_size if cell.training else None,
        chunks=sum(chunk_count(setup.data.eval.count) for setup in cell.setup.on_every_dataset if setup.data),
    )


def _index_files(setups: list[ModelSetup]) -> dict[str, bytes]:
    selections = {}
    for setup in (each for own in setups for each in own.on_every_dataset):
        if setup.data is None:
            continue
        for selection in (setup.data.eval, setup.data.train, setup.data.tuned_on):
            if selection:
                selections[selection.fingerprint] = selection
    return {fingerprint: parquet_bytes(selection.index) for fingerprint, selection in selections.items()}


def _seen_files(plan: Plan) -> dict[str, bytes]:
    """Return a Parquet file of image hashes for each set of training images, by the set's fingerprint.

    The sets are those that the plan's cells train on, and those that their starting weights were trained on.
    """
    indexes = {}
    for cell in plan.cells:
        if cell.training and cell.setup and cell.setup.data and cell.setup.data.train:
            indexes[cell.setup.data.train.fingerprint] = cell.setup.data.train.index
    hashes = plan.inherited | {fingerprint: hashes_in(index) for fingerprint, index in indexes.items()}
    return {fingerprint: training_hashes_file(seen) for fingerprint, seen in hashes.items()}
