"""Converts what a user's model returns (probabilities, or a single logit) into one logit per class.

Confidences, losses and attacks all start from logits. Without this, a model that ends in a softmax would have it
applied twice, and the top class of a single logit would always be 0.
"""

from contextlib import suppress
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tasks.core.devices import upload
from tasks.core.locks import device_of
from tasks.core.sizes import Size
from tasks.models.modes import evaluating, is_altered
from tasks.models.wrapper import Wrapper

Returns = Literal["logits", "one logit", "flat logit", "softmax", "sigmoid"]
"""The kinds of output that a model may give. "one logit" has the shape [N, 1], and "flat logit" [N]."""
_ACTIVATIONS: dict[str, Returns] = {"softmax": "softmax", "special_softmax": "softmax"}
_ACTIVATIONS |= dict.fromkeys(("sigmoid", "sigmoid_", "special_expit"), "sigmoid")
_RESHAPING_OPS = ("clone", "contiguous", "detach", "flatten", "float", "reshape", "squeeze", "to", "unsqueeze", "view")
# PyTorch's low-level operators: those that a layer with weights runs, and those that can produce a probability.
_WEIGHTED_OPS = ("addmm", "addmv", "baddbmm", "bmm", "convolution", "linear", "matmul", "mm", "mv")
_SQUASHING_OPS = (
    *("sigmoid", "hardsigmoid", "log_sigmoid_forward", "softmax", "log_softmax"),
    *("exp", "tanh", "erf", "clamp"),
)


def with_two_classes(logits: torch.Tensor) -> torch.Tensor:
    """Turn a single logit [N, 1] into two, so that class 1 wins above 0 and their softmax is its sigmoid."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _softmax_axis(args: Any, kwargs: dict[str, Any]) -> Any:
    return kwargs.get("dim", args[1] if len(args) > 1 else None)


class _ActivationRecorder(TorchFunctionMode):
    """A context that records the latest softmax or sigmoid that runs inside it, to recover a model's logits.

    `logits` is that function's input. `result` is its output, and is updated whenever that output is reshaped. So if a
    model returns the very tensor `result`, then `logits` holds the model's exact logits.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kind: Returns = "logits"
        self.logits: Any = None
        self.result: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("input")
        over_the_batch = name.endswith("softmax") and _softmax_axis(args, kwargs) == 0
        if name in _ACTIVATIONS and not over_the_batch:
            in_place = name.endswith("_")
            self.kind = _ACTIVATIONS[name]
            self.logits = first.clone() if in_place else first
            self.result = func(*args, **kwargs)
            return self.result
        result = func(*args, **kwargs)
        if first is self.result and name in _RESHAPING_OPS:
            self.result = result
        elif first is self.result and (result is first or name == "__setitem__"):  # changed in place
            self.result = None
        return result


class _FinalActivationDetector(TorchDispatchMode):
    """A context that notes whether a function like softmax or sigmoid ran after the last layer with weights.

    It watches PyTorch's low-level operators, so it also works on TorchScript models.
    """

    squashed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if name in (*_WEIGHTED_OPS, *_SQUASHING_OPS):
            self.squashed = name in _SQUASHING_OPS
        return func(*args, **(kwargs or {}))


def _lie_from_0_to_1(values: torch.Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_probabilities(model: nn.Module, images: torch.Tensor, values: torch.Tensor) -> bool:
    """Return whether `values`, a model's outputs for `images`, are probabilities, by testing the model on noise.

    They are if a function like softmax or sigmoid runs after the last layer with weights, and the outputs stay between
    0 and 1 even for extreme inputs. This is for models in which no final softmax or sigmoid call was recorded.
    """
    if values.is_meta or not values.is_floating_point() or not _lie_from_0_to_1(values):
        return False
    noise = upload(torch.randn(images.shape, generator=torch.Generator().manual_seed(0)), images.device)
    with evaluating(model), torch.no_grad():
        with _FinalActivationDetector() as ending:
            values = model(noise.clone())
        others = (model(noise * scale + shift) for scale, shift in ((10, 0), (1, 10), (1, -10)))
        return ending.squashed and _lie_from_0_to_1(values) and all(map(_lie_from_0_to_1, others))


def _sum_to_one(values: torch.Tensor) -> bool:
    return bool((values >= 0).all() and ((values.sum(dim=1) - 1).abs() < 1e-4).all())


def detect_output_kind(model: nn.Module, images: torch.Tensor) -> Returns:
    """Find out whether a model returns logits, probabilities or a single logit, by running it on images [N, C, H, W].

    Any output that is not recognised counts as logits, and is checked later when the model is run on masked images.
    """
    with evaluating(model), torch.no_grad(), _ActivationRecorder() as last:
        values = model(images.clone(memory_format=torch.contiguous_format))
    if not isinstance(values, torch.Tensor) or values.ndim > 2 or values.shape[:1] not in ((len(images),), ()):
        return "logits"
    if values is last.result and last.kind == "sigmoid":
        return "sigmoid"
    has_several = values.ndim == 2 and values.shape[1] > 1
    if has_several:
        # A tensor on the meta device has no values to add up.
        is_softmax = values is last.result if values.is_meta else _sum_to_one(values)
        if is_softmax:
            return "softmax"
    if _are_probabilities(model, images, values):
        return "sigmoid"
    if has_several:
        return "logits"
    return "one logit" if values.ndim == 2 else "flat logit"


class WithLogits(Wrapper):
    """A wrapper that makes a model which returns probabilities or a single logit return one logit per class.

    The wrapper takes over the model's layers under their own names, so the two have the same state dict.
    """

    def __init__(self, model: nn.Module, returns: Returns) -> None:
        super().__init__(model)
        self.returns = returns

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        model = self.wrapped
        with _ActivationRecorder() as last:
            # Calling `forward` directly can be traced, but would skip the model's hooks.
            values = model(images) if is_altered(model) else model.forward(images)
        if self.returns in ("softmax", "sigmoid"):
            values = last.logits if values is last.result else self._invert_activation(values)
        logits = values.reshape(images.shape[0], -1)
        return logits if self.returns == "softmax" else with_two_classes(logits)

    def _invert_activation(self, values: torch.Tensor) -> torch.Tensor:
        """Recover logits from probabilities by inverting the sigmoid or softmax.

        This is the fallback when the true logits were not recorded. It loses precision: probabilities that were rounded
        to 0 all give the same logit, as do those that were rounded to 1.
        """
        if self.returns == "sigmoid":
            # A value that is no probability after all becomes NaN, which the scorer refuses.
            return torch.where((values < 0) | (values > 1), torch.nan, torch.logit(values, eps=1e-7))
        return values.clamp(min=torch.finfo(values.dtype).tiny).log()


def with_logit_outputs(model: nn.Module, size: Size) -> nn.Module:
    """Return the model unchanged if it gives one logit per class, and otherwise in a wrapper that makes it do so."""
    returns: Returns = "logits"
    with suppress(Exception):  # a model that cannot run here is reported later, when it is run on real images
        returns = detect_output_kind(model, torch.ones(2, 3, *size, device=device_of(model)))
    return model if returns == "logits" else WithLogits(model, returns)
