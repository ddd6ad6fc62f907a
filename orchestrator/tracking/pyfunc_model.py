"""Loads a model that masksweep logged to MLflow, as a function from images to the defended model's labels."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from orchestrator.results.model_export import given_weights
from orchestrator.results.model_sources import GivenWeights
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.tracking.model_files import TrainedWeights, read_note
from tasks.core.devices import best_device, upload
from tasks.core.errors import InputError
from tasks.core.saved_code import CONFIG_FILE, CodeLookup
from tasks.defences.saved_model import SavedModel

IMAGES_AT_ONCE = 64


def _weight_copies(data: Path, weights: TrainedWeights) -> Iterator[bytes | None]:
    """Look for a logged model's trained weights in several places, and yield the bytes found in each, or None.

    The places are the model's folder `data`, the store that MASKSWEEP_STORE names, and the store recorded in `weights`.
    """
    yield Files(str(data)).read(layout.WEIGHTS)
    for store in filter(None, (os.environ.get("MASKSWEEP_STORE"), weights.store)):
        yield Files(store).read(layout.step_file(weights.step, layout.WEIGHTS))


def _read_trained_weights(data: Path, weights: TrainedWeights) -> bytes:
    """Return the first copy of a logged model's trained weights that has the correct checksum."""
    for copy in _weight_copies(data, weights):
        if copy and hashlib.sha256(copy).hexdigest() == weights.sha256:
            return copy
    raise InputError(
        f"this model's weights are neither with it nor in {weights.store} (step {weights.step[:10]}). If the store "
        "has moved, set MASKSWEEP_STORE. If the step was pruned or trained again, run the sweep and take its new model."
    )


def _as_pil_image(image: Any) -> Image.Image:
    """Convert an array of RGB bytes [H, W, 3] to a PIL image. A PIL image is returned as it is."""
    if isinstance(image, Image.Image):
        return image
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise InputError(f"an image must be RGB bytes [H, W, 3], not {pixels.dtype} {list(pixels.shape)}.")
    return Image.fromarray(pixels)


class LoggedModel:
    """A defended model that has been loaded from MLflow's files, for `mlflow.pyfunc.load_model` to wrap."""

    def __init__(self, data: Path) -> None:
        config = json.loads((data / CONFIG_FILE).read_bytes())
        note = read_note(data)
        lookup = CodeLookup(folder=data, trust_code=os.environ.get("MASKSWEEP_TRUST_CODE") == "1")
        if isinstance(note, GivenWeights):
            given = note.found_in(os.environ.get("MASKSWEEP_STORE", ""))
            weights = Files(str(data)).read(layout.WEIGHTS) or given_weights(config, given, lookup)
        else:
            weights = _read_trained_weights(data, note)
        self.saved = SavedModel.from_parts(config, weights, lookup)
        self.device = best_device()
        self.saved.defended.to(self.device)

    def get_raw_model(self) -> SavedModel:
        """Return the underlying `SavedModel`. MLflow's method of the same name calls this."""
        return self.saved

    def predict(self, images: np.ndarray, params: dict[str, Any] | None = None) -> np.ndarray:
        """Classify images with the defended model.

        Args:
            images: RGB bytes [N, H, W, 3], or an object array of N images of any sizes.
            params: Not used. MLflow's interface requires it.

        Returns:
            The labels [N], with -1 where the defence raises an alert.
        """
        labels = np.zeros(len(images), np.int64)
        for start in range(0, len(images), IMAGES_AT_ONCE):
            part = slice(start, start + IMAGES_AT_ONCE)
            batch = torch.stack([self.saved.transform(_as_pil_image(image)) for image in images[part]])
            labels[part] = self.saved.defended(upload(batch, self.device)).cpu().numpy()
        return labels
