"""Describes and loads a saved model: a folder with the weights, preprocessing and defence."""

import dataclasses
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
from tasks.core.registry import DEFENCES
from tasks.core.saved_code import CONFIG_FILE, CodeLookup, SavedCode, record_code
from tasks.core.settings import patch_size, pixels
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import DEFENCE_CODE, ZERO_SHOT, CodeRecord, DefenceSettings
from tasks.data.decoding import Decoding
from tasks.data.preprocess import Preprocess
from tasks.data.single_images import decoded
from tasks.defences.base import Defence
from tasks.defences.claims import (
    Claim,
    Preference,
    best_first,
    describe_rule,
    describe_threat,
    kind_of,
    own_settings,
    with_claim,
    with_rule,
)
from tasks.defences.defended_model import DefendedModel
from tasks.models.backends import choose_backend
from tasks.models.backends.base import OWN_KEY
from tasks.models.model import SAVED_WINDOWS, Architecture
from tasks.models.probe import matches_probe
from tasks.models.setup import ModelSetup
from tasks.models.windows import dropped_unit

Config = dict[str, Any]
"""The contents of a saved model's config.json: the keys that timm reads, and masksweep's own."""
WEIGHTS_FILE = "model.safetensors"
_BUILDING = threading.RLock()  # building a model seeds PyTorch's global generator, which all threads share


def model_config(setup: ModelSetup) -> Config:
    """Build a saved model's config.json, with its architecture, preprocessing, class names and a default defence.

    It holds only what is known before the sweep has run, so it states no certified accuracy.
    """
    architecture = setup.model.architecture
    backend = architecture.backend
    args = dict(architecture.args)
    if architecture.windows:
        args[SAVED_WINDOWS] = [architecture.windows, architecture.local_blocks]
    config: Config = {
        "architecture": architecture.name,
        "num_classes": setup.outputs,
        "model_args": backend.saved_args(architecture.name, args, architecture.size),
        "pretrained_cfg": setup.preprocess.to_timm()
        | {"input_size": [3, *setup.size], "num_classes": setup.outputs, "custom_load": False},
        "norm_eps": architecture.norm_eps,
        "defence": {"patch": setup.patch, "masks": 6, "fill": "drop" if architecture.windows else "mean"},
    }
    # A deployed model gets people's own photographs, so it follows EXIF rotations even if its data set had none.
    config["decoding"] = setup.dataset.decoding().model_dump() | {"exif": setup.dataset.exif is not False}
    if backend.is_named_in_ids:
        config["backend"] = backend.name
    if backend.packages:
        config["packages"] = list(backend.packages)
    if backend.runs_users_code:
        config["code"] = record_code(architecture.name)
    if setup.model.zero_shot:
        config[ZERO_SHOT] = dataclasses.asdict(setup.model.zero_shot)
    if setup.data is not None and setup.class_outputs is None:
        config["label_names"] = setup.data.classes
    elif setup.model.label_names:  # the model's head has its own order of the classes
        config["label_names"] = list(setup.model.label_names)
    elif len(names := setup.output_names()) == setup.outputs > 0:  # an ImageNet head, with some of its classes
        config["label_names"] = [names[output] for output in range(setup.outputs)]
    return config


def _defence_of(config: Config, lookup: CodeLookup) -> Defence:
    """Return a saved model's defence. A plug-in's class comes from the very code that the sweep ran."""
    kind = kind_of(config["defence"])
    if DEFENCE_CODE in config:
        cls = SavedCode(f"the defence {kind}", config[DEFENCE_CODE], lookup).saved_class()
    else:
        cls = DEFENCES.find(kind)
    defence: Defence = cls.checked(**own_settings(config["defence"]))
    return defence


