"""`Defence`, the base class of the built-in certified defences and of users' own."""

from collections.abc import Iterator
from typing import Any, ClassVar, get_args

import numpy as np

from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.core.settings import patch_size
from tasks.core.sizes import MaskUnit, Size
from tasks.core.values import DefenceSettings
from tasks.defences.any_defence import AnyDefence
from tasks.defences.certifier import Certifier
from tasks.defences.claims import DEFAULT_DEFENCE, RIGHT_OR_ALERT, Preference, Promise, describe_rule
from tasks.defences.plugin_certifier import PluginCertifier
from tasks.defences.views import Views


class Defence(AnyDefence):
    """Base class of certified defences: rules that predict and certify from the model's logits for masked images.

    To write one, subclass this, set `kind` and `promise`, write `predict` and `certify`, and decorate the class with
    `masksweep.register`. Annotated attributes become its settings. Its kind is then an evaluation, and a value of
    `defence` in the attacks and in `DefendedModel`.

    masksweep cannot prove that your rule keeps its promise. Test it with the `attack` evaluation.
    """

    certifies = True
    promise: ClassVar[Promise]
    """What a certificate guarantees under any patch: "right" (the correct label) or "right or an alert"."""

    def predict(self, views: Views) -> Any:
        """Return the label [N] of each image, or `masksweep.ALERT`, as an array or tensor of whole numbers.

        An image's label must depend only on that image's own logits, and never on chance.
        """
        raise NotImplementedError

    def certify(self, views: Views, labels: np.ndarray) -> Any:
        """Flag the images [N] for which `predict` keeps the `promise`, wherever the patch is and whatever it shows.

        Args:
            views: The same images as `predict` got. Views that it asked for are not scored again.
            labels: The true class numbers [N].
        """
        raise NotImplementedError

    # Checks

    @classmethod
    def check_class(cls) -> None:
        """Raise `InputError` if the class lacks its promise or a method, or uses a reserved name."""
        if getattr(cls, "promise", None) not in get_args(Promise):
            raise InputError(f"{cls.__name__} must set promise = {' or '.join(map(repr, get_args(Promise)))}.")
        for method in ("predict", "certify"):
            if getattr(cls, method) is getattr(Defence, method) and cls.build is Defence.build:
                raise InputError(f"{cls.__name__} must define {method}.")
        super().check_class()

    @classmethod
    def plugin_digest(cls) -> str | None:
        """Return a digest of a plug-in defence's kind and code, or None for a built-in defence."""
        return None if cls.is_built_in() else digest_of(cls.code())

    # What masksweep needs to know of a defence. Only the built-in defences override these.

    def build(self, patch: str, image: Size, unit: MaskUnit) -> Certifier[Any]:
        """Set the defence up for a patch such as "3%", and for inputs of this height and width.

        `unit` says whether masks are made of pixels, or of whole tokens or windows.

        Raises:
            InputError: The settings cannot work at this size, or would need too many masked views of each image.
        """
        return PluginCertifier(self, self.kind, self.promise == RIGHT_OR_ALERT, image, patch_size(patch, image), unit)

    def result_columns(self) -> dict[str, type]:
        """Return the attributes of its verdicts that become columns of the per-image results, with their types."""
        alert: dict[str, type] = {"alert": bool} if self.promise == RIGHT_OR_ALERT else {}
        return {"undefended": int, "defended": int, **alert, "certified": bool, "passes": int}

    def preference(self) -> Preference:
        """Return how readily `save-model` chooses this defence, if the model was certified with several."""
        return Preference.PLUG_IN

    def cost_setting(self) -> str | None:
        """Name the setting, if any, that trades accuracy for forward passes. Reports join its values into a curve."""
        return None

    def describe(self, patch: str, image: Size, unit: MaskUnit) -> str:
        """Describe how the defence works, as in "6x6 masks and the challenger game"."""
        return describe_rule(self.saved(patch))

    def for_tuning(self) -> Iterator["Defence"]:
        """Yield defences by whose certified accuracy tuning can rank models for this one, the quickest first."""
        yield self

    def saved(self, patch: str) -> DefenceSettings:
        """Return the defence's kind and settings, with the patch, as a saved model stores them.

        Settings are stored even at their defaults, so that changing a default cannot change a saved defence.
        """
        kind = {} if self.kind == DEFAULT_DEFENCE else {"defence": self.kind}
        settings = {key: value for key, value in self.identity().items() if key not in self.report_settings}
        return kind | {"patch": patch} | settings
