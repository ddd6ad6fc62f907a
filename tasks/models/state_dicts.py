"""Converts a checkpoint's tensors into a state dict for a given model, and reports where they do not fit."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from timm.models import ResNet
from torch import nn

from tasks.core.errors import InputError, some
from tasks.models.checkpoints import State, names_an_ema
from tasks.models.weights import unsupported_format_message

Convert = Callable[[State], State]
"""Renames and resizes a checkpoint's tensors for a model, as its back end does."""
_NORMALISATION_KEY = re.compile(r"(?:.*\.)?(?:new_)?(?:(?P<mean>mean|mu)|(?P<std>std|sigma))")
_TRAINING_ONLY_KEY = re.compile(r"\w*(loss|criterion|metric|acc)\w*\.|(.*\.)?n_averaged$|(initted|step)$")


@dataclass(frozen=True)
class MatchedWeights:
    """A checkpoint's tensors under the names that a model expects, and any EMA key or normalisation found with them."""

    state: State
    as_saved: State
    """The model's tensors as the file has them, before any renaming or resizing."""
    ema_under: str | None = None
    """The key prefix of the file's EMA (moving average) weights, if it has any."""
    normalisation: dict[str, list[float]] = field(default_factory=dict)
    """The mean and std of a wrapper that normalised the model's input."""


def _model_prefixes(state: State, model_keys: list[str]) -> list[str]:
    """Return the prefixes, such as `backbone.`, under which a checkpoint holds more than half of a model's keys.

    Only those with the most matches are returned. If there is none, as when the layers have another library's names,
    the result is Lightning's usual prefix `model.` if the checkpoint uses it, and is otherwise empty.
    """
    possible = {key.removesuffix(model_keys[0]) for key in state if key.endswith(f".{model_keys[0]}")}
    counts = {prefix: sum(prefix + key in state for key in model_keys) for prefix in possible}
    most = max(counts.values(), default=0)
    if most > len(model_keys) / 2:
        return sorted(prefix for prefix, count in counts.items() if count == most)
    if any(key.startswith("model.") for key in state):
        return ["model."]
    return []


def _tensors_under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _extract_from_wrapper(
    state: State, prefixes: list[str], convert: Convert, use_ema: bool, where: str
) -> MatchedWeights:
    """Extract a model's tensors from the checkpoint of a larger module that contained the model.

    Every other tensor must be an input normalisation, or be known not to change the logits. Otherwise the checkpoint
    is refused, since the model alone would be another classifier.
    """
    ema_prefixes = [prefix for prefix in prefixes if names_an_ema(prefix)]
    plain_prefixes = [prefix for prefix in prefixes if prefix not in ema_prefixes]
    usable = ema_prefixes if use_ema and ema_prefixes else plain_prefixes
    if not usable:
        raise InputError(f"{where} holds only EMA weights. Remove use_ema: false.")
    chosen, *others = usable
    tensors = _tensors_under(state, chosen)
    for other in others:
        if not all(torch.equal(value, tensors.get(key, value)) for key, value in _tensors_under(state, other).items()):
            raise InputError(
                f"{where} holds two models, under '{chosen}' and '{other}'. Save the state_dict() of just one of them."
            )
    normalisation = {}
    unexplained = []
    for key, value in state.items():
        if key.startswith(tuple(prefixes)) or _TRAINING_ONLY_KEY.match(key):
            continue
        statistic = _NORMALISATION_KEY.fullmatch(key)
        if statistic and value.numel() in (1, 3):
            normalisation[str(statistic.lastgroup)] = [round(number, 6) for number in value.flatten().tolist()]
        else:
            unexplained.append(key)
    if unexplained:
        raise InputError(
            f"{where} has the model under '{chosen}', but also {some(unexplained)}, which may affect its predictions. "
            "Build the whole module with arch: package.module:function, or save the model's state_dict() alone."
        )
    converted = convert(tensors)
    return MatchedWeights(converted, tensors, next(iter(ema_prefixes), None), normalisation)


def _with_pruning_applied(state: State) -> State:
    """Replace each `weight_orig` and `weight_mask` that torch.nn.utils.prune leaves by their product, `weight`."""
    state = dict(state)
    for name in [key.removesuffix("_orig") for key in state if key.endswith("_orig")]:
        if f"{name}_mask" in state:
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def _with_plain_head(state: State, model: Any, where: str) -> State:
    """Rename the keys of a head that was saved as a Sequential, like `fc.1.weight`, to a Linear's, like `fc.weight`.

    Returns the new state dict. A Sequential may have held layers without weights, such as a ReLU, which a checkpoint
    does not show. Leaving them out is harmless in a ResNet with ReLU, whose features are never negative. So
    `InputError` is raised for any other model, and for a head that has several layers with weights.
    """
    head = (getattr(model, "pretrained_cfg", None) or {}).get("classifier")
    if not isinstance(head, str) or f"{head}.weight" not in model.state_dict():
        return state
    inner = [key for key in state if re.match(rf"{re.escape(head)}\.\d+\.", key)]
    layers = {key.rpartition(".")[0] for key in inner}
    if not inner:
        return state
    if len(layers) > 1 or not isinstance(model, ResNet) or not isinstance(model.act1, nn.ReLU):
        raise InputError(
            f"in {where}, the head '{head}' has been replaced by a Sequential ({some(inner, 4)}), and a checkpoint "
            "does not show all its layers. Build the model with arch: package.module:function. If they are only "
            f"dropout and one Linear layer, you can instead rename that layer's keys to {head}.weight and {head}.bias."
        )
    return {f"{head}.{key.rpartition('.')[2]}" if key in inner else key: value for key, value in state.items()}


