"""The callbacks through which a training saves checkpoints, validates, reports progress and is told to stop."""

import math

from torch import nn

from tasks.core.values import Curve, Validation


class TrainingHooks:
    """Callbacks that a training calls for checkpoints, validation, progress and stopping. The defaults do nothing."""

    checkpoint_seconds = math.inf
    """The time between checkpoints."""
    pause_after: int | None = None
    """The masked epoch after which the training saves a checkpoint and returns."""

    def load_checkpoint(self) -> bytes | None:
        """Return the latest checkpoint to resume from, or None to start from the beginning."""
        return None

    def save_checkpoint(self, data: bytes) -> None:
        """Store a checkpoint. This is called on the first replica only, from a background thread."""

    def load_unmasked(self) -> tuple[bytes, Curve] | None:
        """Return the weights and training curve after the initial epochs without masks, or None if none are stored.

        Trainings that begin alike share those epochs, so another one may have run them already.
        """
        return None

    def save_unmasked(self, model: nn.Module, curve: Curve) -> None:
        """Store the model and training curve after the unmasked epochs, for other trainings to start from.

        This is called on the first replica only.
        """

    def validate(self, model: nn.Module) -> Validation:
        """Measure the model on held-out images without changing it, and return the metrics for the training curve.

        This is called on the first replica only, after each epoch that updates the weights.
        """
        return {}

    def wants_stop(self) -> bool:
        """Return whether the training should save a checkpoint and stop after the current batch."""
        return False

    def report(self, share_done: float, curve: Curve) -> None:
        """Receive the training's progress after every batch: the share of the work done, and the curve so far."""