def with_defence(
    config: Config, claims: list[Claim], patch: str | None, masks: int | None, lookup: CodeLookup
) -> Config:
    """Return a saved model's config with the best certified defence that has the requested patch and masks.

    If the sweep certified no such defence, the config gets the requested one without a certificate.
    """
    size = architecture_of(config).size
    requested: Config = {key: value for key, value in {"masks": masks, "patch": patch}.items() if value is not None}

    def as_requested(given: DefenceSettings, code: CodeRecord | None) -> DefenceSettings:
        wanted = given | requested
        if code:  # saving runs none of a plug-in's code, so only its patch can be checked
            return wanted | {"patch": pixels(patch_size(wanted["patch"], size))}
        defence = _defence_of({"defence": wanted}, lookup)
        return defence.saved(defence.settled_patch(wanted["patch"], size)) | {"fill": given["fill"]}

    claims = best_first(claims)
    for claim in claims:
        with suppress(InputError):  # the request may not suit this defence, and still suit a later one
            if requested.keys() <= claim.defence.keys() and as_requested(claim.defence, claim.code) == claim.defence:
                return with_claim(config, claim)
    # A cascade's threshold was chosen for its own patch and masks, so it is not carried over to others.
    others = [claim for claim in claims if claim.preference != Preference.CASCADE]
    given, code = (others[0].defence, others[0].code) if others else (config["defence"], None)
    if code and masks is not None:
        raise InputError(f"the sweep has not certified {describe_rule(given)} with --masks {masks}. Leave that out.")
    config = with_claim(with_rule(config, as_requested(given, code), code), None)
    if not code:  # refuse a defence that cannot work
        _defence_of(config, lookup).build(config["defence"]["patch"], size, _mask_unit(config, lookup))
    return config


def _mask_unit(config: Config, lookup: CodeLookup) -> MaskUnit:
    """Return what a saved model's masks are made of: pixels, or the tokens or windows that it drops."""
    if config["defence"]["fill"] != "drop":
        return PIXELS
    architecture = architecture_of(config)
    with building(config, lookup):
        return dropped_unit(architecture.skeleton(config["num_classes"]), architecture.size)


def describe_defence(config: Config, lookup: CodeLookup) -> str:
    """Describe a saved model's defence in words, with its certified accuracy and the conditions of that figure."""
    saved = config["defence"]
    unit = _mask_unit(config, lookup)
    if DEFENCE_CODE in config:
        method = describe_rule(saved)
    else:
        method = _defence_of(config, lookup).describe(saved["patch"], architecture_of(config).size, unit)
    if unit != PIXELS:
        method += ", dropping tokens"
    finding, *conditions = config.get("certificate") or ["The sweep has NOT certified this defence."]
    return "\n".join([f"defended against {describe_threat(saved)} with {method}. {finding}", *conditions])


def architecture_of(config: Config) -> Architecture:
    """Return the architecture that a saved model's config describes."""
    name = config["architecture"]
    size = tuple(config["pretrained_cfg"]["input_size"][1:])
    args = dict(config["model_args"])
    windows, local_blocks = args.pop(SAVED_WINDOWS, (None, None))
    backend, _ = choose_backend(name, config)
    return Architecture(name, args, size, config["norm_eps"], None, windows, local_blocks, backend.name)


@contextmanager
def building(config: Config, lookup: CodeLookup) -> Iterator[None]:
    """Provide a context in which to build a saved model, one thread at a time.

    Inside it, a user's own architecture is imported from the very code that the sweep ran. PyTorch's random state is
    restored afterwards.
    """
    code = None
    if "code" in config:
        code = SavedCode(config["architecture"], config["code"], lookup)
    with _BUILDING, code.imported() if code else nullcontext(), torch.random.fork_rng(devices=[]):
        yield


def _without_unverifiable_certificate(config: Config) -> Config:
    """Drop the certificate, with a warning, if the model is the user's own code and that code was not recorded."""
    if (
        "code" in config
        or not architecture_of(config).backend.runs_users_code
        or config.get("certified_accuracy") is None
    ):
        return config
    warnings.warn(
        f"this model was saved without a record of the code of {config['architecture']}, so it is loaded without its "
        "certificate. Run the sweep again and save the model anew.",
        stacklevel=2,
    )
    return with_claim(config, None)


