"""A model with its preprocessing and mask settings, as a folder in timm's layout."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import nn

from tasks.data.source import to_rgb
from tasks.defended import DefendedModel
from tasks.errors import InputError
from tasks.masks import Size
from tasks.models.model import Architecture
from tasks.models.preprocess import Preprocess
from tasks.subject import Subject


def model_config(subject: Subject) -> dict[str, Any]:
    """config.json: the keys that timm reads, and ours under `defence`."""
    architecture = subject.model.architecture
    config = {
        "architecture": architecture.name,
        "num_classes": subject.outputs,
        "model_args": architecture.args | ({"img_size": architecture.size} if architecture.takes_size else {}),
        "pretrained_cfg": subject.preprocess.to_timm()
        | {"input_size": [3, *subject.size], "num_classes": subject.outputs, "custom_load": False},
        "norm_eps": architecture.norm_eps,
        "defence": {"patch": subject.patch, "masks": 6, "fill": "mean"},
    }
    if subject.data is not None and subject.class_outputs is None:
        config["label_names"] = subject.data.classes
    return config


def architecture_of(config: dict[str, Any]) -> Architecture:
    name, size = config["architecture"], tuple(config["pretrained_cfg"]["input_size"][1:])
    return Architecture(name, config["model_args"], size, config["norm_eps"], "unknown" if ":" in name else None)


@dataclass(frozen=True)
class SavedModel:
    model: nn.Module
    """The classifier, in evaluation mode on the CPU."""
    defended: DefendedModel
    """The classifier behind double masking."""
    transform: Callable[[Image.Image], torch.Tensor]
    """From a PIL image to the input [3, H, W] of either."""
    config: dict[str, Any]

    @classmethod
    def from_parts(cls, config: dict[str, Any], weights: bytes) -> "SavedModel":
        architecture = architecture_of(config)
        model = architecture.create(config["num_classes"]).eval()
        model.load_state_dict(safetensors.torch.load(weights))
        preprocess, defence = Preprocess.from_timm(config["pretrained_cfg"]), config["defence"]
        defended = DefendedModel(model, defence["patch"], defence["masks"], preprocess.fill_value(defence["fill"]))
        return cls(model, defended.eval(), _Transform(preprocess, architecture.size), config)

    @classmethod
    def read(cls, folder: Path) -> "SavedModel":
        try:
            config = json.loads((folder / "config.json").read_bytes())
            return cls.from_parts(config, (folder / "model.safetensors").read_bytes())
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder} is not a folder from masksweep save-model ({error!r}).") from error


class _Transform:
    def __init__(self, preprocess: Preprocess, size: Size) -> None:
        self.preprocess, self.to_bytes = preprocess, preprocess.transform(size)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.preprocess.normalise(self.to_bytes(to_rgb(image))[None])[0]
