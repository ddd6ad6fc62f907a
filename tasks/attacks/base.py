"""`AttackMethod`, the base class of the ways in which the `attack` evaluation searches for each image's patch."""

from typing import Any

from tasks.attacks.batch import AttackBatch
from tasks.core.errors import InputError
from tasks.core.registry import ATTACK_METHODS, Component

DEFAULT_METHOD = "gradient"


class AttackMethod(Component):
    """Base class of attack methods, which search for a patch and a position that fool the model on each image.

    To write one, subclass this, set `kind`, write `run`, and decorate the class with `masksweep.register`. Annotated
    attributes become its settings. Its kind is then a value of `method` in the evaluation `attack`.
    """

    registry = ATTACK_METHODS

    def run(self, batch: AttackBatch) -> None:
        """Attack the images in `batch.standing`, and end by submitting the best patches for those that still stand."""
        raise NotImplementedError

    def passes(self) -> float:
        """Return the most forward passes per view of an image, for estimates of time. A gradient counts as three."""
        return 1000

    @classmethod
    def check_class(cls) -> None:
        """Raise `InputError` if the class lacks `run`."""
        if cls.run is AttackMethod.run:
            raise InputError(f"{cls.__name__} must define run.")

    @classmethod
    def explain(cls, error: Any) -> str:
        """Turn a validation error into a message, which names the right method for a setting that is another's."""
        return cls.misplaced_setting(error, "method") or super().explain(error)
