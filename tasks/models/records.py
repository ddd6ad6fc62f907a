"""What a checkpoint records of its own training, beside the weights: options, the input's size and class names."""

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
    """From a side, [H, W] or [C, H, W]."""
    sides: list[Any] = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) in (2, 3) and all(type(side) is int for side in sides) and min(sides[-2:]) > 3:
        return sides[-2], sides[-1]
    return None


def names_in_order(value: object) -> tuple[str, ...]:
    """Class names by output, from a list, {name: output} or {output: name}. Empty if it is none of these."""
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
    """The entries of a checkpoint's outermost dict, read for what they say about the model."""

    entries: Mapping[Any, Any] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        """The training script's command-line options."""
        return _as_dict(self.entries.get("args"))

    @property
    def _everything(self) -> dict[str, Any]:
        """The options, Lightning's hyperparameters and the outermost entries, in that order of trust."""
        return dict(self.entries) | _as_dict(self.entries.get("hyper_parameters")) | self.options

    @property
    def timm_model(self) -> str | None:
        """The model's name, if timm's train.py wrote the checkpoint."""
        name = self.options.get("model")
        is_timms = isinstance(name, str) and "version" in self.entries and self.entries.get("arch") == name
        return name if is_timms else None

    @property
    def sorts_naturally(self) -> bool:
        """Whether timm's own folder reader numbered the classes. Its other readers have names like torch/folder."""
        return bool(self.timm_model) and "/" not in str(self.options.get("dataset")) and not self.class_map

    @property
    def class_map(self) -> str | None:
        """The file of class names that timm's train.py was given."""
        name = self.options.get("class_map")
        return name if isinstance(name, str) and name else None

    @property
    def size(self) -> Size | None:
        """The size of the input that the model was trained for."""
        options = self.options
        # In other scripts than those built on timm, a lone number under input_size often counts features.
        is_an_image = isinstance(options.get("input_size"), list | tuple) or timm.is_model(str(options.get("model")))
        stated = [options.get("input_size") if is_an_image else None, options.get("val_crop_size")]
        stated += [self._everything.get(key) for key in _SIZE_KEYS]
        stated.append(_as_dict(options.get("model_kwargs")).get("img_size"))
        return next(filter(None, map(_as_size, stated)), None)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """Those of mean, std, crop_pct, crop_mode and interpolation that the options state, not yet validated."""
        options = self.options
        # A mean or std is saved as a list. A lone number is some other option, such as the strength of noise.
        kinds: dict[str, Any] = {"mean": list | tuple, "std": list | tuple, "crop_pct": str | int | float}
        kinds |= {"crop_mode": str, "interpolation": str}
        stated = {key: options[key] for key, kind in kinds.items() if isinstance(options.get(key), kind)}
        cropped, resized = options.get("val_crop_size"), options.get("val_resize_size")  # torchvision's train.py
        if isinstance(cropped, int) and isinstance(resized, int) and resized:
            stated["crop_pct"] = cropped / resized
        return {key: value for key, value in stated.items() if value}

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """timm's --model-kwargs, without the size, the head and the dropout rates, which a sweep sets by itself."""
        given = _as_dict(self.options.get("model_kwargs")) if self.timm_model else {}
        left_out = ("img_size", "num_classes")
        return {key: value for key, value in given.items() if key not in left_out and "drop" not in key}

    @property
    def layer_options(self) -> dict[str, Any]:
        """timm's own options that change the forward pass but show in no weight, as the architecture's arguments."""
        options = self.options if self.timm_model else {}
        eps = options.get("bn_eps") or (1e-3 if options.get("bn_tf") else None)
        return {key: value for key, value in (("global_pool", options.get("gp")), ("bn_eps", eps)) if value}

    def class_names(self, outputs: int, folders: list[Path]) -> tuple[str, ...]:
        """The names of the head's outputs, or none. timm's class map is looked for in `folders`."""
        found = [names_in_order(self._everything.get(key)) for key in _NAME_KEYS]
        if self.class_map and self.class_map.lower().endswith(".txt"):
            names = self.class_map, PureWindowsPath(self.class_map).name  # that class knows both kinds of slash
            paths = [folder / name for folder in folders for name in names if (folder / name).is_file()]
            found += [tuple(line.strip() for line in read_text(path).rstrip().splitlines()) for path in paths[:1]]
        return next((names for names in found if len(names) == outputs), ())
