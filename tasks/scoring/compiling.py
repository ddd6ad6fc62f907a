"""`torch.compile` for a fast twin, at one batch shape and in one precision."""

from collections.abc import Callable

import torch
from torch import nn

from tasks.core.devices import half_precision
from tasks.scoring import fast_paths

HALF_ERROR_FACTOR = 4.0  # a compiled twin rounds in other places than the eager one, but not much more


class NotCompiled(Exception):
    """Why the eager twin is used instead."""


def compiled_twin(
    fast: nn.Module, batch: torch.Tensor, expected: torch.Tensor, half: bool, timed: bool
) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """A compiled `fast` for batches like this one, whose float32 logits are `expected`. None if it is no faster.

    Running out of memory in the eager twin is raised as it is, so that the caller can try a smaller batch.
    """
    # Models of one class share PyTorch's cache of eight variants, and a full cache silently means eager code.
    torch.compiler.reset()
    compiled = torch.compile(fast, dynamic=False)
    with half_precision(batch.device, half):
        eager = fast(batch).float()
        finite = eager.isfinite().all(dim=1, keepdim=True)  # the scorer deals with overflows
        allowed = HALF_ERROR_FACTOR * float(torch.where(finite, eager - expected, 0).abs().max()) if half else 0.0
        if cause := fast_paths.fault(lambda: torch.where(finite, compiled(batch), expected), expected, allowed):
            raise NotCompiled(cause)
        if timed and not fast_paths.is_faster(lambda: compiled(batch), lambda: fast(batch), batch.device):
            return None
    return compiled
