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

from tasks.core.errors import InputError
from tasks.core.settings import patch_size, pixels
from tasks.core.sizes import Size
from tasks.core.values import DefenceSettings
from tasks.data.preprocess import Preprocess
from tasks.data.source import to_rgb
from tasks.defences.defended import DefendedModel
from tasks.defences.mask_sets import covering_set
from tasks.models.model import Architecture
from tasks.models.setup import ModelSetup

Config = dict[str, Any]
"""config.json: the keys that timm reads, and ours under `defence`."""
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def model_config(setup: ModelSetup) -> Config:
    architecture = setup.model.architecture
    config = {
        "architecture": architecture.name,
        "num_classes": setup.outputs,
        "model_args": architecture.args | ({"img_size": architecture.size} if architecture.takes_size else {}),
        "pretrained_cfg": setup.preprocess.to_timm()
        | {"input_size": [3, *setup.size], "num_classes": setup.outputs, "custom_load": False},
        "norm_eps": architecture.norm_eps,
        "defence": {"patch": setup.patch, "masks": 6, "fill": "mean"},
    }
    if setup.data is not None and setup.class_outputs is None:
        config["label_names"] = setup.data.classes
    return config


def with_defence(
    config: Config, certificates: list[tuple[DefenceSettings, float]], patch: str | None, masks: int | None
) -> Config:
    """With the finest of the certified defences that fits what is asked for, or else with an uncertified one."""
    size = architecture_of(config).size
    asked: Config = {} if masks is None else {"masks": masks}
    asked |= {} if patch is None else {"patch": pixels(patch_size(patch, size))}
    certificates = sorted(certificates, key=lambda pair: -pair[0]["masks"])
    for certified, accuracy in certificates:
        if asked.items() <= certified.items():
            return config | {"defence": certified, "certified_accuracy": accuracy}
    defence = {**(certificates[0][0] if certificates else config["defence"]), **asked}
    sides = patch_size(defence["patch"], size)
    covering_set(size, sides, defence["masks"])
    return config | {"defence": defence | {"patch": pixels(sides)}, "certified_accuracy": None}


def describe_defence(config: Config) -> str:
    defence, size, accuracy = config["defence"], architecture_of(config).size, config["certified_accuracy"]
    rows, columns = covering_set(size, patch_size(defence["patch"], size), defence["masks"]).shape
    verdict = "The sweep has NOT certified this defence" if accuracy is None else f"Certified accuracy: {accuracy:.1%}"
    return f"defended against a {defence['patch']} patch with {rows}x{columns} masks. {verdict}."


def architecture_of(config: Config) -> Architecture:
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
    config: Config

    @classmethod
    def from_parts(cls, config: Config, weights: bytes) -> "SavedModel":
        architecture = architecture_of(config)
        model = architecture.create(config["num_classes"]).eval()
        model.load_state_dict(safetensors.torch.load(weights))
        preprocess, defence = Preprocess.from_timm(config["pretrained_cfg"]), config["defence"]
        defended = DefendedModel(model, defence["patch"], defence["masks"], preprocess.fill_value(defence["fill"]))
        return cls(model, defended.eval(), _Transform(preprocess, architecture.size), config)

    @classmethod
    def read(cls, folder: Path) -> "SavedModel":
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            return cls.from_parts(config, (folder / WEIGHTS_FILE).read_bytes())
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder} is not a folder from masksweep save-model ({error!r}).") from error


class _Transform:
    def __init__(self, preprocess: Preprocess, size: Size) -> None:
        self.preprocess, self.to_bytes = preprocess, preprocess.transform(size)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.preprocess.normalise(self.to_bytes(to_rgb(image))[None])[0]
