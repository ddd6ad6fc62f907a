"""Control of floating-point precision, so that scoring in half precision gives the predictions of float32."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from tasks.core.devices import half_precision, true_float32, upload
from tasks.core.errors import InputError
from tasks.core.locks import device_lock
from tasks.models.outputs import with_two_classes

GUARD_FACTOR = 4.0  # a swap of the top two logits needs at most twice the largest error; the rest is room to spare

ViewFunction = Callable[[np.ndarray, np.ndarray, bool], torch.Tensor]
"""Maps views' image indices [V], their boxes [V, K, 4] and whether to use half precision to logits [V, classes]."""


def require_float32(model: nn.Module) -> None:
    """Raise `InputError` if the model's weights are in half or double precision."""
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    if tensor is not None and tensor.dtype in (torch.float16, torch.bfloat16, torch.float64):
        raise InputError(f"the model is in {tensor.dtype}. Call .float() on it and on the images.")


@contextmanager
def float32_inference(device: torch.device) -> Iterator[None]:
    """Hold the device's lock, and switch off gradients, autocast and TensorFloat-32."""
    with device_lock(device), torch.inference_mode(), true_float32(), half_precision(device, False):
        yield


class PrecisionGuard:
    """Scores masked images again in float32 where half precision overflowed or may have changed the prediction.

    An image is a close call if its top two logits are within `margin` of each other. The margin is a multiple of the
    largest half-precision error seen so far, and never shrinks. Without `mixed`, everything runs once, in float32.
    """

    def __init__(self, device: torch.device, mixed: bool, rescores_close_calls: bool) -> None:
        self.device = device
        self.mixed = mixed
        self.rescores_close_calls = rescores_close_calls
        self.margin = 0.0
        self.rescored = 0

    def logits(self, compute: ViewFunction, image_index: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        """Return masked images' logits [V, classes] from `compute`, in half precision if `mixed` is set.

        Half-precision rows that overflowed, or whose top two classes are too close to call, are redone in float32.
        """
        logits = compute(image_index, boxes, self.mixed)
        if not self.mixed:
            return logits
        doubtful = self._doubtful_rows(logits)
        if len(doubtful):
            exact = compute(image_index[doubtful], boxes[doubtful], False)
            rows = upload(doubtful, self.device)
            self.widen_margin(logits[rows], exact)
            logits[rows] = exact
            self.rescored += len(doubtful)
        return logits

    def widen_margin(self, half: torch.Tensor, exact: torch.Tensor) -> None:
        """Raise `margin`, if needed, to a multiple of the largest difference between the logits `half` and `exact`.

        An image whose top two half-precision logits are within `margin` of each other is run again in float32.
        """
        if self.rescores_close_calls:
            error = (half - exact).abs().nan_to_num(nan=0.0, posinf=0.0).max()
            self.margin = max(self.margin, GUARD_FACTOR * float(error))

    def _doubtful_rows(self, logits: torch.Tensor) -> np.ndarray:
        """Return the indices of the rows of logits that overflowed, or whose top two classes are too close to call."""
        clear = logits.isfinite().all(dim=1)
        if self.rescores_close_calls:
            top = with_two_classes(logits).topk(2).values
            clear &= top[:, 0] - top[:, 1] > self.margin
        return np.flatnonzero(~clear.cpu().numpy())
