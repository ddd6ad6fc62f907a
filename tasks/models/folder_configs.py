"""Reads the config files in a model's folder or repository, and translates them into timm's current layout."""

from typing import Any

from timm.layers import to_2tuple

from tasks.core.errors import InputError
from tasks.models import clip_layout, transformers_layout
from tasks.models.backends.base import OWN_KEY, Config
from tasks.models.backends.transformers_export import PROCESSOR_FILE
from tasks.models.backends.transformers_models import TransformersBackend, classifier_name
from tasks.models.image_processors import describe_processor
from tasks.models.transformers_library import config_object, plain_settings
from tasks.models.weights import Origin

UNUSABLE = "unusable_preprocessing"
"""The key for the settings of `Preprocess` that the files do not state in a usable form, each with the reason."""
NOTES = "notes_on_files"
"""The key for what `plan` should tell the user about the files."""
_ABOUT_WEIGHTS = ("label_names", "pretrained_cfg", "defence", UNUSABLE, NOTES)
"""The keys that describe how the weights were trained, and not the architecture."""


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _processor_settings(folders: list[Origin], download: bool) -> dict[str, Any]:
    """Read the settings of an image processor, which a processor for images and text keeps inside its own file."""
    for folder in folders:
        own = folder.config(PROCESSOR_FILE, download)
        if settings := own or folder.config("processor_config.json", download).get("image_processor"):
            return dict(settings)
    return {}


def _with_processor(described: Config, config: dict[str, Any], processor: dict[str, Any], where: str) -> Config:
    """Add a transformers image processor's preprocessing to a model's description."""
    stated = describe_processor(processor, config, where) if processor else {}
    unusable = {}
    if not processor:
        unusable = dict.fromkeys(("mean", "std"), f"{where} has no {PROCESSOR_FILE}. Save its image processor there.")
    elif "input_size" not in stated:
        cause = f"the image processor of {where} does not give images of one size by a resize and a central crop."
        unusable = dict.fromkeys(("resize", "crop"), cause)
    defaults = {"mean": 0.5, "std": 0.5, "crop_pct": 1.0, "resizer": "transformers"}
    return described | {"pretrained_cfg": defaults | described["pretrained_cfg"] | stated, UNUSABLE: unusable}


def _describe_classifier(config: dict[str, Any], where: str) -> Config:
    """Describe a model that runs with transformers' own class, whose settings are then the architecture's `args`."""
    name = classifier_name(config, where)
    settings = {key: value for key, value in plain_settings(config).items() if key != OWN_KEY}
    whole = config_object(settings)
    size = getattr(getattr(whole, "vision_config", whole), "image_size", None) or 224
    return {
        "architecture": name,
        "backend": TransformersBackend.name,
        "model_args": settings,
        "label_names": transformers_layout.label_names(config),
        "pretrained_cfg": {"input_size": [3, *to_2tuple(size)]},
    }


def read_folder_config(folders: list[Origin], download: bool, zero_shot: bool = False) -> Config:
    """Describe a model from its config files, or return {} if it has none.

    Each file comes from the first of `folders` that has it. `zero_shot` asks for a CLIP's or SigLIP's vision tower.
    """
    where = str(folders[0])
    written = next(filter(None, (folder.config("config.json", download) for folder in folders)), {})
    if "transformers_version" not in written:  # else transformers has saved the model again, and masksweep's is stale
        written = written.get(OWN_KEY, written)
    config = _without_nulls(written)
    if zero_shot or ("model_type" in config and "architecture" not in config):
        try:
            if zero_shot:
                described = clip_layout.describe(written, where)
            elif transformers_layout.can_convert(config):
                processor = _without_nulls(_processor_settings(folders, download))
                note = f"{where} has no image processor, so the default preprocessing is timm's for this architecture"
                return transformers_layout.describe(config, processor) | {NOTES: [] if processor else [note]}
            else:
                described = _describe_classifier(written, where)
        except InputError:
            raise
        except Exception as error:  # transformers checks a configuration with errors of many types
            raise InputError(f"{where}'s config files are not as transformers writes them ({error!r}).") from error
        return _with_processor(described, config, _processor_settings(folders, download), where)
    if "architecture" in config and "pretrained_cfg" not in config:  # timm's older layout, which has no nesting
        config |= {"pretrained_cfg": dict(config), "label_names": config.get("label_names") or config.get("labels")}
    names = config.get("label_names") or config.get("pretrained_cfg", {}).get("label_names") or config.get("id2label")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if names:
        config["label_names"] = names
    return config


def with_weights_own_settings(architecture: Config, beside_weights: Config) -> Config:
    """Return an architecture's config with the class names and preprocessing of the config beside other weights."""
    if "architecture" in beside_weights:
        architecture = {key: value for key, value in architecture.items() if key not in _ABOUT_WEIGHTS}
    return architecture | {key: beside_weights[key] for key in _ABOUT_WEIGHTS if key in beside_weights}
