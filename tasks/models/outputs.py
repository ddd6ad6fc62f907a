"""Turning what a user's model returns into logits, one for each class.

Confidences, losses and attacks all start from logits. A model that ends in a softmax would be squashed twice, and the
top class of a single logit would always be 0.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tasks.core.devices import upload
from tasks.core.locks import device_of
from tasks.core.sizes import Size
from tasks.models.modes import evaluating, is_altered

Returns = Literal["logits", "one logit", "flat logit", "softmax", "sigmoid"]
"""One logit has the shape [N, 1], and a flat logit [N]."""
_SQUASHES: dict[str, Returns] = {"softmax": "softmax", "special_softmax": "softmax"}
_SQUASHES |= dict.fromkeys(("sigmoid", "sigmoid_", "special_expit"), "sigmoid")
_KEEP_VALUES = ("clone", "contiguous", "detach", "flatten", "float", "reshape", "squeeze", "to", "unsqueeze", "view")
# PyTorch's innermost operators: those of a layer with weights, and those that a probability can be made of.
_PRODUCTS = ("addmm", "addmv", "baddbmm", "bmm", "convolution", "linear", "matmul", "mm", "mv")
_CURVES = ("sigmoid", "hardsigmoid", "log_sigmoid_forward", "softmax", "log_softmax", "exp", "tanh", "erf", "clamp")


def with_two_classes(logits: torch.Tensor) -> torch.Tensor:
    """Turn a single logit [N, 1] into two, so that class 1 wins above 0 and their softmax is its sigmoid."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


class _LastSquash(TorchFunctionMode):
    """Remembers what went into the latest softmax or sigmoid, for as long as its result is only reshaped."""

    def __init__(self) -> None:
        super().__init__()
        self.kind: Returns = "logits"
        self.logits: Any = None
        self.result: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args else kwargs.get("input")
        over_the_batch = name.endswith("softmax") and kwargs.get("dim", args[1] if len(args) > 1 else None) == 0
        if name in _SQUASHES and not over_the_batch:
            self.kind, self.logits = _SQUASHES[name], first.clone() if name.endswith("_") else first
            self.result = func(*args, **kwargs)
            return self.result
        result = func(*args, **kwargs)
        if first is self.result and name in _KEEP_VALUES:
            self.result = result
        elif first is self.result and (result is first or name == "__setitem__"):  # it was written to
            self.result = None
        return result


class _AfterTheHead(TorchDispatchMode):
    """Notes whether a squashing function ran after the last layer with weights. It sees into TorchScript too."""

    squashed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if name in (*_PRODUCTS, *_CURVES):
            self.squashed = name in _CURVES
        return func(*args, **(kwargs or {}))


def _lie_from_0_to_1(values: torch.Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_probabilities(model: nn.Module, images: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether the model squashes its head's outputs, and they stay from 0 to 1 even on extreme images."""
    if values.is_meta or not values.is_floating_point() or not _lie_from_0_to_1(values):
        return False
    noise = upload(torch.randn(images.shape, generator=torch.Generator().manual_seed(0)), images.device)
    with evaluating(model), torch.no_grad():
        with _AfterTheHead() as ending:
            values = model(noise.clone())
        others = (model(noise * scale + shift) for scale, shift in ((10, 0), (1, 10), (1, -10)))
        return ending.squashed and _lie_from_0_to_1(values) and all(map(_lie_from_0_to_1, others))


def _sum_to_one(values: torch.Tensor) -> bool:
    return bool((values >= 0).all() and ((values.sum(dim=1) - 1).abs() < 1e-4).all())


def what_it_returns(model: nn.Module, images: torch.Tensor) -> Returns:
    """Found by running the model on images [N, C, H, W]. Anything unknown counts as logits, for the scorer to check."""
    with evaluating(model), torch.no_grad(), _LastSquash() as last:
        values = model(images.clone(memory_format=torch.contiguous_format))
    if not isinstance(values, torch.Tensor) or values.ndim > 2 or values.shape[:1] not in ((len(images),), ()):
        return "logits"
    if values is last.result and last.kind == "sigmoid":
        return "sigmoid"
    has_several = values.ndim == 2 and values.shape[1] > 1
    if has_several and (values is last.result if values.is_meta else _sum_to_one(values)):
        return "softmax"
    if _are_probabilities(model, images, values):
        return "sigmoid"
    if has_several:
        return "logits"
    return "one logit" if values.ndim == 2 else "flat logit"


class WithLogits(nn.Module):
    """A model that returns probabilities or a single logit, made to return logits for two classes or more.

    It takes over the model's layers under their own names, so the two have the same state dict.
    """

    def __init__(self, model: nn.Module, returns: Returns) -> None:
        super().__init__()
        self.returns, self.training = returns, model.training
        self._wrapped = (model,)  # a tuple, so that it does not become a layer
        for shared in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[shared] = getattr(model, shared)

    @property
    def wrapped(self) -> nn.Module:
        return self._wrapped[0]

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """With the wrapped model among them, so that its own settings, hooks and state are seen."""
        yield prefix, self
        yield from self.wrapped.named_modules(memo, prefix, remove_duplicate)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.wrapped.train(mode)
        return self

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        model = self.wrapped
        with _LastSquash() as last:
            values = model(images) if is_altered(model) else model.forward(images)  # the second can be traced
        if self.returns in ("softmax", "sigmoid"):
            values = last.logits if values is last.result else self._undone(values)
        logits = values.reshape(images.shape[0], -1)
        return logits if self.returns == "softmax" else with_two_classes(logits)

    def _undone(self, values: torch.Tensor) -> torch.Tensor:
        """Logits from probabilities whose own logits were not seen. Those that had rounded to 0 or 1 stay tied."""
        if self.returns == "sigmoid":
            # A value that is no probability after all becomes NaN, which the scorer refuses.
            return torch.where((values < 0) | (values > 1), torch.nan, torch.logit(values, eps=1e-7))
        return values.clamp(min=torch.finfo(values.dtype).tiny).log()


def returning_logits(model: nn.Module, size: Size) -> nn.Module:
    """The model itself, or a wrapper with the same state dict if it returns probabilities or a single logit."""
    returns: Returns = "logits"
    with suppress(Exception):  # whatever keeps it from running is reported where it is really run
        returns = what_it_returns(model, torch.ones(2, 3, *size, device=device_of(model)))
    return model if returns == "logits" else WithLogits(model, returns)
