"""Fitting a checkpoint's tensors to a model, and saying where they do not fit."""

import inspect
import math
import re
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from timm.models import ResNet, VisionTransformer
from torch import nn

from tasks.core.errors import InputError, some
from tasks.models import transformers_layout
from tasks.models.checkpoints import State, names_an_ema
from tasks.models.weights import other_format
from tasks.models.windows import WindowedViT

_STATISTIC = re.compile(r"(?:.*\.)?(?:new_)?(?:(?P<mean>mean|mu)|(?P<std>std|sigma))")
_NOT_OF_THE_MODEL = re.compile(r"\w*(loss|criterion|metric|acc)\w*\.|(.*\.)?n_averaged$|(initted|step)$")


@dataclass(frozen=True)
class Fitted:
    state: State
    as_saved: State
    """The model's part of the file, before any conversion."""
    ema_under: str | None = None
    normalisation: dict[str, list[float]] = field(default_factory=dict)
    """The mean and std of a wrapper that normalised the model's input."""


def _converted(state: State, model: nn.Module, where: str) -> State:
    """Rename and resize for `model`, with timm's own conversions for its architecture."""
    module = sys.modules[(VisionTransformer if isinstance(model, WindowedViT) else type(model)).__module__]
    convert = getattr(module, "checkpoint_filter_fn", None) or getattr(module, "_filter_fn", None)
    try:
        if transformers_layout.matches(state):
            state = transformers_layout.rename(state, model)
        if convert is None or not module.__name__.startswith("timm."):
            return state
        return dict(convert(state, model) if len(inspect.signature(convert).parameters) > 1 else convert(state))
    except Exception as error:
        raise InputError(f"{where} does not fit this architecture ({error!r}). Check arch: and args:.") from error


def _prefixes(state: State, wanted: list[str]) -> list[str]:
    """Those under which most of the wanted keys lie. Failing that, Lightning's, for weights in another layout."""
    possible = {key.removesuffix(wanted[0]) for key in state if key.endswith(f".{wanted[0]}")}
    counts = Counter({prefix: sum(prefix + key in state for key in wanted) for prefix in possible})
    best = sorted(prefix for prefix in counts if counts[prefix] == max(counts.values()) > len(wanted) / 2)
    return best or ["model."] * any(key.startswith("model.") for key in state)


def _under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _unwrapped(state: State, prefixes: list[str], model: nn.Module, use_ema: bool, where: str) -> Fitted:
    """The model was a part of something larger. What else that held must be known not to change its logits."""
    averaged = [prefix for prefix in prefixes if names_an_ema(prefix)]
    wanted = averaged if use_ema and averaged else [prefix for prefix in prefixes if prefix not in averaged]
    if not wanted:
        raise InputError(f"{where} holds only EMA weights. Remove use_ema: false.")
    chosen, *others = wanted
    own, normalisation, strangers = _under(state, chosen), {}, []
    for other in others:
        if not all(torch.equal(value, own.get(key, value)) for key, value in _under(state, other).items()):
            raise InputError(
                f"{where} holds two models, under '{chosen}' and '{other}'. Save one's state_dict() alone."
            )
    for key, value in state.items():
        if key.startswith(tuple(prefixes)) or _NOT_OF_THE_MODEL.match(key):
            continue
        if (match := _STATISTIC.fullmatch(key)) and value.numel() in (1, 3):
            normalisation[str(match.lastgroup)] = [round(number, 6) for number in value.flatten().tolist()]
        else:
            strangers.append(key)
    if strangers:
        raise InputError(
            f"{where} has the model under '{chosen}', but also {some(strangers)}, which may bear on its predictions. "
            "Bring the whole of it with arch: package.module:function, or save the model's state_dict() alone."
        )
    return Fitted(_converted(own, model, where), own, next(iter(averaged), None), normalisation)


