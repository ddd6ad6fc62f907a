"""How a training talks to whoever runs it."""

import math

from torch import nn

from tasks.core.values import Curve, Validation


class Supervisor:
    """This one keeps nothing, measures nothing and never stops it."""

    checkpoint_seconds = math.inf
    pause_after: int | None = None
    """The masked epoch after which the training saves a checkpoint and returns."""

    def load_checkpoint(self) -> bytes | None:
        return None

    def save_checkpoint(self, data: bytes) -> None:
        """Called on the first replica only, from a thread of its own."""

    def load_unmasked(self) -> tuple[bytes, Curve] | None:
        """The weights and the curve after the unmasked phase, if another training has been through it."""
        return None

    def save_unmasked(self, model: nn.Module, curve: Curve) -> None:
        """Called on the first replica only."""

    def validate(self, model: nn.Module) -> Validation:
        """Called on the first replica after each epoch that learns. It must leave the model as it is."""
        return {}

    def wants_stop(self) -> bool:
        return False

    def report(self, share_done: float, curve: Curve) -> None:
        """Called after every step."""