def _locate_model(state: State, model: nn.Module, convert: Convert, where: str, use_ema: bool) -> MatchedWeights:
    """Find a model's tensors in a checkpoint, either at the top level or under a wrapping module's prefix."""
    model_keys = list(model.state_dict())
    prefixes = _model_prefixes(state, model_keys) if model_keys else []
    if not prefixes:
        return MatchedWeights(convert(state), state)
    with suppress(InputError):  # the prefix may be the model's own, or one that timm knows
        converted = convert(state)
        if 2 * len(converted.keys() & set(model_keys)) > len(model_keys):
            return MatchedWeights(converted, state)
    return _extract_from_wrapper(state, prefixes, convert, use_ema, where)


def match_weights(state: State, model: nn.Module, convert: Convert, where: str, use_ema: bool = True) -> MatchedWeights:
    """Find a model's tensors in a checkpoint, and rename them as the model expects.

    `where` names the checkpoint in error messages. Use `check_fit` on the result to see whether anything is missing.
    """
    wanted = list(model.state_dict())
    if any(".lora_A" in key for key in state) and not any(".lora_A" in key for key in wanted):
        raise InputError(unsupported_format_message(where, "adapter_config.json"))
    if not any(key.endswith("_orig") for key in wanted):
        state = _with_pruning_applied(state)
    found = _locate_model(state, model, convert, where, use_ema)
    return replace(found, state=_with_plain_head(found.state, model, where))


def with_two_outputs(state: State, model: nn.Module) -> State:
    """Widen a checkpoint's one-logit head for a model with two outputs.

    Class 0 gets the constant logit 0, so class 1 wins when the saved logit is above 0.
    """
    widened = dict(state)
    for key, wanted in model.state_dict().items():
        if key in state and wanted.shape[:1] == (2,) and state[key].shape == (1, *wanted.shape[1:]):
            widened[key] = torch.cat([torch.zeros_like(state[key]), state[key]])
    return widened


def mismatched_patch_size(saved: State, model: Any) -> int | None:
    """Return the patch size that a ViT's saved weights were made for, or None if it is the same as the model's."""
    own = getattr(getattr(getattr(model, "patch_embed", None), "proj", None), "weight", None)
    if not isinstance(own, torch.Tensor) or own.ndim != 4:
        return None
    shapes = [value.shape for value in saved.values() if value.ndim == 4 and value.shape[:2] == own.shape[:2]]
    return shapes[0][-1] if shapes and own.shape not in shapes else None


def mismatched_resolution(saved: State, model: Any) -> int | None:
    """Return the input side in pixels that a ViT's saved weights were made for, or None if it is the model's own.

    The side is worked out from the number of position embeddings.
    """
    own = getattr(model, "pos_embed", None)
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    theirs = [value for key, value in saved.items() if re.search(r"pos(_embed|ition(al)?_embeddings?)$", key)]
    if not isinstance(own, torch.Tensor) or not isinstance(patch, tuple) or len(theirs) != 1:
        return None
    own_side, side = (math.isqrt(value.numel() // own.shape[-1]) for value in (own, theirs[0]))
    return None if side == own_side else side * patch[0]


def with_only_outputs(state: State, model: nn.Module, outputs: tuple[int, ...]) -> State:
    """Cut a checkpoint's head down to the listed outputs, for a model whose head has only those."""
    cut = dict(state)
    for key, wanted in model.state_dict().items():
        if key in state and state[key].shape != wanted.shape:
            if state[key].shape[1:] != wanted.shape[1:]:
                raise InputError(f"only_own_classes needs a head with a row of weights for each class, unlike {key}.")
            cut[key] = state[key][list(outputs)]
    return cut


def check_fit(state: State, model: nn.Module, head_keys: set[str], where: str) -> None:
    """Check that a state dict and a model have the same keys and shapes, apart from `head_keys`.

    Extra keys are refused as well as missing ones, because a deeper model's checkpoint holds all the keys of a
    shallower one.
    """
    wanted = {key: value for key, value in model.state_dict().items() if key not in head_keys}
    derived = {name for name, _ in model.named_buffers()}
    problems = {
        "lacks": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "has no place in the model for": [key for key in state if key not in wanted.keys() | head_keys | derived],
        "has another shape for": [key for key in wanted if key in state and state[key].shape != wanted[key].shape],
    }
    found = [f"{what} {some(keys, 8)}" for what, keys in problems.items() if keys]
    if found:
        raise InputError(f"{where} {'; and '.join(found)}. Check that arch: and args: describe this checkpoint.")
