"""Applies the training settings that a checkpoint records (layer options, class names, preprocessing) to a model.

Where sources disagree, the sweep file comes first, then a config.json beside the weights, then the checkpoint, and last
timm's defaults.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from pydantic import ValidationError
from timm.models import split_model_name_tag

from tasks.core.errors import InputError
from tasks.data.preprocess import Preprocess
from tasks.models import heads
from tasks.models.checkpoints import Checkpoint
from tasks.models.model import Architecture, ModelInfo
from tasks.models.training_record import TrainingRecord

IMAGENET_CLASSES = 1000
_PREPROCESS_KEYS = {  # timm's name for each setting of `Preprocess`
    "mean": "mean",
    "std": "std",
    "crop_pct": "crop",
    "crop_mode": "resize",
    "interpolation": "interpolation",
}


def _layer_summary(architecture: Architecture) -> str:
    """Describe an architecture's layers and their settings as text, which is equal for equivalent architectures."""
    layers = [
        (type(layer), layer.extra_repr(), {k: v for k, v in vars(layer).items() if isinstance(v, int | float | str)})
        for layer in architecture.skeleton(7).modules()
    ]
    return re.sub("0x[0-9a-f]+", "", repr(layers))


def _has_grey_stem(saved: Checkpoint, stem: object) -> bool:
    """Return whether the checkpoint's first convolution, which is named `stem`, takes one input channel."""
    keys = [key for key in saved.tensors if f".{key}".endswith(f".{stem}.weight")]
    if not keys:
        return False
    kernel = saved.tensors[min(keys, key=len)]  # other layers' names may end in the same way, but are longer
    return kernel.ndim == 4 and kernel.shape[1] == 1


def with_recorded_options(architecture: Architecture, saved: Checkpoint, stem: object, where: str) -> Architecture:
    """Return a timm architecture with the arguments added that the checkpoint's weights were trained with.

    `stem` names the model's first layer, and `where` names the checkpoint in error messages. An option that only
    repeats the architecture's default is left out, so that it does not change the ids of stored results.
    """

    def with_args(args: dict[str, Any]) -> Architecture:
        return replace(architecture, args=args | architecture.args)

    def changes_layers(other: Architecture) -> bool:
        return _layer_summary(other) != _layer_summary(architecture)

    architecture = with_args(saved.record.model_kwargs)
    if _has_grey_stem(saved, stem):
        architecture = with_args({"in_chans": 1})
    for key, value in saved.record.layer_options.items():
        if key not in architecture.args and changes_layers(with_args({key: value})):
            architecture = with_args({key: value})
    recorded = split_model_name_tag(saved.record.timm_model or architecture.name)[0]
    names_another_model = recorded != architecture.name and timm.is_model(recorded)
    if names_another_model and changes_layers(replace(architecture, name=recorded)):
        raise InputError(
            f"{where} was trained as {recorded}, whose layers are not those of {architecture.name}. Write arch: "
            f"{saved.record.timm_model}."
        )
    return architecture


def with_recorded_classes(info: ModelInfo, record: TrainingRecord, folders: list[Path]) -> ModelInfo:
    """Return `info` with the class names that the checkpoint records, unless a config.json has already named them.

    A file of class names that the checkpoint refers to is looked for in `folders`.
    """
    if heads.head_class_names(info) or not info.outputs:
        return info
    names = record.class_names(info.outputs, folders)
    if names:
        return replace(info, label_names=names, names_are_inferred=True)
    return replace(info, sorts_naturally=record.sorts_naturally, missing_class_map=record.class_map)


def _has_own_crop(info: ModelInfo, record: TrainingRecord, folder_config: dict[str, Any]) -> bool:
    """Return whether the weights come with a centre-crop ratio that was chosen for their own training data.

    The ratio of an ImageNet model, or of one without a head, does not count. It was meant for large photographs, and
    does not suit small images.
    """
    if "defence" in folder_config:  # masksweep saved them
        return True
    if info.preprocess and info.preprocess.resizer == "transformers":  # its processor treats all images alike
        return True
    is_recorded = record.timm_model or "crop_pct" in record.preprocessing | folder_config.get("pretrained_cfg", {})
    return bool(is_recorded) and 0 < (info.outputs or 0) < IMAGENET_CLASSES


def with_recorded_preprocessing(
    info: ModelInfo, record: TrainingRecord, folder_config: dict[str, Any], wrapper_statistics: dict[str, list[float]]
) -> ModelInfo:
    """Return `info` with the preprocessing that the checkpoint's training options state.

    An option is ignored if `folder_config`, the config.json beside the weights, also sets it. If the checkpoint has an
    input normalisation layer in front of the model, `wrapper_statistics` are that layer's mean and std, and they
    override both.
    """
    configured = folder_config.get("pretrained_cfg", {})
    stated = {key: value for key, value in record.preprocessing.items() if key not in configured} | wrapper_statistics
    values = {}
    unusable = dict(info.unusable_preprocessing)
    notes = list(info.notes)
    for timm_key, value in stated.items():
        key = _PREPROCESS_KEYS[timm_key]
        try:
            validated = Preprocess.model_validate({key: "short_side" if value == "center" else value})
            values[key] = getattr(validated, key)
        except ValidationError as error:
            cause = Preprocess.explain(error.errors()[0])
            if key == "interpolation":  # such as "random", which means that the model was trained with every kind
                notes.append(f"the interpolation that {info.origin} states, {value}, is replaced by the default")
            else:
                unusable[key] = f"the {timm_key} that {info.origin} states, {value}, cannot be used: {cause}"
    preprocess = info.preprocess
    if preprocess is not None or {"mean", "std"} <= values.keys():
        preprocess = (preprocess or Preprocess()).model_copy(update=values)
    if preprocess != info.preprocess:
        notes.append(f"taken from the checkpoint: {', '.join(values)}")
    return replace(
        info,
        preprocess=preprocess,
        notes=tuple(notes),
        wrapper_statistics=wrapper_statistics,
        unusable_preprocessing=unusable,
        has_own_crop=_has_own_crop(info, record, folder_config),
    )
