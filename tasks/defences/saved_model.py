"""A model with its preprocessing and mask settings, as a folder in timm's layout."""

import json
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import nn

from tasks.core.errors import InputError
from tasks.core.saved_code import CONFIG_FILE, CodeSearch, SavedCode, record_code
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import DefenceSettings
from tasks.data.decoding import Decoding
from tasks.data.preprocess import Preprocess
from tasks.defences.claims import Claim, best_first, with_claim
from tasks.defences.defended import DefendedModel
from tasks.defences.options import DefenceOptions
from tasks.models.model import SAVED_WINDOWS, Architecture
from tasks.models.probe import gives_probe
from tasks.models.setup import ModelSetup
from tasks.models.windows import dropped_unit

Config = dict[str, Any]
"""config.json: the keys that timm reads, and ours."""
WEIGHTS_FILE = "model.safetensors"
_BUILDING = threading.RLock()  # building seeds PyTorch's one generator


def model_config(setup: ModelSetup) -> Config:
    """All of config.json that is known before the sweep has run."""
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
    # A deployed model gets people's own photographs, even if a named data set trained it.
    config["decoding"] = setup.dataset.decoding().model_dump() | {"exif": setup.dataset.exif is not False}
    if architecture.code:
        config["code"] = record_code(architecture.name)
    if setup.data is not None and setup.class_outputs is None:
        config["label_names"] = setup.data.classes
    elif setup.model.label_names:  # the head counts the classes in an order of its own
        config["label_names"] = list(setup.model.label_names)
    return config


def _options(defence: DefenceSettings) -> DefenceOptions:
    return DefenceOptions.checked(**{key: value for key, value in defence.items() if key != "fill"})


def with_defence(
    config: Config, claims: list[Claim], patch: str | None, masks: int | None, search: CodeSearch
) -> Config:
    """With the best of the certified defences that fits what is asked for, or else with an uncertified one."""
    size = architecture_of(config).size
    asked: Config = ({} if masks is None else {"masks": masks}) | ({} if patch is None else {"patch": patch})

    def as_asked(defence: DefenceSettings) -> DefenceSettings:
        return _options(defence | asked).in_pixels(size).saved() | {"fill": defence["fill"]}

    claims = best_first(claims)
    for claim in claims:
        if asked.keys() <= claim.defence.keys() and as_asked(claim.defence) == claim.defence:
            return with_claim(config, claim)
    defence = as_asked(claims[0].defence if claims else config["defence"])
    config = with_claim(config | {"defence": defence}, None)
    _options(defence).build(size, _unit(config, search))
    return config


def _unit(config: Config, search: CodeSearch) -> MaskUnit:
    if config["defence"]["fill"] != "drop":
        return PIXELS
    architecture = architecture_of(config)
    with building(config, search):
        return dropped_unit(architecture.skeleton(config["num_classes"]), architecture.size)


def describe_defence(config: Config, search: CodeSearch) -> str:
    """The defence in words, and what the sweep found of it, with every condition."""
    options, unit = _options(config["defence"]), _unit(config, search)
    method = options.method(architecture_of(config).size, unit)
    if unit != PIXELS:
        method += ", dropping tokens"
    found = config.get("certificate") or ["The sweep has NOT certified this defence."]
    return "\n".join([f"defended against {options.threat()} with {method}. {found[0]}", *found[1:]])


def architecture_of(config: Config) -> Architecture:
    name, size, args = config["architecture"], config["pretrained_cfg"]["input_size"][1:], dict(config["model_args"])
    windows = args.pop(SAVED_WINDOWS, ())
    return Architecture(name, args, tuple(size), config["norm_eps"], "unknown" if ":" in name else None, *windows)


@contextmanager
def building(config: Config, search: CodeSearch) -> Iterator[None]:
    """Within it, a user's own architecture is made by the very code that the sweep ran. Threads take turns."""
    code = None
    if "code" in config:
        code = SavedCode(config["architecture"], config["code"], search)
    with _BUILDING, code.imported() if code else nullcontext(), torch.random.fork_rng(devices=[]):
        yield


def _vouched_for(config: Config) -> Config:
    """A certificate is dropped if nothing shows that the user's code is still what was certified."""
    if "code" in config or not architecture_of(config).code or config.get("certified_accuracy") is None:
        return config
    warnings.warn(
        f"this model was saved without a record of the code of {config['architecture']}, so it is loaded without its "
        "certificate. Run the sweep again and save the model anew.",
        stacklevel=2,
    )
    return with_claim(config, None)


def _check_probe(model: nn.Module, config: Config) -> None:
    """Refuse a model that does not compute what it did when it was certified. One that needs a GPU is not tried."""
    is_the_same = True
    with suppress(RuntimeError):
        is_the_same = "probe" not in config or gives_probe(model, architecture_of(config).size, config["probe"])
    if not is_the_same:
        raise InputError(
            f"{config['architecture']} now gives other logits than when it was certified, so something that its code "
            "reads has changed, such as a file, a variable or a package. Restore that, or run the sweep with "
            "--redo all and save the model anew."
        )


@dataclass(frozen=True)
class SavedModel:
    """A model from a sweep, ready to use: the classifier, its defence and its preprocessing."""

    model: nn.Module
    """The classifier, in evaluation mode on the CPU."""
    defended: DefendedModel
    """The classifier behind its defence. It takes only inputs of the size that was certified."""
    transform: Callable[[Image.Image], torch.Tensor]
    """From a PIL image to the input [3, H, W] of either."""
    config: Config

    @classmethod
    def from_parts(cls, config: Config, weights: bytes, search: CodeSearch) -> "SavedModel":
        config, architecture = _vouched_for(config), architecture_of(config)
        with building(config, search):
            model = architecture.create(config["num_classes"]).eval()
        model.load_state_dict(safetensors.torch.load(weights))
        _check_probe(model, config)
        preprocess, defence = Preprocess.from_timm(config["pretrained_cfg"]), config["defence"]
        colour = preprocess.fill_value("black" if defence.get("defence") == "smooth" else defence["fill"])
        defended = DefendedModel(model, **defence | {"fill": colour}, drop_tokens=defence["fill"] == "drop")
        defended.image_size = architecture.size
        transform = _Transform(Decoding(**config.get("decoding", {})), preprocess, architecture.size)
        return cls(model, defended.eval(), transform, config)

    @classmethod
    def read(cls, folder: Path, trust_code: bool = False) -> "SavedModel":
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            weights = (folder / WEIGHTS_FILE).read_bytes()
            return cls.from_parts(config, weights, CodeSearch(folder=folder, trust_code=trust_code))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder} is not a folder from masksweep save-model ({error!r}).") from error


class _Transform:
    """From a PIL image to the model's input, as the sweep read its own images."""

    def __init__(self, decoding: Decoding, preprocess: Preprocess, size: Size) -> None:
        self.decoding, self.preprocess, self.to_bytes = decoding, preprocess, preprocess.transform(size)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        try:
            upright = self.decoding.rgb(image)
        except ValueError as error:
            raise InputError(f"cannot read this image: {error}. Convert it to 8 bits a channel.") from error
        return self.preprocess.normalise(self.to_bytes(upright)[None])[0]
