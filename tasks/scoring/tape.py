"""One pass through a windowed model's local blocks, for both a training step's search and its gradients.

A search needs every window, and gradients only those of the views that it picks. Autograd cannot go back through a
part of a batch. So the search's pass records what each linear layer gave, and the training pass takes its windows'
rows from that record instead of multiplying again.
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
from tasks.core.memory import is_out_of_memory, room_on_gpu, share_of_host
from tasks.scoring.admission import is_stock
from tasks.scoring.fusing import twin
from tasks.scoring.layers import linear

_REPEATABLE = (Block, Attention, Mlp, LayerScale, nn.Linear, nn.LayerNorm, nn.GELU, nn.Identity, nn.Dropout)


class _Replayed(torch.autograd.Function):
    """A linear layer whose result is known."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, result: Callable[[], torch.Tensor]) -> Any:
        ctx.save_for_backward(x, weight)
        return result()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        (x, weight), rows = ctx.saved_tensors, gradient.flatten(0, -2)
        of_bias = rows.sum(dim=0) if ctx.needs_input_grad[2] else None
        return gradient @ weight, rows.T @ x.flatten(0, -2), of_bias, None


class _TapedLinear(nn.Module):
    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = source.weight, source.bias
        self.recorded: Any = None
        self.rows: torch.Tensor | None = None
        """Those to replay. With none, the layer records."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.rows is None:
            self.recorded = linear(x, self.weight, self.bias)
            return self.recorded
        return _Replayed.apply(x, self.weight, self.bias, lambda: self.recorded.index_select(0, self.rows))


def can_be_taped(model: Any) -> bool:
    """Its local part computes the same in training as in a search."""
    parts = [*model.blocks[: model.local_blocks].modules()][1:]
    draws = any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
    return is_stock(model) and not draws and all(isinstance(part, _REPEATABLE) for part in parts)


class Tape:
    """For float32 steps of a windowed model that `can_be_taped`."""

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
        """These images' pass is recorded when it is first asked for."""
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
        """Of every window. None for other images than the loaded ones, and if the record would be too large."""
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
        windows, device = self._twin.windows(images), images.device
        room = room_on_gpu(device) if device.type == "cuda" else share_of_host(device)
        self._fits = 4 * windows[..., 0].numel() * sum(len(layer.weight) for layer in self._layers) <= room // 3
        self._features = self._twin.local(windows) if self._fits else None

    def holds(self, images: torch.Tensor) -> bool:
        return images is self._images and self._features is not None

    def replay(self, windows: torch.Tensor, numbers: np.ndarray) -> torch.Tensor:
        """The features, with gradients, of the recorded windows that have these numbers."""
        rows = upload(numbers, windows.device)
        for layer in self._layers:
            layer.rows = rows
        return self._twin.local(windows)
