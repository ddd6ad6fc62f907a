"""A defence's settings, wherever they come from: a sweep file, the API or a saved model."""

from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, ValidationError, model_validator

from tasks.core.errors import InputError
from tasks.core.settings import Masks, Pixels, Positive, Settings, Share, patch_area, patch_size, pixels
from tasks.core.sizes import MaskUnit, Size
from tasks.core.values import DefenceSettings
from tasks.defences.base import Defence, MaskingDefence
from tasks.defences.detection import Detector
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import bounding_shapes, boxes_for_any_shape, covering_set
from tasks.defences.smoothing import Smoothing

DefenceName = Literal["certify", "detect", "smooth"]
Patches = Annotated[Positive, Field(le=4)]
Shape = Literal["given", "any"]
Inference = Literal["majority", "challenger"]
AlertRule = Literal["minority_reports", "hicert"]
SETTINGS_OF: dict[str, tuple[str, ...]] = {
    "certify": ("masks", "patches", "shape", "inference"),
    "detect": ("masks", "patches", "shape", "rule", "threshold"),
    "smooth": ("band", "stride"),
}


class MoreSettings(TypedDict, total=False):
    """Those that the API takes by keyword."""

    patches: int
    shape: Shape
    inference: Inference
    rule: AlertRule
    threshold: float
    band: int
    stride: int


def refuse_foreign_settings(defence: str, given: set[str]) -> None:
    for key in sorted(given - set(SETTINGS_OF[defence])):
        if owners := [name for name, keys in SETTINGS_OF.items() if key in keys]:
            raise ValueError(f"{key} is a setting of defence: {' or '.join(owners)}, not of {defence}. Remove it.")


class DefenceOptions(Settings):
    """The evaluation of each `defence`'s name describes its settings."""

    defence: DefenceName = "certify"
    patch: str
    masks: Masks = 6
    patches: Patches = 1
    shape: Shape = "given"
    inference: Inference = "majority"
    rule: AlertRule = "hicert"
    threshold: Share = 0.8
    band: Pixels = 19
    stride: Pixels = 1

    @model_validator(mode="after")
    def _all_its_own(self) -> Self:
        always_passed = {"masks"} if self.masks == type(self).model_fields["masks"].default else set()
        refuse_foreign_settings(self.defence, self.model_fields_set - always_passed)
        return self

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        try:
            return cls(**settings)
        except ValidationError as error:
            raise InputError(cls.explain(error.errors()[0])) from None

    def saved(self) -> DefenceSettings:
        """A default that decides the defence is spelled out, so that a later release cannot change it."""
        values = self.model_dump(mode="json")
        always = {"patch", *SETTINGS_OF[self.defence]} - {"patches", "shape", "inference"}
        return {k: v for k, v in values.items() if k in always or v != type(self).model_fields[k].default}

    def in_pixels(self, image: Size) -> Self:
        """A share of any shape stays a share, since it has no sides."""
        sides = pixels(patch_size(self.patch, image))
        return self if self.shape == "any" else self.model_copy(update={"patch": sides})

    def build(self, image: Size, unit: MaskUnit) -> Defence[Any]:
        """Raises `InputError` for settings that cannot work, or that are over the limit on views."""
        return _built(self, image, unit)

    def grid(self, image: Size, unit: MaskUnit) -> Size | None:
        """The masks really used, down and across, if they form one grid."""
        if self.defence == "smooth" or self.shape == "any":
            return None
        return covering_set(image, patch_size(self.patch, image), self.masks, unit).shape

    def patch_shapes(self, image: Size) -> list[Size]:
        """The shapes that an attack tries, the squarest first."""
        if self.shape != "any":
            return [patch_size(self.patch, image)]
        area = patch_area(self.patch, image)
        shapes = [(min(h, area // w), w) for h, w in bounding_shapes(image, area, self.masks)]
        return sorted(dict.fromkeys(shapes), key=sum)

    def threat(self) -> str:
        patches = f"a {self.patch} patch" if self.patches == 1 else f"{self.patches} patches of {self.patch}"
        return patches + " of any shape" * (self.shape == "any")

    def promise(self) -> str:
        """What a certificate says. Only defences with the same promise can be ranked."""
        return f"{'right or an alert' if self.defence == 'detect' else 'right'} under {self.threat()}"

    def method(self, image: Size, unit: MaskUnit) -> str:
        if self.defence == "smooth":
            return f"bands of {self.band} px at a stride of {self.stride}"
        grid = self.grid(image, unit)
        masks = "{}x{} masks".format(*grid) if grid else f"{self.build(image, unit).views.singles} masks"
        if self.defence == "detect":
            return f"{masks} and {self.rule}'s alert at {self.threshold:g}"
        return masks + " and the challenger game" * (self.inference == "challenger")


@lru_cache(16)
def _built(options: DefenceOptions, image: Size, unit: MaskUnit) -> Defence[Any]:
    patch = patch_size(options.patch, image)
    if options.defence == "smooth":
        return Smoothing(image, patch[1], options.band, options.stride)
    if options.shape == "any":
        boxes = boxes_for_any_shape(image, patch_area(options.patch, image), options.masks, unit)
    else:
        boxes = covering_set(image, patch, options.masks, unit).boxes
    defence: MaskingDefence[Any]
    if options.defence == "detect":
        defence = Detector(boxes, options.rule, options.threshold, options.patches)
    else:
        defence = DoubleMasking(boxes, options.patches, options.inference == "challenger")
    defence.views.require_a_remainder(image, unit)
    return defence
