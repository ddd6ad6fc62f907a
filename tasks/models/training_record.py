"""Reads what a checkpoint records about its own training: script options, the input size and class names."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import timm

from tasks.core.sizes import Size
from tasks.core.text import read_text

_SIZE_KEYS = ("img_size", "image_size")
_NAME_KEYS = ("class_to_idx", "label2id", "idx_to_class", "id2label", "class_names", "classes", "label_names")


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, argparse.Namespace):
        return vars(value)
    return dict(value) if isinstance(value, Mapping) else {}


def _as_size(value: object) -> Size | None:
    """Parse an image size given as one side, [H, W] or [C, H, W]. Return None if it is not a plausible size."""
    sides: list[Any] = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) in (2, 3) and all(type(side) is int for side in sides) and min(sides[-2:]) > 3:
        return sides[-2], sides[-1]
    return None


def names_in_order(value: object) -> tuple[str, ...]:
    """Return class names in the order of the model's outputs, from a list, {name: output} or {output: name}.

    The result is empty if `value` has none of these forms.
    """
    if isinstance(value, Mapping):
        if all(isinstance(place, int | np.integer) for place in value.values()):
            value = {place: name for name, place in value.items()}
        by_place = {str(place): name for place, name in value.items()}
        value = [by_place.get(str(place)) for place in range(len(by_place))]
    if isinstance(value, list | tuple | np.ndarray) and np.iterable(value):
        return tuple(map(str, value)) if all(isinstance(name, str) for name in value) else ()
    return ()


@dataclass(frozen=True)
class TrainingRecord:
    """The metadata that a training script saved in a checkpoint beside the weights."""

    entries: Mapping[Any, Any] = field(default_factory=dict)
    """The checkpoint's outermost dict."""

    @property
    def options(self) -> dict[str, Any]:
        """The training script's command-line options."""
        return _as_dict(self.entries.get("args"))

    @property
    def _merged_entries(self) -> dict[str, Any]:
        """All of a checkpoint's metadata in one dict.

        Where keys clash, command-line options win over Lightning's hyperparameters, which win over the checkpoint's
        top-level entries.
        """
        return dict(self.entries) | _as_dict(self.entries.get("hyper_parameters")) | self.options

    @property
    def timm_model(self) -> str | None:
        """The model's name, if timm's train.py wrote the checkpoint."""
        name = self.options.get("model")
        is_timms = isinstance(name, str) and "version" in self.entries and self.entries.get("arch") == name
        return name if is_timms else None

    @property
    def sorts_naturally(self) -> bool:
        """Whether timm's own folder reader numbered the classes. It ignores case, and sorts "2" before "10"."""
        uses_folder_reader = "/" not in str(self.options.get("dataset"))  # timm's others have names like torch/folder
        return bool(self.timm_model) and uses_folder_reader and not self.class_map

    @property
    def class_map(self) -> str | None:
        """The file of class names that timm's train.py was given."""
        name = self.options.get("class_map")
        return name if isinstance(name, str) and name else None

    @property
    def size(self) -> Size | None:
        """The (height, width) of the input that the model was trained for, if the checkpoint records it."""
        options = self.options
        # In other scripts than those built on timm, a lone number under input_size often counts features.
        is_an_image = isinstance(options.get("input_size"), list | tuple) or timm.is_model(str(options.get("model")))
        stated = [options.get("input_size") if is_an_image else None, options.get("val_crop_size")]
        stated += [self._merged_entries.get(key) for key in _SIZE_KEYS]
        stated.append(_as_dict(options.get("model_kwargs")).get("img_size"))
        return next(filter(None, map(_as_size, stated)), None)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The preprocessing that the training options state, under timm's names and not yet validated."""
        options = self.options
        # A mean or std is saved as a list. A lone number is some other option, such as the strength of noise.
        kinds: dict[str, Any] = {"mean": list | tuple, "std": list | tuple, "crop_pct": str | int | float}
        kinds |= {"crop_mode": str, "interpolation": str}
        stated = {key: options[key] for key, kind in kinds.items() if isinstance(options.get(key), kind)}
        cropped = options.get("val_crop_size")  # these two are options of torchvision's train.py
        resized = options.get("val_resize_size")
        if isinstance(cropped, int) and isinstance(resized, int) and resized:
            stated["crop_pct"] = cropped / resized
        return {key: value for key, value in stated.items() if value}

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """The architecture's arguments from timm's --model-kwargs, without the size, class count and dropout rates.

        A sweep sets those three by itself.
        """
        given = _as_dict(self.options.get("model_kwargs")) if self.timm_model else {}
        left_out = ("img_size", "num_classes")
        return {key: value for key, value in given.items() if key not in left_out and "drop" not in key}

    @property
    def layer_options(self) -> dict[str, Any]:
        """The options of timm's train.py that change the forward pass but no weight, as arguments for the model."""
        options = self.options if self.timm_model else {}
        eps = options.get("bn_eps") or (1e-3 if options.get("bn_tf") else None)
        return {key: value for key, value in (("global_pool", options.get("gp")), ("bn_eps", eps)) if value}

    def class_names(self, outputs: int, folders: list[Path]) -> tuple[str, ...]:
        """Return the class names that the checkpoint records for a head with this many outputs, or an empty tuple.

        If the checkpoint only refers to a text file of names (timm's --class-map), that file is looked for in
        `folders`.
        """
        found = [names_in_order(self._merged_entries.get(key)) for key in _NAME_KEYS]
        if self.class_map and self.class_map.lower().endswith(".txt"):
            names = self.class_map, PureWindowsPath(self.class_map).name  # this splits at both kinds of slash
            paths = [folder / name for folder in folders for name in names if (folder / name).is_file()]
            found += [tuple(line.strip() for line in read_text(path).rstrip().splitlines()) for path in paths[:1]]
        return next((names for names in found if len(names) == outputs), ())
