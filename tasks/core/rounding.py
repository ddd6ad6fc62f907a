"""Telling rounding from a real difference, between two computations of the same logits."""

import torch

ORDINARY_LOGIT = 30.0  # trained classifiers' logits stay under this
OWN_ROUNDING = 2e-6  # of a logit's own size: some sixteen steps of float32


def _finite(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().nan_to_num(0, 0, 0)


def spread_of(logits: torch.Tensor) -> torch.Tensor:
    """How far each class's logit [classes] moves between the rows of logits [V, classes]."""
    return _finite(logits).amax(dim=0) - _finite(logits).amin(dim=0)


def allowed_error(expected: torch.Tensor, share: float, spread: torch.Tensor | None = None) -> torch.Tensor:
    """How far each of the logits [V, classes] may be off: `share` of the size of the logits that make the decision.

    For an ordinary model that size is its largest logit. But one huge logit, or a huge offset on all of them, must not
    excuse errors in the rest. So the size is capped by the runner-up, unless the class's logit really moves that far
    from image to image. `spread` says how far it has been seen to move on other images than these.
    """
    logits = _finite(expected)
    largest = logits.abs().amax()
    runner_up = logits.topk(min(2, logits.shape[1])).values[:, -1].abs().amax()
    moves = spread_of(logits) if spread is None else torch.maximum(spread_of(logits), spread)
    size = torch.maximum(moves, (100 * runner_up).clamp(max=ORDINARY_LOGIT))
    return share * torch.minimum(size, largest) + OWN_ROUNDING * logits.abs()
