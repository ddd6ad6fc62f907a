"""Loads a model that masksweep logged to MLflow, as a function from images to the defended model's answers."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from orchestrator.results.model_export import given_weights
from orchestrator.results.model_sources import GivenWeights
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.tracking.model_files import DETAILS, TrainedWeights, read_note
from tasks.core.devices import best_device, upload
from tasks.core.errors import InputError
from tasks.core.saved_code import CONFIG_FILE, CodeLookup
from tasks.defences.predictions import Prediction, predict_certified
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


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise InputError("text must be an image file in base64, and not a path or a URL.") from error


def _from_pixels(image: Any) -> Image.Image:
    """Convert RGB bytes [H, W, 3] to a PIL image. From a server they arrive as Python's own numbers."""
    try:
        pixels = np.asarray(image)
        if pixels.dtype == object or isinstance(image, list):
            numbers = pixels.astype(np.float64)
            pixels = numbers.astype(np.uint8) if np.isin(numbers, np.arange(256)).all() else numbers
    except (TypeError, ValueError) as error:
        raise InputError("it must be RGB bytes [H, W, 3], or an image file as bytes or in base64.") from error
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise InputError(f"an image must be RGB bytes (uint8) [H, W, 3], not {pixels.dtype} {list(pixels.shape)}.")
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

    def _input(self, image: Any, number: int) -> torch.Tensor:
        """Turn one of a request's images, in any form that `predict` takes, into the model's input [3, H, W]."""
        try:
            if isinstance(image, str | bytes | bytearray):
                return self.saved.transform_file(_from_base64(image) if isinstance(image, str) else bytes(image))
            return self.saved.transform(image if isinstance(image, Image.Image) else _from_pixels(image))
        except InputError as error:
            from mlflow.exceptions import MlflowException  # a server answers this with status 400 and no traceback

            raise MlflowException.invalid_parameter_value(f"image {number}: {error}") from error

    def predict(self, images: np.ndarray, params: dict[str, Any] | None = None) -> np.ndarray | pd.DataFrame:
        """Classify images with the defended model.

        Args:
            images: RGB bytes [N, H, W, 3], or an object array of N images. Each of those is RGB bytes of any size, a
                PIL image, or an image file as bytes or in base64.
            params: With `{"details": True}`, each prediction is also certified.

        Returns:
            The labels [N], with -1 where the defence raises an alert. With `details`, a table with the columns
            `class_name`, `label`, `alert` and `certified`.
        """
        if images.ndim == 2 and images.shape[1] == 1:  # a table with one column
            images = images[:, 0]
        batches = (
            [self._input(image, number) for number, image in enumerate(images[start : start + IMAGES_AT_ONCE], start)]
            for start in range(0, len(images), IMAGES_AT_ONCE)
        )
        if params and params.get(DETAILS):
            rows = [row for batch in batches for row in predict_certified(self.saved, batch)]
            table = pd.DataFrame(rows, columns=list(Prediction.__annotations__))
            return table.assign(
                class_name=pd.Series([row["class_name"] for row in rows], dtype=object)
            )  # None, not NaN
        labels = [self.saved.defended(upload(torch.stack(batch), self.device)).cpu().numpy() for batch in batches]
        return np.concatenate([np.zeros(0, np.int64), *labels])
