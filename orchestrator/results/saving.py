"""`save-model`: a cell's model out of the store."""

from pathlib import Path

import numpy as np

from orchestrator.results.certificates import certificates_of
from orchestrator.results.opened import OpenedSweep
from orchestrator.results.tracking.model_files import GivenWeights, sweep_folders
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.seen import read_seen, seen_file
from orchestrator.store.selecting import one_cell
from orchestrator.store.states import CellState
from tasks.core.errors import InputError
from tasks.core.saved_code import CodeSearch, config_files
from tasks.defences.saved_model import (
    WEIGHTS_FILE,
    Config,
    architecture_of,
    building,
    describe_defence,
    with_defence,
)
from tasks.models.model import build_model
from tasks.training.state import weights_bytes


def given_weights(config: Config, given: GivenWeights, search: CodeSearch) -> bytes:
    """model.safetensors for a cell that trains nothing."""
    architecture, outputs, kept = architecture_of(config), config["num_classes"], given.kept_outputs
    with building(config, search):
        model = build_model(architecture, outputs, given.seed, given.origin, given.digest, kept_outputs=kept)
    return weights_bytes(model)


def model_parts(
    opened: OpenedSweep,
    cell: str,
    search: CodeSearch,
    patch: str | None = None,
    masks: int | None = None,
    evaluation: str | None = None,
) -> tuple[Config, bytes]:
    """config.json and model.safetensors. The defence is that of the cell's finest certificate, unless one is given."""
    state = one_cell(opened.states, cell)
    if reason := state.record.not_applicable:
        raise InputError(f"{state.record.label} has no model: {reason}. Choose another cell.")
    saved = opened.sweep.models[state.record.model_key]
    config = with_defence(saved["config"], certificates_of(opened.sweep, state, evaluation), patch, masks, search)
    if state.training is not None:
        return config, opened.store.read(state.training, layout.WEIGHTS)
    if state.record.training is not None:
        raise InputError(f"{state.record.label} has not finished training. Run the sweep first.")
    given = GivenWeights.of(saved, state.record.names["seed"])
    return config, given_weights(config, given.found_in(str(opened.store)), search)


def _record_of_training(opened: OpenedSweep, state: CellState) -> dict[str, bytes]:
    """The file by which later sweeps keep the model's training images out of their evaluations, if any are known."""
    fingerprints = list(opened.sweep.inherited.get(state.record.model_key, ()))
    if state.training:
        fingerprints.append(state.training.identity["data"])
    found = [read_seen(opened.store, fingerprint) for fingerprint in fingerprints]
    known = [hashes for hashes in found if hashes is not None]
    return {layout.TRAINED_ON: seen_file(np.unique(np.concatenate(known)))} if known else {}


def write_model(
    opened: OpenedSweep, cell: str, folder: Path, patch: str | None, masks: int | None, evaluation: str | None
) -> str:
    """Returns what to tell the user."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose a new or empty folder.")
    search = CodeSearch(sweep_folders(opened.store, opened.sweep))
    config, weights = model_parts(opened, cell, search, patch, masks, evaluation)
    described, architecture = describe_defence(config, search), architecture_of(config)
    files = {WEIGHTS_FILE: weights} | _record_of_training(opened, one_cell(opened.states, cell)) | config_files(config)
    for name, data in files.items():
        Files(str(folder)).write(name, data)
    loading = f"masksweep.load_model({str(folder)!r})"
    if not (architecture.windows or architecture.code or "channels" in config["pretrained_cfg"]):
        loading += f", or timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)"
    return f"Saved to {folder}, {described}\nLoad it with {loading}."
