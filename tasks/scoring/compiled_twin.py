"""Compilation of a model's optimised copy with `torch.compile`, checked against the unmodified model."""

from collections.abc import Callable

import torch
from torch import nn

from tasks.core.devices import half_precision
from tasks.scoring import fast_paths
from tasks.scoring.path_log import COMPILED, FastPathLog
from tasks.scoring.precision import PrecisionGuard

HALF_ERROR_FACTOR = 4.0  # compiled code rounds in other places than eager code, but not much more

Forward = Callable[[torch.Tensor], torch.Tensor]


class CompiledTwin:
    """The `torch.compile` form of a model's optimised copy, for one batch size and one precision.

    It is compiled when the first batch that can use it comes, and again if the batch size has had to shrink.
    """

    def __init__(self, twin: nn.Module, must_be_faster: bool, guard: PrecisionGuard, paths: FastPathLog) -> None:
        self._twin = twin
        self._must_be_faster = must_be_faster
        self._guard = guard
        self._paths = paths
        self._batch_size: int | None = None
        self._forward: Forward | None = None

    def for_batch_size(self, size: int, check_batch: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> Forward | None:
        """Return the compiled model for batches of this size, or None if it is wrong, cannot be built or is no faster.

        `check_batch` returns a batch of that size, and the unmodified model's float32 logits for it.
        """
        if COMPILED in self._paths.dropped:
            return None
        if size != self._batch_size:
            self._forward = self._compile(*check_batch())
            self._batch_size = size
        return self._forward

    def _compile(self, batch: torch.Tensor, expected: torch.Tensor) -> Forward | None:
        """Compile the model for batches like this one, or return None if it then fails to give the `expected` logits.

        Unless compiling was forced, also return None if the compiled model is no faster. If the uncompiled model runs
        out of memory, the error is raised, so that the caller can try a smaller batch.
        """
        # Models of one class share PyTorch's cache of eight variants, and a full cache silently means eager code.
        torch.compiler.reset()
        compiled = torch.compile(self._twin, dynamic=False)
        with half_precision(batch.device, self._guard.mixed):
            if (cause := self._mismatch(compiled, batch, expected)) is not None:
                self._paths.drop(COMPILED, cause)
                return None
            if self._must_be_faster and not fast_paths.is_faster(
                lambda: compiled(batch), lambda: self._twin(batch), batch.device
            ):
                return None
            self._guard.widen_margin(compiled(batch), expected)
        self._paths.used.add(COMPILED)
        return compiled

    def _mismatch(self, compiled: Forward, batch: torch.Tensor, expected: torch.Tensor) -> str | None:
        """Return why the compiled model does not give the `expected` logits for the batch, or None if it does."""
        eager = self._twin(batch).float()
        finite = eager.isfinite().all(dim=1, keepdim=True)  # rows that overflow are left to the precision guard
        allowed = 0.0
        if self._guard.mixed:
            allowed = HALF_ERROR_FACTOR * float(torch.where(finite, eager - expected, 0).abs().max())
        return fast_paths.mismatch(lambda: torch.where(finite, compiled(batch), expected), expected, allowed)
