"""Runs a saved model on image files for `masksweep predict`, and gives its answers as tables."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from orchestrator.console.progress import ProgressBars
from orchestrator.console.terminal import Terminal
from tasks.core.devices import best_device
from tasks.core.errors import InputError
from tasks.core.values import Columns
from tasks.defences.claims import RIGHT_OR_ALERT, describe_threat
from tasks.defences.predictions import predict_certified
from tasks.defences.saved_model import SavedModel, architecture_of

SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "class_name": pa.string(),
        "label": pa.int64(),
        "alert": pa.bool_(),
        "certified": pa.bool_(),
        "error": pa.string(),
    }
)


def meaning_of_certified(saved: SavedModel) -> str:
    """Return a sentence that says what `certified` guarantees for this model."""
    height, width = architecture_of(saved.config).size
    ending = " without an alert" if saved.defended.defence.promise == RIGHT_OR_ALERT else ""
    text = (
        f"Certified: {describe_threat(saved.config['defence'])} in the model's {height}x{width} px input cannot change "
        f"the label{ending}. It may still be wrong."
    )
    if not saved.defended.defence.is_built_in():
        text += " That is only as sound as the plug-in defence's own rule."
    return text


def prediction_tables(saved: SavedModel, files: list[Path], terminal: Terminal) -> Iterator[pa.Table]:
    """Yield a table of predictions for each batch of image files, showing progress.

    A file that cannot be read gets a row with only its `error`, so that it does not cost the others their answers.
    """
    device = best_device()
    saved.defended.to(device)
    at_once = 16 if device.type == "cpu" else 64  # few enough that progress shows often
    with ProgressBars(terminal) as progress:
        for start in range(0, len(files), at_once):
            progress.update("images", f"{start:,} of {len(files):,}", start / len(files))
            rows: list[Columns] = []
            inputs = []
            for file in files[start : start + at_once]:
                rows.append({"image": str(file).encode(errors="replace").decode()})
                try:
                    inputs.append(saved.transform_file(file.read_bytes()))
                except (InputError, OSError) as error:
                    rows[-1]["error"] = error.strerror if isinstance(error, OSError) else str(error)
            readable = [row for row in rows if "error" not in row]
            for row, prediction in zip(readable, predict_certified(saved, inputs), strict=True):
                row |= prediction
            yield pa.Table.from_pylist(rows, SCHEMA)
