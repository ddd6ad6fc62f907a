"""Tolerances that tell rounding error from a real difference, when the same logits are computed in two ways."""

import torch

ORDINARY_LOGIT = 30.0  # trained classifiers' logits stay under this
OWN_ROUNDING = 2e-6  # relative to a logit's own size: about sixteen float32 rounding errors


def _finite(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().nan_to_num(0, 0, 0)


def spread_of(logits: torch.Tensor) -> torch.Tensor:
    """Return each class's largest logit minus its smallest [classes], given the logits [V, classes] of V images."""
    return _finite(logits).amax(dim=0) - _finite(logits).amin(dim=0)


def allowed_error(expected: torch.Tensor, share: float, spread: torch.Tensor | None = None) -> torch.Tensor:
    """Return how far each of the `expected` logits [V, classes] may be off and still count as rounding error.

    For an ordinary model, the tolerance is about `share` times the largest absolute logit. It is capped for a model
    with huge logits, so that they do not hide errors in the small ones. The cap is raised for a class whose logit
    varies widely between images. `spread` [classes], if given, is each class's range of logits on other images.
    """
    logits = _finite(expected)
    largest = logits.abs().amax()
    runner_up = logits.topk(min(2, logits.shape[1])).values[:, -1].abs().amax()
    moves = spread_of(logits) if spread is None else torch.maximum(spread_of(logits), spread)
    size = torch.maximum(moves, (100 * runner_up).clamp(max=ORDINARY_LOGIT))
    return share * torch.minimum(size, largest) + OWN_ROUNDING * logits.abs()
