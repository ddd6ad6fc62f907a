"""`save-model`: a cell's model out of the store."""

import json
from pathlib import Path
from typing import Any

from orchestrator.opened import OpenedSweep
from orchestrator.store.files import Files
from orchestrator.store.steps import WEIGHTS
from orchestrator.sweep_map import CellState
from tasks.errors import InputError
from tasks.masks import covering_set
from tasks.models.model import build_model
from tasks.models.weights import Origin
from tasks.saved_model import architecture_of
from tasks.settings import patch_size, pixels
from tasks.training.state import weights_bytes


def _certificates(state: CellState) -> list[tuple[dict[str, Any], float]]:
    """The defences whose certification has finished, each with its certified accuracy."""
    found = []
    for step in state.record.evaluations:
        manifest, columns = state.manifests.get(step.id or ""), step.columns
        for metric in manifest.result["metrics"] if manifest and {"masks", "patch_h", "fill"} <= columns.keys() else ():
            if metric["metric"] == "certified_accuracy":
                patch = pixels((columns["patch_h"], columns["patch_w"]))
                found.append(({"patch": patch, "masks": columns["masks"], "fill": columns["fill"]}, metric["value"]))
    return found


def _defence(state: CellState, config: dict[str, Any], patch: str | None, masks: int | None) -> dict[str, Any]:
    """config.json's `defence` and `certified_accuracy`: of the finest certificate that fits what was asked for."""
    size = tuple(config["pretrained_cfg"]["input_size"][1:])
    asked: dict[str, Any] = {} if masks is None else {"masks": masks}
    asked |= {} if patch is None else {"patch": pixels(patch_size(patch, size))}
    certificates = sorted(_certificates(state), key=lambda pair: -pair[0]["masks"])
    for defence, accuracy in certificates:
        if asked.items() <= defence.items():
            return {"defence": defence, "certified_accuracy": accuracy}
    defence = (certificates[0][0] if certificates else config["defence"]) | asked
    sides = patch_size(defence["patch"], size)
    covering_set(size, sides, defence["masks"])
    return {"defence": defence | {"patch": pixels(sides)}, "certified_accuracy": None}


def model_parts(
    opened: OpenedSweep, cell: str, patch: str | None = None, masks: int | None = None
) -> tuple[dict[str, Any], bytes]:
    """config.json and model.safetensors. The defence is that of the cell's finest certificate, unless one is given."""
    state = opened.cell(cell)
    saved = opened.sweep.models[state.record.model_key]
    config = saved["config"] | _defence(state, saved["config"], patch, masks)
    if state.training is not None:
        weights = opened.store.read(state.training, WEIGHTS)
    elif state.record.training is not None:
        raise InputError(f"{state.record.label} has not finished training. Run the sweep first.")
    else:
        origin, seed = saved["origin"] and Origin(**saved["origin"]), state.record.names["seed"]
        weights = weights_bytes(
            build_model(architecture_of(config), config["num_classes"], seed, origin, saved["digest"])
        )
    return config, weights


def write_model(opened: OpenedSweep, cell: str, folder: Path, patch: str | None, masks: int | None) -> str:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose a new or empty folder.")
    config, weights = model_parts(opened, cell, patch, masks)
    files, defence = Files(str(folder)), config["defence"]
    files.write(WEIGHTS, weights)
    files.write("config.json", json.dumps(config, indent=1).encode())
    size, accuracy = tuple(config["pretrained_cfg"]["input_size"][1:]), config["certified_accuracy"]
    rows, columns = covering_set(size, patch_size(defence["patch"], size), defence["masks"]).shape
    verdict = "The sweep has NOT certified this defence" if accuracy is None else f"Certified accuracy: {accuracy:.1%}"
    return (
        f"Saved to {folder}, defended against a {defence['patch']} patch with {rows}x{columns} masks. {verdict}.\n"
        f"Load it with masksweep.load_model({str(folder)!r}), or timm.create_model({f'local-dir:{folder}'!r}, "
        "pretrained=True)."
    )
