"""Tests of a model's structure that decide which optimisations are safe for it.

An optimisation is used only where the structure proves it correct for every image. Comparing logits cannot prove
that: a clamp that one image never reaches looks the same as no clamp at all.
"""

from collections.abc import Hashable
from functools import partial

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from tasks.models.modes import is_altered

_LIBRARIES = (
    "torch.nn.",
    "timm.",
    "torchvision.",
    "transformers.",
    "tasks.models.windows",
    "tasks.models.vit_heads",
    "tasks.models.transformers_classifier",
)


def _module_name(code: object) -> str:
    return getattr(code, "__module__", None) or ""


def is_observed(model: nn.Module) -> bool:
    """Return whether the model has hooks, or methods that were replaced on an instance.

    A hook or a replaced method can watch or alter any step of the forward pass, so such a model is never optimised.
    """
    global_hooks = module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks
    return bool(global_hooks) or any(map(is_altered, model.modules()))


def is_stock(model: nn.Module) -> bool:
    """Return whether all of the model's code comes from torch, timm, torchvision, transformers or masksweep.

    It must also have no hooks. Such a model can safely be given channels-last inputs, and have its layers swapped for
    faster equivalents.
    """

    def is_known(module: nn.Module) -> bool:
        functions = [value for value in vars(module).values() if callable(value) and not isinstance(value, type)]
        functions = [code.func if isinstance(code, partial) else code for code in functions]
        class_is_known = _module_name(type(module)).startswith(_LIBRARIES)
        return class_is_known and all(
            _module_name(code).startswith(("torch", "timm", "transformers.")) for code in functions
        )

    return not is_observed(model) and all(map(is_known, model.modules()))


def structure_of(model: nn.Module) -> list[Hashable]:
    """Return a fingerprint of the model that changes when a layer, a tensor or a simple attribute is replaced.

    The values of parameters and buffers are left out, so training does not change it.
    """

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
