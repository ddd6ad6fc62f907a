"""What a model's structure allows. A trick is used only where this proves it right for every image.

Comparing logits cannot: a clamp that one image never reaches looks the same as no clamp at all.
"""

from collections.abc import Hashable
from functools import partial

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from tasks.models.modes import is_altered

_LIBRARIES = ("torch.nn.", "timm.", "torchvision.", "tasks.models.windows")


def is_observed(model: nn.Module) -> bool:
    """Hooks, and methods replaced on one instance, may count or change anything. Such a model runs as it is."""
    everywhere = module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks
    return bool(everywhere) or any(map(is_altered, model.modules()))


def is_stock(model: nn.Module) -> bool:
    """All its code is a known library's or ours, which minds neither the layout nor an equal layer's class."""

    def is_known(module: nn.Module) -> bool:
        functions = [value for value in vars(module).values() if callable(value) and not isinstance(value, type)]
        functions = [code.func if isinstance(code, partial) else code for code in functions]
        homes = [getattr(code, "__module__", None) or "" for code in (type(module), *functions)]
        return homes[0].startswith(_LIBRARIES) and all(home.startswith(("torch", "timm")) for home in homes[1:])

    return not is_observed(model) and all(map(is_known, model.modules()))


def structure_of(model: nn.Module) -> list[Hashable]:
    """Changes when a layer, a tensor or a plain setting is replaced. Parameters' and buffers' values are left out."""

    def stamp(value: object, depth: int = 4) -> Hashable:
        if isinstance(value, torch.Tensor):
            return id(value), value.is_inference() or value._version
        if isinstance(value, dict) and depth:
            return tuple(
                (key, id(item) if isinstance(item, torch.Tensor) else stamp(item, depth - 1))
                for key, item in value.items()
            )
        if isinstance(value, list | tuple) and depth:
            return tuple(stamp(item, depth - 1) for item in value)
        return repr(value) if isinstance(value, bool | int | float | str | None) else id(value)

    return [
        (type(module), *((name, stamp(value)) for name, value in vars(module).items() if name != "training"))
        for module in model.modules()
    ]
