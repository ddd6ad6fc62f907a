"""`save-model`: a cell's model out of the store."""

import json
from pathlib import Path
from typing import Any

from orchestrator.opened import OpenedSweep
from orchestrator.store.files import Files
from orchestrator.store.steps import WEIGHTS
from tasks.errors import InputError
from tasks.masks import covering_set
from tasks.models.model import build_model
from tasks.models.weights import Origin
from tasks.saved_model import architecture_of
from tasks.settings import patch_size, pixels
from tasks.training.state import weights_bytes


def model_parts(
    opened: OpenedSweep, cell: str, patch: str | None = None, masks: int | None = None
) -> tuple[dict[str, Any], bytes]:
    """config.json and model.safetensors. The defence is that of the cell's finest certificate, unless one is given."""
    state = opened.cell(cell)
    saved = opened.sweep.models[state.record.model_key]
    config = saved["config"]
    defence, size = dict(config["defence"]), tuple(config["pretrained_cfg"]["input_size"][1:])
    if defences := [
        step.columns for step in state.record.evaluations if {"masks", "patch_h", "fill"} <= step.columns.keys()
    ]:
        finest = max(defences, key=lambda columns: columns["masks"])
        defence = {
            "patch": pixels((finest["patch_h"], finest["patch_w"])),
            "masks": finest["masks"],
            "fill": finest["fill"],
        }
    sides = patch_size(patch or defence["patch"], size)
    defence |= {"patch": pixels(sides), "masks": defence["masks"] if masks is None else masks}
    covering_set(size, sides, defence["masks"])
    if state.training is not None:
        weights = opened.store.read(state.training, WEIGHTS)
    elif state.record.training is not None:
        raise InputError(f"{state.record.label} has not finished training. Run the sweep first.")
    else:
        origin, seed = saved["origin"] and Origin(**saved["origin"]), state.record.names["seed"]
        weights = weights_bytes(
            build_model(architecture_of(config), config["num_classes"], seed, origin, saved["digest"])
        )
    return config | {"defence": defence}, weights


def write_model(opened: OpenedSweep, cell: str, folder: Path, patch: str | None, masks: int | None) -> str:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose a new or empty folder.")
    config, weights = model_parts(opened, cell, patch, masks)
    files, defence = Files(str(folder)), config["defence"]
    files.write(WEIGHTS, weights)
    files.write("config.json", json.dumps(config, indent=1).encode())
    return (
        f"Saved to {folder}, defended against a {defence['patch']} patch with "
        f"{defence['masks']}x{defence['masks']} masks.\n"
        f"Load it with masksweep.load_model({str(folder)!r}), or timm.create_model({f'local-dir:{folder}'!r}, "
        "pretrained=True)."
    )