def _check_probe(model: nn.Module, config: Config) -> None:
    """Refuse a model whose logits for a fixed image differ from those that it gave when it was certified."""
    is_the_same = True
    with suppress(RuntimeError):  # a model that runs only on a GPU cannot be checked here
        is_the_same = "probe" not in config or matches_probe(model, architecture_of(config).size, config["probe"])
    if not is_the_same:
        raise InputError(
            f"{config['architecture']} now gives other logits than when it was certified, so something that its code "
            "reads has changed, such as a file, a variable or a package. Restore that, or run the sweep with "
            "--redo all and save the model anew."
        )


@dataclass(frozen=True)
class SavedModel:
    """A model from a sweep, ready to use, as `masksweep.load_model` returns it.

    Attributes:
        model: The classifier, in evaluation mode on the CPU. It maps images [N, 3, H, W] to logits.
        defended: The classifier behind its defence. It takes only inputs of the size that was certified.
        transform: Turns a PIL image into the input [3, H, W] of `model` or `defended`.
        config: The contents of config.json, such as `defence`, `certified_accuracy` and `label_names`.
    """

    model: nn.Module
    defended: DefendedModel
    transform: Callable[[Image.Image], torch.Tensor]
    config: Config

    def transform_file(self, content: bytes) -> torch.Tensor:
        """Turn the bytes of an image file, such as a JPEG or a PNG, into the input [3, H, W] of the model.

        Raises:
            InputError: The file cannot be read, or this model would see it as blank or black.
        """
        return self.transform(decoded(content, Decoding(**self.config.get("decoding", {}))))

    @classmethod
    def from_parts(cls, config: Config, weights: bytes, lookup: CodeLookup) -> "SavedModel":
        """Build a saved model from its config and weights. Most callers want `masksweep.load_model` instead.

        Args:
            config: The contents of config.json.
            weights: The contents of model.safetensors.
            lookup: Where to look for the code of a plug-in defence, or of a model from `arch: module:function`.

        Raises:
            InputError: The model's own code is missing, or has changed since it was certified.
        """
        config = _without_unverifiable_certificate(config)
        architecture = architecture_of(config)
        with building(config, lookup):
            model = architecture.create(config["num_classes"]).eval()
        model.load_state_dict(safetensors.torch.load(weights))
        _check_probe(model, config)
        preprocess = Preprocess.from_timm(config["pretrained_cfg"])
        defence = _defence_of(config, lookup)
        fill = config["defence"]["fill"]
        colour = preprocess.fill_value(defence.colour(fill))
        patch = config["defence"]["patch"]
        defended = DefendedModel(model, patch, fill=colour, drop_tokens=fill == "drop", defence=defence)
        defended.image_size = architecture.size
        transform = _Transform(Decoding(**config.get("decoding", {})), preprocess, architecture.size)
        return cls(model, defended.eval(), transform, config)

    @classmethod
    def read(cls, folder: Path, trust_code: bool = False) -> "SavedModel":
        """Load a model from a folder that `masksweep save-model` wrote.

        Args:
            folder: The folder with config.json and model.safetensors.
            trust_code: Whether to run the copy of the user's model or defence in the folder, if no unchanged original
                is found. That code runs as you.

        Raises:
            InputError: The folder is not a saved model, or the model's own code is missing or has changed.
        """
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            if "transformers_version" in config:
                raise InputError(
                    f"transformers has saved {folder}, so no certificate is known to hold for its weights. Give it as "
                    "a model's arch: in a sweep, and save that."
                )
            config = config.get(OWN_KEY, config)
            weights = (folder / WEIGHTS_FILE).read_bytes()
            return cls.from_parts(config, weights, CodeLookup(folder=folder, trust_code=trust_code))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder} is not a folder from masksweep save-model ({error!r}).") from error


class _Transform:
    """Turns a PIL image into the model's input [3, H, W], in the way that the sweep read its own images."""

    def __init__(self, decoding: Decoding, preprocess: Preprocess, size: Size) -> None:
        self.decoding = decoding
        self.preprocess = preprocess
        self.to_bytes = preprocess.transform(size)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        try:
            upright = self.decoding.rgb(image)
        except ValueError as error:
            raise InputError(f"cannot read this image: {error}. Convert it to 8 bits per channel.") from error
        return self.preprocess.normalise(self.to_bytes(upright)[None])[0]
