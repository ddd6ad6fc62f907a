"""A logged model, loaded: images in, defended labels out."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from orchestrator.results.saving import given_weights
from orchestrator.results.tracking.model_files import GivenWeights, TrainedWeights, read_note
from orchestrator.store import layout
from orchestrator.store.files import Files
from tasks.core.devices import best_device, upload
from tasks.core.errors import InputError
from tasks.core.saved_code import CONFIG_FILE, CodeSearch
from tasks.defences.saved_model import SavedModel

IMAGES_AT_ONCE = 64


def _copies(data: Path, weights: TrainedWeights) -> Iterator[bytes | None]:
    yield Files(str(data)).read(layout.WEIGHTS)
    for store in filter(None, (os.environ.get("MASKSWEEP_STORE"), weights.store)):
        yield Files(store).read(layout.step_file(weights.step, layout.WEIGHTS))


def _trained(data: Path, weights: TrainedWeights) -> bytes:
    for copy in _copies(data, weights):
        if copy and hashlib.sha256(copy).hexdigest() == weights.sha256:
            return copy
    raise InputError(
        f"this model's weights are neither with it nor in {weights.store} (step {weights.step[:10]}). If the store "
        "has moved, set MASKSWEEP_STORE. If the step was pruned or trained again, run the sweep and take its new model."
    )


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if (pixels := np.asarray(image)).dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise InputError(f"an image must be RGB bytes [H, W, 3], not {pixels.dtype} {list(pixels.shape)}.")
    return Image.fromarray(pixels)


class LoggedModel:
    """What `mlflow.pyfunc.load_model` wraps."""

    def __init__(self, data: Path) -> None:
        config, note = json.loads((data / CONFIG_FILE).read_bytes()), read_note(data)
        search = CodeSearch(folder=data, trust_code=os.environ.get("MASKSWEEP_TRUST_CODE") == "1")
        if isinstance(note, GivenWeights):
            given = note.found_in(os.environ.get("MASKSWEEP_STORE", ""))
            weights = Files(str(data)).read(layout.WEIGHTS) or given_weights(config, given, search)
        else:
            weights = _trained(data, note)
        self.saved, self.device = SavedModel.from_parts(config, weights, search), best_device()
        self.saved.defended.to(self.device)

    def get_raw_model(self) -> SavedModel:
        return self.saved

    def predict(self, images: np.ndarray, params: dict[str, Any] | None = None) -> np.ndarray:
        """Labels [N], with -1 for an alert, from bytes [N, H, W, 3] or an array of N images of any sizes."""
        labels = np.zeros(len(images), np.int64)
        for start in range(0, len(images), IMAGES_AT_ONCE):
            part = slice(start, start + IMAGES_AT_ONCE)
            batch = torch.stack([self.saved.transform(_picture(image)) for image in images[part]])
            labels[part] = self.saved.defended(upload(batch, self.device)).cpu().numpy()
        return labels
