"""A running check on a scorer: a fixed sample of its masked images is scored again with the unmodified model.

This is the second line of defence, behind the checks that admit each optimisation and the check of the model's purity.
"""

from collections.abc import Callable

import numpy as np
import torch

from tasks.core.boxes import joined_views
from tasks.core.devices import half_precision, upload
from tasks.core.errors import InputError
from tasks.core.rounding import allowed_error
from tasks.scoring.fast_paths import TOLERANCE

SAMPLE_INTERVAL = 257  # a prime, so that the sample does not keep to one mask or one place in a batch
VIEWS_PER_CHECK = 8
# Shares of the logits' size. They are wider than the first check's tolerance, because a miss here ends the evaluation.
ROUNDING = 10 * TOLERANCE
HALF_ROUNDING = 0.1
HALF_ERROR_FACTOR = 4.0  # times the unmodified model's own half-precision error, allowed on top


class AuditFailed(InputError):
    """Raised when logits that were already returned for masked images differ from the unmodified model's."""


class Audit:
    """A spot check of the optimised model, which runs every 257th masked image again through the unmodified model."""

    def __init__(self, mixed: bool) -> None:
        self.mixed = mixed
        self.enabled = False
        """False for a model that is not a function of one image, whose logits cannot be reproduced."""
        self.spread: torch.Tensor | None = None
        """How far each class's logit is known to move from image to image."""
        self.views_checked = 0
        self._views_to_skip = 0
        self._allowed_errors: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._boxes: list[np.ndarray] = []
        self._logits: list[torch.Tensor] = []

    @property
    def is_due(self) -> bool:
        """Return whether enough masked images have been collected to be worth running through the unmodified model."""
        return sum(map(len, self._logits)) >= VIEWS_PER_CHECK

    def restart(self) -> None:
        """Discard the collected sample, and start a new one with the next masked image that is scored."""
        self._views_to_skip = 0
        self._discard_sample()

    def collect(self, logits: torch.Tensor, boxes: np.ndarray, views_at: Callable[[np.ndarray], torch.Tensor]) -> None:
        """Keep every 257th row of the logits [V, classes] for a later check, with its boxes and its masked image.

        `views_at` builds the masked images for the given row numbers.
        """
        if not self.enabled:
            return
        rows = np.arange(self._views_to_skip, len(logits), SAMPLE_INTERVAL)
        self._views_to_skip = (self._views_to_skip - len(logits)) % SAMPLE_INTERVAL
        if len(rows):
            self._views.append(views_at(rows))
            self._boxes.append(boxes[rows])
            self._logits.append(logits[upload(rows, logits.device)])

    def check(self, plain: Callable[[torch.Tensor, np.ndarray], torch.Tensor]) -> None:
        """Score the collected images again, and raise `AuditFailed` if any logit differs by more than rounding.

        `plain` returns the unmodified model's logits for any number of masked images, given with their boxes.
        """
        if not self._views:
            return
        views, boxes, returned = self._take_sample()
        self.views_checked += len(views)
        expected = plain(views, boxes)
        expected_in_half = expected
        if self.mixed:
            with half_precision(views.device):
                expected_in_half = plain(views, boxes)
        allowed = allowed_error(expected, HALF_ROUNDING if self.mixed else ROUNDING, self.spread).amax(dim=0)
        if self._allowed_errors is not None:
            allowed = torch.maximum(self._allowed_errors, allowed)
        self._allowed_errors = allowed
        # A NaN counts as no error here, because the code that uses the logits refuses it.
        errors = (returned - expected).nan_to_num(0, 0, 0).abs()
        half_errors = (expected_in_half - expected).nan_to_num(0, 0, 0).abs()
        too_large = errors > allowed + HALF_ERROR_FACTOR * half_errors.max()
        error = float(torch.where(too_large, errors, 0).max())
        if error:
            raise AuditFailed(
                f"AUDIT FAILED: a view that was scored again with the plain model differs by {error:.2g} in its "
                "logits. Either the model is not a function of one image, or masksweep has a bug: please report it. "
                "To tell which, add a forward hook that does nothing: such a model is run exactly as it is."
            )

    def _take_sample(self) -> tuple[torch.Tensor, np.ndarray, torch.Tensor]:
        """Remove and return the collected masked images, their boxes (padded with empty ones) and their logits."""
        sample = torch.cat(self._views), joined_views(self._boxes), torch.cat(self._logits)
        self._discard_sample()
        return sample

    def _discard_sample(self) -> None:
        self._views = []
        self._boxes = []
        self._logits = []
