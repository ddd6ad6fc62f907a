"""Validates a defence's settings from a sweep file, the API or a saved model, and builds the defence from them."""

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
"""The settings that each defence has, apart from `patch`."""


class DefenceKeywords(TypedDict, total=False):
    """The types of the optional defence settings that `masksweep.certify` takes as keyword arguments."""

    patches: int
    shape: Shape
    inference: Inference
    rule: AlertRule
    threshold: float
    band: int
    stride: int


def refuse_foreign_settings(defence: str, given: set[str]) -> None:
    """Raise `ValueError` if any of the given settings belongs only to other defences than the named one."""
    for key in sorted(given - set(SETTINGS_OF[defence])):
        owners = [name for name, keys in SETTINGS_OF.items() if key in keys]
        if owners:
            raise ValueError(f"{key} is a setting of defence: {' or '.join(owners)}, not of {defence}. Remove it.")


class DefenceOptions(Settings):
    """A choice of defence with its validated settings, from which the defence can be built for any input size.

    Each setting is described in the evaluation of the same name as the defence: `Certify`, `Detect` or `Smooth`.
    """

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
    def _check_settings_belong(self) -> Self:
        given = set(self.model_fields_set)
        if self.masks == type(self).model_fields["masks"].default:
            given.discard("masks")  # the API always passes it, even for a defence without masks
        refuse_foreign_settings(self.defence, given)
        return self

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        """Create the options, raising `InputError` instead of pydantic's error if a setting is invalid."""
        try:
            return cls(**settings)
        except ValidationError as error:
            raise InputError(cls.explain(error.errors()[0])) from None

    def saved(self) -> DefenceSettings:
        """Return the defence's settings as a saved model stores them.

        The masks, rule, threshold, band and stride are stored even at their defaults, so that a later release cannot
        change the defence by changing a default.
        """
        fields = type(self).model_fields
        always_saved = {"patch", *SETTINGS_OF[self.defence]} - {"patches", "shape", "inference"}
        values = self.model_dump(mode="json")
        return {key: value for key, value in values.items() if key in always_saved or value != fields[key].default}

    def in_pixels(self, image: Size) -> Self:
        """Return these options with the patch given as a height and width in pixels, for inputs of the size `image`.

        With `shape: any`, the patch is only an area, and the options are returned unchanged.
        """
        size = patch_size(self.patch, image)  # also checks that the patch is valid
        if self.shape == "any":
            return self
        return self.model_copy(update={"patch": pixels(size)})

    def build(self, image: Size, unit: MaskUnit) -> Defence[Any]:
        """Return the defence for inputs of this size. Recent results are cached.

        `unit` says whether masks are made of pixels, or of whole tokens or windows.

        Raises:
            InputError: The settings cannot work at this size, or would need too many masked views of each image.
        """
        return _build_defence(self, image, unit)

    def grid(self, image: Size, unit: MaskUnit) -> Size | None:
        """Return the number of rows and columns of masks really used, or None if the masks do not form one grid."""
        if self.defence == "smooth" or self.shape == "any":
            return None
        return covering_set(image, patch_size(self.patch, image), self.masks, unit).shape

    def patch_shapes(self, image: Size) -> list[Size]:
        """List the patch shapes that an attack should try, the squarest first."""
        if self.shape != "any":
            return [patch_size(self.patch, image)]
        area = patch_area(self.patch, image)
        shapes = [(min(height, area // width), width) for height, width in bounding_shapes(image, area, self.masks)]
        return sorted(dict.fromkeys(shapes), key=sum)

    def describe_method(self, image: Size, unit: MaskUnit) -> str:
        """Describe how the defence works, as in "6x6 masks and the challenger game"."""
        if self.defence == "smooth":
            return f"bands of {self.band} px at a stride of {self.stride}"
        grid = self.grid(image, unit)
        masks = f"{grid[0]}x{grid[1]} masks" if grid else f"{self.build(image, unit).views.singles} masks"
        if self.defence == "detect":
            return f"{masks} and the alert rule {self.rule} at a threshold of {self.threshold:g}"
        if self.inference == "challenger":
            return f"{masks} and the challenger game"
        return masks


@lru_cache(16)
def _build_defence(options: DefenceOptions, image: Size, unit: MaskUnit) -> Defence[Any]:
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
    defence.views.check_something_remains(image, unit)
    return defence
