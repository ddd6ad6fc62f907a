"""Tolerances that tell rounding error from a real difference, when the same logits are computed in two ways."""

import torch

ORDINARY_LOGIT = 30.0  # trained classifiers' logits stay under this
OWN_ROUNDING = 2e-6  # relative to a logit's own size: about sixteen float32 rounding errors


def _finite(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().nan_to_num(0, 0, 0)


def spread_of(logits: torch.Tensor) -> torch.Tensor:
    """Return each class's range [classes], its largest logit minus its smallest, over logits [V, classes]."""
    return _finite(logits).amax(dim=0) - _finite(logits).amin(dim=0)


def allowed_error(expected: torch.Tensor, share: float, spread: torch.Tensor | None = None) -> torch.Tensor:
    """Return how far each of the `expected` logits [V, classes] may be off and still count as rounding error.

    The tolerance is `share` of the size of the logits that decide the prediction. For an ordinary model, that size is
    its largest logit. But one huge logit, or a huge offset on all of them, must not excuse errors in the rest. So the
    size is capped by the runner-up's, unless the class's logit really varies that much from image to image. `spread`
    [classes] says how much it has varied on other images.
    """
    logits = _finite(expected)
    largest = logits.abs().amax()
    runner_up = logits.topk(min(2, logits.shape[1])).values[:, -1].abs().amax()
    moves = spread_of(logits) if spread is None else torch.maximum(spread_of(logits), spread)
    size = torch.maximum(moves, (100 * runner_up).clamp(max=ORDINARY_LOGIT))
    return share * torch.minimum(size, largest) + OWN_ROUNDING * logits.abs()