def _with_pruning_applied(state: State) -> State:
    """torch.nn.utils.prune leaves weight_orig and weight_mask in the place of weight, which is their product."""
    state = dict(state)
    for name in [key.removesuffix("_orig") for key in state if key.endswith("_orig")]:
        if f"{name}_mask" in state:
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def _with_plain_head(state: State, model: Any, where: str) -> State:
    """Reads a head that was replaced by a Sequential around one Linear layer, where that is certain.

    Layers without weights leave no trace in a checkpoint. A ResNet's features have just passed a ReLU, so that none
    of the usual ones (dropout, ReLU, flattening) changes them. Other models' features can be negative.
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


def _found(state: State, model: nn.Module, where: str, use_ema: bool) -> Fitted:
    wanted = list(model.state_dict())
    if wanted and (prefixes := _prefixes(state, wanted)):
        with suppress(InputError):  # the prefix may be the model's own, or one that timm knows
            if 2 * len((whole := _converted(state, model, where)).keys() & set(wanted)) > len(wanted):
                return Fitted(whole, state)
        return _unwrapped(state, prefixes, model, use_ema, where)
    return Fitted(_converted(state, model, where), state)


def fitted(state: State, model: nn.Module, where: str, use_ema: bool = True) -> Fitted:
    """Finds the model's tensors among a checkpoint's, and gives them the model's names."""
    wanted = list(model.state_dict())
    if any(".lora_A" in key for key in state) and not any(".lora_A" in key for key in wanted):
        raise InputError(other_format(where, "adapter_config.json"))
    if not any(key.endswith("_orig") for key in wanted):
        state = _with_pruning_applied(state)
    found = _found(state, model, where, use_ema)
    return replace(found, state=_with_plain_head(found.state, model, where))


def with_two_outputs(state: State, model: nn.Module) -> State:
    """Widens a head with one logit for a model with two. Class 0 gets the logit 0, so class 1 wins above 0."""
    widened = dict(state)
    for key, wanted in model.state_dict().items():
        if key in state and wanted.shape[:1] == (2,) and state[key].shape == (1, *wanted.shape[1:]):
            widened[key] = torch.cat([torch.zeros_like(state[key]), state[key]])
    return widened


def other_patch_size(saved: State, model: Any) -> int | None:
    """Of a transformer's weights, if timm has resampled them to the model's."""
    own = getattr(getattr(getattr(model, "patch_embed", None), "proj", None), "weight", None)
    if not isinstance(own, torch.Tensor) or own.ndim != 4:
        return None
    shapes = [value.shape for value in saved.values() if value.ndim == 4 and value.shape[:2] == own.shape[:2]]
    return shapes[0][-1] if shapes and own.shape not in shapes else None


def other_resolution(saved: State, model: Any) -> int | None:
    """The side in pixels that a transformer's weights are for, if their position embeddings have been resampled."""
    own, patch = getattr(model, "pos_embed", None), getattr(getattr(model, "patch_embed", None), "patch_size", None)
    theirs = [value for key, value in saved.items() if re.search(r"pos(_embed|ition(al)?_embeddings?)$", key)]
    if not isinstance(own, torch.Tensor) or not isinstance(patch, tuple) or len(theirs) != 1:
        return None
    own_side, side = (math.isqrt(value.numel() // own.shape[-1]) for value in (own, theirs[0]))
    return None if side == own_side else side * patch[0]


def with_only_outputs(state: State, model: nn.Module, outputs: tuple[int, ...]) -> State:
    """For `model`, whose head has just those of the state's outputs."""
    cut = dict(state)
    for key, wanted in model.state_dict().items():
        if key in state and state[key].shape != wanted.shape:
            if state[key].shape[1:] != wanted.shape[1:]:
                raise InputError(f"only_own_classes needs a head with a row of weights for each class, unlike {key}.")
            cut[key] = state[key][list(outputs)]
    return cut


def check_fit(state: State, model: nn.Module, head_keys: set[str], where: str) -> None:
    """All but the head must match, both ways: a deeper model's checkpoint holds all of a shallower one's keys."""
    wanted = {key: value for key, value in model.state_dict().items() if key not in head_keys}
    derived = {name for name, _ in model.named_buffers()}
    problems = {
        "lacks": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "has no place in the model for": [key for key in state if key not in wanted.keys() | head_keys | derived],
        "has another shape for": [key for key in wanted if key in state and state[key].shape != wanted[key].shape],
    }
    if found := [f"{what} {some(keys, 8)}" for what, keys in problems.items() if keys]:
        raise InputError(f"{where} {'; and '.join(found)}. Check that arch: and args: describe this checkpoint.")
