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
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import DefenceSettings
from tasks.data.preprocess import Preprocess
from tasks.data.source import to_rgb
from tasks.defences.defended import DefendedModel
from tasks.defences.options import DefenceOptions
from tasks.defences.preference import preference
from tasks.models.model import SAVED_WINDOWS, Architecture
from tasks.models.setup import ModelSetup
from tasks.models.windows import dropped_unit

Config = dict[str, Any]
"""config.json: the keys that timm reads, and ours under `defence`."""
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def model_config(setup: ModelSetup) -> Config:
    architecture = setup.model.architecture
    windows = {SAVED_WINDOWS: [architecture.windows, architecture.local_blocks]}
    args = architecture.args | (windows if architecture.windows else {})
    config = {
        "architecture": architecture.name,
        "num_classes": setup.outputs,
        "model_args": args | ({"img_size": architecture.size} if architecture.takes_size else {}),
        "pretrained_cfg": setup.preprocess.to_timm()
        | {"input_size": [3, *setup.size], "num_classes": setup.outputs, "custom_load": False},
        "norm_eps": architecture.norm_eps,
        "defence": {"patch": setup.patch, "masks": 6, "fill": "drop" if architecture.windows else "mean"},
    }
    if setup.data is not None and setup.class_outputs is None:
        config["label_names"] = setup.data.classes
    elif setup.model.label_names:  # the head counts the classes in an order of its own
        config["label_names"] = list(setup.model.label_names)
    return config


def _options(defence: DefenceSettings) -> DefenceOptions:
    return DefenceOptions.checked(**{key: value for key, value in defence.items() if key != "fill"})


def with_defence(
    config: Config, certificates: list[tuple[DefenceSettings, float]], patch: str | None, masks: int | None
) -> Config:
    """With the first of the certified defences that fits what is asked for, or else with an uncertified one."""
    size = architecture_of(config).size
    asked: Config = ({} if masks is None else {"masks": masks}) | ({} if patch is None else {"patch": patch})

    def as_asked(defence: DefenceSettings) -> DefenceSettings:
        return _options(defence | asked).in_pixels(size).saved() | {"fill": defence["fill"]}

    certificates = sorted(certificates, key=lambda pair: preference(pair[0]))
    for certified, accuracy in certificates:
        if asked.keys() <= certified.keys() and as_asked(certified) == certified:
            return config | {"defence": certified, "certified_accuracy": accuracy}
    defence = as_asked(certificates[0][0] if certificates else config["defence"])
    config = config | {"defence": defence, "certified_accuracy": None}
    _options(defence).build(size, _unit(config))
    return config


def _unit(config: Config) -> MaskUnit:
    if config["defence"]["fill"] != "drop":
        return PIXELS
    architecture = architecture_of(config)
    return dropped_unit(architecture.skeleton(config["num_classes"]), architecture.size)


def describe_defence(config: Config) -> str:
    options, accuracy = _options(config["defence"]), config["certified_accuracy"]
    method = options.method(architecture_of(config).size, unit := _unit(config))
    verdict = "The sweep has NOT certified this defence" if accuracy is None else f"Certified accuracy: {accuracy:.1%}"
    return f"defended against {options.threat()} with {method}{', dropping tokens' * (unit != PIXELS)}. {verdict}."


def architecture_of(config: Config) -> Architecture:
    name, size, args = config["architecture"], config["pretrained_cfg"]["input_size"][1:], dict(config["model_args"])
    windows = args.pop(SAVED_WINDOWS, ())
    return Architecture(name, args, tuple(size), config["norm_eps"], "unknown" if ":" in name else None, *windows)


@dataclass(frozen=True)
class SavedModel:
    model: nn.Module
    """The classifier, in evaluation mode on the CPU."""
    defended: DefendedModel
    """The classifier behind its defence."""
    transform: Callable[[Image.Image], torch.Tensor]
    """From a PIL image to the input [3, H, W] of either."""
    config: Config

    @classmethod
    def from_parts(cls, config: Config, weights: bytes) -> "SavedModel":
        architecture = architecture_of(config)
        model = architecture.create(config["num_classes"]).eval()
        model.load_state_dict(safetensors.torch.load(weights))
        preprocess, defence = Preprocess.from_timm(config["pretrained_cfg"]), config["defence"]
        colour = preprocess.fill_value("black" if defence.get("defence") == "smooth" else defence["fill"])
        defended = DefendedModel(model, **defence | {"fill": colour}, drop_tokens=defence["fill"] == "drop")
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
