"""Assembles a cell's model from the store, for `masksweep save-model` and `masksweep.load_model`."""

import json
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from orchestrator.results.certificates import certificates_of
from orchestrator.results.model_sources import GivenWeights, sweep_folders
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.selection import select_cell
from orchestrator.store.states import CellState
from orchestrator.store.training_hashes import read_training_hashes, training_hashes_file
from tasks.core.errors import InputError
from tasks.core.saved_code import CONFIG_FILE, CodeLookup, config_files
from tasks.core.values import ZERO_SHOT
from tasks.defences.saved_model import (
    WEIGHTS_FILE,
    Config,
    SavedModel,
    architecture_of,
    building,
    describe_defence,
    with_defence,
)
from tasks.models.backends.base import OWN_KEY
from tasks.models.model import build_model
from tasks.models.zero_shot import ZeroShot
from tasks.training.state import weights_bytes


def given_weights(config: Config, given: GivenWeights, lookup: CodeLookup) -> bytes:
    """Build the model of a cell that trains nothing, and return its weights as the content of model.safetensors."""
    architecture = architecture_of(config)
    outputs = config["num_classes"]
    zero_shot = TypeAdapter(ZeroShot).validate_python(config[ZERO_SHOT]) if ZERO_SHOT in config else None
    with building(config, lookup):
        model = build_model(
            architecture, outputs, given.seed, given.origin, given.digest, frozenset(), given.kept_outputs, zero_shot
        )
    return weights_bytes(model)


def model_parts(
    opened: OpenedSweep,
    cell: str,
    lookup: CodeLookup,
    patch: str | None = None,
    masks: int | None = None,
    evaluation: str | None = None,
) -> tuple[Config, bytes]:
    """Return the contents of config.json and model.safetensors with which to save one cell's model.

    `cell` selects the cell by words such as "greedy,seed=1". The config names one of the defences that the model was
    certified with, chosen by `best_first`, unless `patch`, `masks` or `evaluation` asks for another.
    """
    state = select_cell(opened.states, cell)
    if state.record.not_applicable:
        raise InputError(f"{state.record.label} has no model: {state.record.not_applicable}. Choose another cell.")
    saved = opened.sweep.models[state.record.model_key]
    config = with_defence(saved["config"], certificates_of(opened.sweep, state, evaluation), patch, masks, lookup)
    if state.training is not None:
        return config, opened.store.read(state.training, layout.WEIGHTS)
    if state.record.training is not None:
        raise InputError(f"{state.record.label} has not finished training. Run the sweep first.")
    given = GivenWeights.of(saved, state.record.names["seed"])
    return config, given_weights(config, given.found_in(str(opened.store)), lookup)


def model_of_cell(opened: OpenedSweep, cell: str, evaluation: str | None, trust_code: bool) -> SavedModel:
    """Load one cell's model from the store, with its preprocessing and its defence."""
    lookup = CodeLookup(sweep_folders(opened.store, opened.sweep), trust_code=trust_code)
    config, weights = model_parts(opened, cell, lookup, evaluation=evaluation)
    return SavedModel.from_parts(config, weights, lookup)


def _record_of_training(opened: OpenedSweep, state: CellState) -> dict[str, bytes]:
    """Return a file of the hashes of a model's training images as {file name: content}, or {} if none are known.

    Later sweeps that start from the saved model use the file to keep those images out of their evaluations.
    """
    fingerprints = list(opened.sweep.inherited.get(state.record.model_key, ()))
    if state.training:
        fingerprints.append(state.training.identity["data"])
    found = [read_training_hashes(opened.store, fingerprint) for fingerprint in fingerprints]
    known = [hashes for hashes in found if hashes is not None]
    return {layout.TRAINED_ON: training_hashes_file(np.unique(np.concatenate(known)))} if known else {}


def write_model(
    opened: OpenedSweep, cell: str, folder: Path, patch: str | None, masks: int | None, evaluation: str | None
) -> str:
    """Save a cell's model to a new or empty folder, and return a message that says how to load it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose a new or empty folder.")
    lookup = CodeLookup(sweep_folders(opened.store, opened.sweep))
    config, weights = model_parts(opened, cell, lookup, patch, masks, evaluation)
    described = describe_defence(config, lookup)
    export = architecture_of(config).backend.export(config, weights, str(folder))
    if ZERO_SHOT in config:  # the folder holds the head itself, and needs no path to the text tower
        config = config | {ZERO_SHOT: config[ZERO_SHOT]["prompts"]}
    state = select_cell(opened.states, cell)
    if state.cause and config["certified_accuracy"] is None:
        described += f"\nThe cell has failed: {state.cause}"
    files = {WEIGHTS_FILE: weights} | _record_of_training(opened, state) | config_files(config) | export.files
    if export.outer_config:
        nested = export.outer_config | {OWN_KEY: json.loads(files[CONFIG_FILE])}
        files[CONFIG_FILE] = json.dumps(nested, indent=1).encode()
    for name, data in files.items():
        Files(str(folder)).write(name, data)
    message = f"Saved to {folder}, {described}\nLoad it with masksweep.load_model({str(folder)!r})."
    if export.calls:
        message += f"\nFor the bare classifier, without the defence, use {' or '.join(export.calls)}."
    return "\n".join([message, *export.notes])
