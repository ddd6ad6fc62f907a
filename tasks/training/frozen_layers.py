"""The `freeze` setting, which keeps some of a model's modules from learning."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.errors import InputError, suggest


def checked_freeze(value: Any) -> str:
    """Validate the `freeze` setting, and return it with its comma-separated module names sorted and without repeats.

    Two spellings of the same setting then count as the same training.
    """
    names = sorted({name.strip() for name in value.split(",")}) if isinstance(value, str) else [""]
    if "" in names:
        raise ValueError("write none, backbone, or modules joined by commas, like 'patch_embed,blocks.0'.")
    text = ",".join(names)
    return text.lower() if text.lower() in ("none", "backbone") else text


def _backbone_modules(model: Any) -> list[nn.Module]:
    """Return all of a model's modules except those of its classification head."""
    if not hasattr(model, "get_classifier"):
        raise InputError("freeze: backbone needs the model's get_classifier(). Name the modules to freeze instead.")
    heads = model.get_classifier()
    kept = {part for head in (heads if isinstance(heads, tuple) else [heads]) for part in head.modules()}
    return [module for module in model.modules() if module not in kept]


def _modules_named(model: nn.Module, names: list[str]) -> list[nn.Module]:
    """Return the modules with these dotted names, and all the modules inside them."""
    modules = {name: module for name, module in model.named_modules() if name}
    for name in names:
        if name not in modules:
            outermost = [other for other in modules if other.count(".") <= name.count(".")]
            raise InputError(f"freeze: the model has no module '{name}'. {suggest(name, ['backbone', *outermost])}")
    return [part for name in names for part in modules[name].modules()]


def freeze(model: nn.Module, setting: str) -> list[nn.Module]:
    """Turn off gradients for the modules that the `freeze` setting names, and return the batch norm layers among them.

    The caller must keep those layers in evaluation mode, so that their statistics stay frozen too.
    """
    if setting == "none":
        return []
    frozen = _backbone_modules(model) if setting == "backbone" else _modules_named(model, setting.split(","))
    for module in frozen:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"freeze: {setting} leaves nothing to train. Freeze less, or use the strategy pretrained.")
    return [module for module in frozen if isinstance(module, _BatchNorm)]
