"""Applies what a checkpoint records of its training to the model that is built for it.

The sweep file comes first, then a config.json beside the weights, then the checkpoint, and last timm's defaults.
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
from tasks.models.records import TrainingRecord

IMAGENET_CLASSES = 1000
_OUR_NAMES = {"mean": "mean", "std": "std", "crop_pct": "crop", "crop_mode": "resize", "interpolation": "interpolation"}


def _outline(architecture: Architecture) -> str:
    """The model's layers with their settings, as text that is equal for two ways of asking for the same model."""
    layers = [
        (type(layer), layer.extra_repr(), {k: v for k, v in vars(layer).items() if isinstance(v, int | float | str)})
        for layer in architecture.skeleton(7).modules()
    ]
    return re.sub("0x[0-9a-f]+", "", repr(layers))


def with_recorded_options(architecture: Architecture, saved: Checkpoint, stem: object, where: str) -> Architecture:
    """A timm architecture with the arguments that its weights were trained with. `stem` names its first layer.

    An option that only repeats the architecture's default is left out, so that it does not change the steps' ids.
    """

    def with_args(args: dict[str, Any]) -> Architecture:
        return replace(architecture, args=args | architecture.args)

    architecture = with_args(saved.record.model_kwargs)
    # Other layers' names may end in the same way, but are longer.
    stems = sorted((key for key in saved.tensors if f".{key}".endswith(f".{stem}.weight")), key=len)
    if stems and saved.tensors[stems[0]].ndim == 4 and saved.tensors[stems[0]].shape[1] == 1:
        architecture = with_args({"in_chans": 1})
    for key, value in saved.record.layer_options.items():
        if key not in architecture.args and _outline(with_args({key: value})) != _outline(architecture):
            architecture = with_args({key: value})
    recorded = split_model_name_tag(saved.record.timm_model or architecture.name)[0]
    is_another = recorded != architecture.name and timm.is_model(recorded)
    if is_another and _outline(replace(architecture, name=recorded)) != _outline(architecture):
        raise InputError(
            f"{where} was trained as {recorded}, whose layers are not those of {architecture.name}. Write arch: "
            f"{saved.record.timm_model}."
        )
    return architecture


def with_recorded_classes(info: ModelInfo, record: TrainingRecord, folders: list[Path]) -> ModelInfo:
    """With what the checkpoint says of its head's classes, unless a config.json names them."""
    if heads.telling_names(info) or not info.outputs:
        return info
    if names := record.class_names(info.outputs, folders):
        return replace(info, label_names=names, names_are_inferred=True)
    return replace(info, sorts_naturally=record.sorts_naturally, missing_class_map=record.class_map)


def _has_own_crop(info: ModelInfo, record: TrainingRecord, described: dict[str, Any]) -> bool:
    """Whether the weights say how their own training cropped its images.

    For ImageNet's classes, or with no head, that was a crop of large photographs, and says nothing of small images.
    """
    if "defence" in described:  # masksweep saved them
        return True
    is_recorded = record.timm_model or "crop_pct" in record.preprocessing | described.get("pretrained_cfg", {})
    return bool(is_recorded) and 0 < (info.outputs or 0) < IMAGENET_CLASSES


def with_recorded_preprocessing(
    info: ModelInfo, record: TrainingRecord, described: dict[str, Any], wrapper: dict[str, list[float]]
) -> ModelInfo:
    """With the preprocessing that the checkpoint's options state, or its normalising `wrapper` holds."""
    configured = described.get("pretrained_cfg", {})
    stated = {key: value for key, value in record.preprocessing.items() if key not in configured} | wrapper
    values, unusable, notes = {}, {}, list(info.notes)
    for theirs, value in stated.items():
        ours = _OUR_NAMES[theirs]
        try:
            values[ours] = getattr(
                Preprocess.model_validate({ours: "short_side" if value == "center" else value}), ours
            )
        except ValidationError as error:
            cause = Preprocess.explain(error.errors()[0])
            if ours == "interpolation":  # such as random, which says that the model has seen them all
                notes.append(f"the interpolation that {info.origin} states, {value}, is replaced by the default")
            else:
                unusable[ours] = f"the {theirs} that {info.origin} states, {value}, cannot be used: {cause}"
    preprocess = info.preprocess
    if preprocess is not None or {"mean", "std"} <= values.keys():
        preprocess = (preprocess or Preprocess()).model_copy(update=values)
    if preprocess != info.preprocess:
        notes.append(f"taken from the checkpoint: {', '.join(values)}")
    return replace(
        info,
        preprocess=preprocess,
        notes=tuple(notes),
        wrapper_statistics=wrapper,
        unusable_preprocessing=unusable,
        has_own_crop=_has_own_crop(info, record, described),
    )
