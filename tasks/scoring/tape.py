"""Sharing of one forward pass between a training step's mask search and its gradients, for windowed transformers.

The search needs every window of an image, and the gradients only the windows of the views that the search picks.
Autograd cannot go back through a part of a batch. So the search's pass records each linear layer's output, and the
training pass takes its windows' rows from that record instead of multiplying again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from timm.layers import Attention, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import nn

from tasks.core.devices import upload
from tasks.core.memory import free_gpu_bytes, host_memory_share, is_out_of_memory
from tasks.scoring.admission import is_stock
from tasks.scoring.layers import linear
from tasks.scoring.twins import twin

_REPEATABLE = (Block, Attention, Mlp, LayerScale, nn.Linear, nn.LayerNorm, nn.GELU, nn.Identity, nn.Dropout)


class _Replayed(torch.autograd.Function):
    """An autograd function for a linear layer whose output is already known, so only its gradients are computed."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, result: Callable[[], torch.Tensor]) -> Any:
        ctx.save_for_backward(x, weight)
        return result()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        bias_gradient = rows.sum(dim=0) if ctx.needs_input_grad[2] else None
        return gradient @ weight, rows.T @ x.flatten(0, -2), bias_gradient, None


class _TapedLinear(nn.Module):
    """A linear layer that either records its output, or replays some rows of that record with gradients."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.weight = source.weight
        self.bias = source.bias
        self.recorded: Any = None
        self.rows: torch.Tensor | None = None
        """The rows of the record to replay. While this is None, the layer records."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.rows is None:
            self.recorded = linear(x, self.weight, self.bias)
            return self.recorded
        return _Replayed.apply(x, self.weight, self.bias, lambda: self.recorded.index_select(0, self.rows))


def can_be_taped(model: Any) -> bool:
    """Return whether a windowed transformer's per-window blocks compute the same in training as in evaluation mode.

    Only then can a forward pass recorded during the mask search stand in for the training pass.
    """
    parts = [*model.blocks[: model.local_blocks].modules()][1:]
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
    return is_stock(model) and not has_dropout and all(isinstance(part, _REPEATABLE) for part in parts)


class Tape:
    """A record of a windowed transformer's forward pass in the mask search, replayed to get gradients more cheaply.

    It is only for float32 training of a model without dropout or custom layers, which `can_be_taped` checks.
    """

    def __init__(self, model: Any) -> None:
        self._twin = cast(Any, twin(model))
        self._layers: list[_TapedLinear] = []
        for parent in list(self._twin.blocks[: model.local_blocks].modules()):
            for name, child in list(parent.named_children()):
                if type(child) is nn.Linear:
                    self._layers.append(_TapedLinear(child))
                    setattr(parent, name, self._layers[-1])
        self._images: torch.Tensor | None = None
        self._features: torch.Tensor | None = None
        self._fits = True

    @contextmanager
    def loaded(self, images: torch.Tensor) -> Iterator[None]:
        """Return a context in which these images' forward pass may be recorded. The record is erased afterwards.

        Nothing is computed until `features_of` is called.
        """
        self._images = images
        try:
            yield
        finally:
            self._erase()

    def _erase(self) -> None:
        self._images = self._features = None
        for layer in self._layers:
            layer.recorded = layer.rows = None

    def features_of(self, images: torch.Tensor) -> torch.Tensor | None:
        """Return the features of every window of the images, recording the forward pass at the first call.

        Return None if these are not the images that were passed to `loaded`, or if the record would not fit in memory.
        """
        if images is not self._images:
            return None
        if self._features is None and self._fits:
            try:
                self._record(images)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._fits = False
                self._erase()
        return self._features

    def _record(self, images: torch.Tensor) -> None:
        """Run and record the per-window blocks, unless the record would take over a third of the available memory."""
        windows = self._twin.windows(images)
        device = images.device
        room = free_gpu_bytes(device) if device.type == "cuda" else host_memory_share(device)
        record_bytes = 4 * windows[..., 0].numel() * sum(len(layer.weight) for layer in self._layers)
        self._fits = record_bytes <= room // 3
        self._features = self._twin.local(windows) if self._fits else None

    def holds(self, images: torch.Tensor) -> bool:
        """Return whether a forward pass has been recorded for this very tensor of images."""
        return images is self._images and self._features is not None

    def replay(self, windows: torch.Tensor, numbers: np.ndarray) -> torch.Tensor:
        """Return differentiable features for some windows, reusing their recorded linear-layer outputs.

        `windows` holds their embedded tokens, and `numbers` their indices among all the recorded images' windows.
        """
        rows = upload(numbers, windows.device)
        for layer in self._layers:
            layer.rows = rows
        return self._twin.local(windows)
