"""`Defence`, the base class of the built-in defences and of users' own."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.core.registry import DEFENCES, Component
from tasks.core.settings import Fill, MaskFill, patch_size, pixels
from tasks.core.sizes import MaskUnit, Size
from tasks.core.values import DefenceSettings
from tasks.defences.certifier import Certifier
from tasks.defences.claims import DEFAULT_DEFENCE, RIGHT_OR_ALERT, Preference, Promise, describe_rule
from tasks.defences.plugin_certifier import PluginCertifier
from tasks.defences.views import Views

_RESERVED = ("patch", "fill", "precision", "defence", "name", "metric", "drop_tokens", "exhaustive", "images", "labels")
"""Keys that stand beside a defence's settings in a sweep file, a saved model or a call of the API."""
_THREATS = ("patches", "shape")
"""Settings that widen what a certificate is said to cover, which only the built-in defences can have."""
_WRITTEN_BY_USERS = {"kind", "promise", "version", "predict", "certify"}


class Defence(Component):
    """Base class of certified defences: rules that predict and certify from the model's logits for masked images.

    To write one, subclass this, set `kind` and `promise`, write `predict` and `certify`, and decorate the class with
    `masksweep.register`. Annotated attributes become its settings. Its kind is then an evaluation, and a value of
    `defence` in the attacks and in `DefendedModel`.

    masksweep cannot prove that your rule keeps its promise. Test it with the `attack` evaluation.
    """

    registry = DEFENCES
    promise: ClassVar[Promise]
    """What a certificate guarantees under any patch: "right" (the correct label) or "right or an alert"."""
    fills: ClassVar[tuple[MaskFill, ...]] = ("mean", "black", "drop")
    """The values that a sweep's `fill` may have. The first is the default, and the colour that goes with "drop"."""
    levels: ClassVar[dict[str, list[Any]]] = {}
    """The values that its evaluation sweeps over, for each setting that the sweep file leaves out."""
    report_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that only add to its evaluation's results, and change no prediction or certificate."""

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
        for key, field in cls.model_fields.items():
            if key in _RESERVED or (key in _THREATS and not cls.is_built_in()):
                hint = " The patch's size is views.patch." if key == "patch" else ""
                raise InputError(f"{cls.__name__} cannot have a setting called '{key}'. Give it another name.{hint}")
            if field.alias or field.validation_alias:
                raise InputError(f"the setting '{key}' of {cls.__name__} cannot have an alias. Remove the alias.")
        if not cls.is_built_in():
            cls._check_own_names()

    @classmethod
    def _check_own_names(cls) -> None:
        """Raise `InputError` if a plug-in's setting or helper would replace a member that masksweep relies on."""
        own = {name for base in cls.__mro__ if base not in Defence.__mro__ for name in vars(base)}
        taken = {name for name in set(dir(Defence)) - set(dir(BaseModel)) if not name.startswith("_")}
        clashes = (own | cls.model_fields.keys()) & (taken - _WRITTEN_BY_USERS)
        if clashes:
            raise InputError(
                f"{cls.__name__} cannot define '{min(clashes)}', which masksweep uses. Give it another name."
            )

    @classmethod
    def others_with(cls, key: str) -> list[str]:
        """List the kinds of the other defences that have a setting of this name."""
        return [kind for kind, other in DEFENCES.all().items() if key in other.model_fields and other is not cls]

    @classmethod
    def explain(cls, error: Any) -> str:
        """Turn a validation error into a message, which names the right defence for a setting that is another's."""
        if error["type"] == "extra_forbidden":
            key = error["loc"][-1]
            owners = cls.others_with(key)
            if owners:
                return f"{key} is a setting of defence: {' or '.join(owners)}, not of {cls.kind}. Remove it."
        return super().explain(error)

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        """Create the defence, raising `InputError` instead of pydantic's error if a setting is invalid."""
        try:
            return cls(**settings)
        except ValidationError as error:
            raise InputError(cls.explain(error.errors()[0])) from None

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

    def colour(self, fill: MaskFill) -> Fill:
        """Return the colour of masked pixels for a sweep's `fill`. With "drop", partly masked tokens still need one."""
        if fill != "drop":
            return fill
        return "black" if self.fills[0] == "black" else "mean"

    def result_columns(self) -> dict[str, type]:
        """Return the attributes of its verdicts that become columns of the per-image results, with their types."""
        alert: dict[str, type] = {"alert": bool} if self.promise == RIGHT_OR_ALERT else {}
        return {"undefended": int, "defended": int, **alert, "certified": bool, "passes": int}

    def needs_only_top_class(self) -> bool:
        """Tell whether the defence reads only each view's top class. Only then can it run in mixed precision."""
        return False

    def preference(self) -> Preference:
        """Return how readily `save-model` chooses this defence, if the model was certified with several."""
        return Preference.PLUG_IN

    def cost_setting(self) -> str | None:
        """Name the setting, if any, that trades accuracy for forward passes. Reports join its values into a curve."""
        return None

    def settled_patch(self, patch: str, image: Size) -> str:
        """Return a patch setting in the form that results and saved models keep, which is usually in pixels."""
        return pixels(patch_size(patch, image))

    def patch_count(self) -> int:
        """Return how many patches the defence withstands at once."""
        return 1

    def patch_shapes(self, patch: str, image: Size) -> list[Size]:
        """List the patch shapes that an attack should try, the squarest first."""
        return [patch_size(patch, image)]

    def mask_grid(self, patch: str, image: Size, unit: MaskUnit) -> Size | None:
        """Return the rows and columns of masks that its setting `masks` really gives, or None if that is not known."""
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
