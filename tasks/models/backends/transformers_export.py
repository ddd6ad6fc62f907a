"""Writes the files with which transformers' `from_pretrained` and `pipeline` load a saved model."""

import json
from typing import Any

from PIL import Image

from tasks.data.preprocess import Preprocess
from tasks.models.backends.base import Config, Export

PROCESSOR_FILE = "preprocessor_config.json"
SUBFOLDER = "transformers"


def _processor_config(preprocess: Preprocess, size: tuple[int, int]) -> dict[str, Any] | None:
    """Describe the preprocessing for one of transformers' image processors, or return None if none can do it."""
    height, width = preprocess.resized(size)
    is_short_side = preprocess.resize == "short_side"
    if (is_short_side and height != width) or preprocess.interpolation == "box":
        return None
    config = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"shortest_edge": height} if is_short_side else {"height": height, "width": width},
        "resample": int(Image.Resampling[preprocess.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": {"height": size[0], "width": size[1]},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(preprocess.mean),
        "image_std": list(preprocess.std),
    }
    if preprocess.channels == "rgb":
        return config
    if (preprocess.mean, preprocess.std) != ((0, 0, 0), (1, 1, 1)):
        return None
    return config | {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True}


def _as_file(values: dict[str, Any]) -> bytes:
    return json.dumps(values, indent=1).encode()


def transformers_export(model_config: dict[str, Any], config: Config, folder: str) -> Export:
    """Complete transformers' `model_config` with the classes and the image processor of masksweep's `config`."""
    names = config.get("label_names") or [f"LABEL_{output}" for output in range(config["num_classes"])]
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: output for output, name in enumerate(names)}}
    export = Export(model_config | labels, calls=[f"AutoModelForImageClassification.from_pretrained({folder!r})"])
    _, height, width = config["pretrained_cfg"]["input_size"]
    processor = _processor_config(Preprocess.from_timm(config["pretrained_cfg"]), (height, width))
    if processor and model_config.get("num_channels", 3) == 3:
        export.files[PROCESSOR_FILE] = _as_file(processor)
    else:
        export.notes.append(
            "No image processor can prepare this model's input, so transformers' pipeline cannot run it."
        )
    return export


def export_in_subfolder(model_config: dict[str, Any], config: Config, weights: bytes, folder: str) -> Export:
    """Make a whole copy of a model for transformers in a subfolder, for a folder whose own layout is timm's."""
    inner = transformers_export(model_config, config, f"{folder}/{SUBFOLDER}")
    files = inner.files | {"config.json": _as_file(inner.outer_config or {}), "model.safetensors": weights}
    return Export(None, {f"{SUBFOLDER}/{name}": content for name, content in files.items()}, inner.calls, inner.notes)
