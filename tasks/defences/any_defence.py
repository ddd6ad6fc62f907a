"""What certified defences and purifiers have in common: their registry, their checks, and the patch that they face."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from tasks.core.errors import InputError
from tasks.core.registry import DEFENCES, Component
from tasks.core.settings import Fill, MaskFill, patch_size, pixels
from tasks.core.sizes import MaskUnit, Size

_RESERVED = ("patch", "fill", "precision", "defence", "name", "metric", "drop_tokens", "exhaustive", "images", "labels")
"""Keys that stand beside a defence's settings in a sweep file, a saved model or a call of the API."""
_THREATS = ("patches", "shape")
"""Settings that widen what a certificate is said to cover, which only the built-in defences can have."""
_WRITTEN_BY_USERS = {"kind", "long_name", "promise", "version", "predict", "certify", "purify"}


class AnyDefence(Component):
    """Base class of everything that a sweep file can name under `defence`: a `Defence` or a `Purifier`."""

    registry = DEFENCES
    certifies: ClassVar[bool]
    """Whether the defence gives certificates. If not, it can only be attacked."""
    long_name: ClassVar[str] = ""
    """What tables call the defence, if not by its kind."""
    fills: ClassVar[tuple[MaskFill, ...]] = ("mean", "black", "drop")
    """The values that a sweep's `fill` may have. The first is the default, and the colour that goes with "drop"."""
    levels: ClassVar[dict[str, list[Any]]] = {}
    """The values that its evaluation sweeps over, for each setting that the sweep file leaves out."""
    report_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that only add to its evaluation's results, and change no prediction or certificate."""

    @classmethod
    def check_class(cls) -> None:
        """Raise `InputError` if one of the class's settings or helpers has a reserved name."""
        for key, field in cls.model_fields.items():
            if key in _RESERVED or (key in _THREATS and not cls.is_built_in()):
                hint = " The patch's size is views.patch." if key == "patch" and cls.certifies else ""
                raise InputError(f"{cls.__name__} cannot have a setting called '{key}'. Give it another name.{hint}")
            if field.alias or field.validation_alias:
                raise InputError(f"the setting '{key}' of {cls.__name__} cannot have an alias. Remove the alias.")
        if not cls.is_built_in():
            cls._check_own_names()

    @classmethod
    def _check_own_names(cls) -> None:
        """Raise `InputError` if a plug-in's setting or helper would replace a member that masksweep relies on."""
        ours = next(base for base in cls.__mro__ if AnyDefence in base.__bases__)
        own = {name for base in cls.__mro__ if base not in ours.__mro__ for name in vars(base)}
        taken = {name for name in set(dir(ours)) - set(dir(BaseModel)) if not name.startswith("_")}
        clashes = (own | cls.model_fields.keys()) & (taken - _WRITTEN_BY_USERS)
        if clashes:
            raise InputError(
                f"{cls.__name__} cannot define '{min(clashes)}', which masksweep uses. Give it another name."
            )

    @classmethod
    def explain(cls, error: Any) -> str:
        """Turn a validation error into a message, which names the right defence for a setting that is another's."""
        return cls.misplaced_setting(error, "defence") or super().explain(error)

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        """Create the defence, raising `InputError` instead of pydantic's error if a setting is invalid."""
        try:
            return cls(**settings)
        except ValidationError as error:
            raise InputError(cls.explain(error.errors()[0])) from None

    def colour(self, fill: MaskFill) -> Fill:
        """Return the colour of masked pixels for a sweep's `fill`. With "drop", partly masked tokens still need one."""
        if fill != "drop":
            return fill
        return "black" if self.fills[0] == "black" else "mean"

    def needs_only_top_class(self) -> bool:
        """Tell whether the defence reads only each view's top class. Only then can it run in mixed precision."""
        return False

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
