"""The scorer's check that a model is pure: that its logits for an image depend on that image alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tasks.models import purity
from tasks.scoring.admission import is_stock


class PurityGuard:
    """Finds out whether a model's logits for an image depend on that image alone, and refuses the model if not.

    Certificates and optimisations both rely on that. A model that fails can still be trained and run, as it is.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._verdict = purity.Purity(None)
        self._has_own_code = True

    @property
    def is_pure(self) -> bool:
        """Whether the model passed the tests that its logits for an image depend on that image alone."""
        return self._verdict.fault is None

    @property
    def spread(self) -> torch.Tensor | None:
        """Each class's largest minus its smallest logit [classes] on the images used to test the model, or None."""
        return self._verdict.spread

    def examine(self, image: torch.Tensor, batch_size: int) -> None:
        """Test whether the model is random, keeps state between calls, or lets a batch's images affect each other.

        `image` [1, C, H, W] is a sample input. The outcome is kept for `is_pure` and `required`.
        """
        self._has_own_code = not is_stock(self._model)
        self._verdict = purity.examine(self._model, image, self._has_own_code, batch_size)

    @contextmanager
    def required(self, probe: Callable[[], torch.Tensor]) -> Iterator[None]:
        """Return a context that raises `InputError` if the model's logits depend on more than its input image.

        It raises on entry if `examine` found a fault. A model with the user's own code could hide state, so it is also
        refused on exit if `probe`, which returns its logits for one fixed image, gives a different result than on
        entry.
        """
        if self._verdict.fault is not None:
            raise purity.refusal(self._verdict.fault)
        before = probe() if self._has_own_code else None
        yield
        if before is not None and purity.differ(probe(), before, self._verdict.spread):
            self._verdict = purity.Purity(purity.CHANGES)
            raise purity.refusal(purity.CHANGES)
