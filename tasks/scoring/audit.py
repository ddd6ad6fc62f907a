"""The second line behind the fast paths and the purity check: a fixed sample of views is scored again, plainly."""

from collections.abc import Callable

import numpy as np
import torch

from tasks.core.devices import half_precision, upload
from tasks.core.errors import InputError
from tasks.core.rounding import allowed_error
from tasks.scoring.fast_paths import TOLERANCE

EVERY = 257  # a prime, so that the sample does not keep to one mask or one place in a batch
AT_ONCE = 8
ROUNDING = 10 * TOLERANCE  # of the logits' size. Wider than the first check's, since a miss here ends the step
HALF_ROUNDING, HALF_ERROR_FACTOR = 0.1, 4.0


class AuditFailed(InputError):
    """Logits that were used differ from the plain model's."""


class Audit:
    """Collects every 257th view that a scorer serves, and compares its logits with the plain model's."""

    def __init__(self, mixed: bool) -> None:
        self.mixed, self.views_checked = mixed, 0
        self._skip = 0
        self.spread: torch.Tensor | None = None
        """How far each class's logit is known to move from image to image."""
        self._allowed: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._boxes: list[np.ndarray] = []
        self._logits: list[torch.Tensor] = []

    def restart(self) -> None:
        """The next view is in the sample."""
        self._skip, self._views, self._boxes, self._logits = 0, [], [], []

    def note(self, logits: torch.Tensor, boxes: np.ndarray, views_at: Callable[[np.ndarray], torch.Tensor]) -> bool:
        """Keep the sample's share of these logits [V, classes] with their views. True if it is time to `check`."""
        rows = np.arange(self._skip, len(logits), EVERY)
        self._skip = (self._skip - len(logits)) % EVERY
        if len(rows):
            self._views.append(views_at(rows))
            self._boxes.append(boxes[rows])
            self._logits.append(logits[upload(rows, logits.device)])
        return sum(map(len, self._logits)) >= AT_ONCE

    def check(self, plain: Callable[[torch.Tensor, np.ndarray], torch.Tensor]) -> None:
        """`plain` gives the plain model's logits for any number of views, given with their boxes."""
        if not self._views:
            return
        views, used = torch.cat(self._views), torch.cat(self._logits)
        most = max(own.shape[1] for own in self._boxes)
        boxes = np.concatenate([np.pad(own, ((0, 0), (0, most - own.shape[1]), (0, 0))) for own in self._boxes])
        self._views, self._boxes, self._logits, self.views_checked = [], [], [], self.views_checked + len(views)
        expected = plain(views, boxes)
        in_half = expected
        if self.mixed:
            with half_precision(views.device):
                in_half = plain(views, boxes)
        allowed = allowed_error(expected, HALF_ROUNDING if self.mixed else ROUNDING, self.spread).amax(dim=0)
        self._allowed = allowed if self._allowed is None else torch.maximum(self._allowed, allowed)
        # Whoever uses a NaN refuses it.
        errors, half_errors = ((own - expected).nan_to_num(0, 0, 0).abs() for own in (used, in_half))
        too_large = errors > self._allowed + HALF_ERROR_FACTOR * half_errors.max()
        if error := float(torch.where(too_large, errors, 0).max()):
            raise AuditFailed(
                f"AUDIT FAILED: a view that was scored again with the plain model differs by {error:.2g} in its "
                "logits. Either the model is not a function of one image, or masksweep has a bug: please report it. "
                "To tell which, add a forward hook that does nothing: such a model is run exactly as it is."
            )
