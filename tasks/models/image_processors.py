"""Finds the `Preprocess` that does what one of transformers' image processors does.

Each family's processor reads its settings in its own way. So the settings are not interpreted here: the processor is
run on test images, and a resize, crop and normalisation are accepted only if they give the same pixels.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tasks.core.errors import InputError, one_line
from tasks.core.sizes import Size
from tasks.data.preprocess import Preprocess
from tasks.models.transformers_library import quietly

Processor = Callable[[Image.Image], torch.Tensor]
_TEST_SIZES = ((283, 418), (331, 240), (37, 52))
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
"""Pillow's resampling filters by number."""
MOST_ERROR = 1.0
"""The mean difference, in steps of an 8-bit pixel, at which two resized images count as the same."""


def _load(settings: dict[str, Any], model_type: str, is_grey: bool) -> tuple[Processor, str]:
    """Return the processor as a function from a PIL image to the model's input [3, H, W], and its filter's name."""
    with tempfile.TemporaryDirectory() as folder, quietly() as transformers:
        safe = {key: value for key, value in settings.items() if key not in ("auto_map", "processor_class")}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(safe))
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)

    def run(image: Image.Image) -> torch.Tensor:
        with quietly():
            values = processor(image.convert("L") if is_grey else image, return_tensors="pt")["pixel_values"][0]
        return values.double().expand(3, -1, -1)  # type: ignore[no-any-return]

    return run, _FILTERS.get(int(getattr(processor, "resample", None) or 0), "bilinear")


def _normalisation(processor: Processor, is_grey: bool) -> dict[str, Any]:
    """Find the mean, std and channel order from what the processor makes of plain black, white and red images."""

    def centre(colour: str) -> torch.Tensor:
        values = processor(Image.new("RGB", (64, 64), colour))
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black, white, red = map(centre, ("black", "white", "red"))
    std = 1 / (white - black)
    is_flipped = not is_grey and int(((red - black) * std).argmax()) == 2
    # Rounded, so that the last bits of the arithmetic do not enter ids.
    means, stds = (tuple(round(value, 5) + 0.0 for value in values.tolist()) for values in (-black * std, std))
    return {"mean": means, "std": stds, "channels": "bgr" if is_flipped else "rgb"}


def _geometry(processor: Processor, preprocess: Preprocess, is_grey: bool) -> tuple[Preprocess, Size] | None:
    """Find the resize and crop that give the processor's pixels, and the input size. Return None if there are none."""
    rng = np.random.default_rng(0)
    noise = (rng.integers(256, size=(*size, 1 if is_grey else 3), dtype=np.uint8) for size in _TEST_SIZES)
    images = [Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy()) for pixels in noise]
    expected = [preprocess.to_pixels(processor(image)[None])[0].float() for image in images]
    if len({pixels.shape for pixels in expected}) > 1:
        return None
    size = (expected[0].shape[1], expected[0].shape[2])

    def error_of(candidate: Preprocess, count: int) -> float:
        transform = candidate.transform(size)
        return max(float((transform(images[index]) - expected[index]).abs().mean()) for index in range(count))

    for resized in range(size[0], 3 * size[0]):
        for resize in ("squash", "short_side"):
            candidate = preprocess.model_copy(update={"resize": resize, "crop": size[0] / resized})
            if error_of(candidate, 1) <= MOST_ERROR and error_of(candidate, len(images)) <= MOST_ERROR:
                return candidate, size
    return None


def describe_processor(settings: dict[str, Any], config: dict[str, Any], where: str) -> dict[str, Any]:
    """Return a `pretrained_cfg` for a preprocessor_config.json's `settings`, given the model's config.json.

    It lacks `input_size` if no resize and crop give the processor's pixels, as when it keeps each image's own shape.
    """
    is_grey = config.get("num_channels") == 1
    try:
        processor, interpolation = _load(settings, config["model_type"], is_grey)
        stated = _normalisation(processor, is_grey) | {"interpolation": interpolation, "resizer": "transformers"}
        preprocess = Preprocess().model_copy(update=stated)
        found = _geometry(processor, preprocess, is_grey)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the image processor of {where} fails: {one_line(error)}. Check its settings.") from error
    if found is None:
        return preprocess.to_timm()
    return found[0].to_timm() | {"input_size": [3, *found[1]]}
