"""The built-in defences with their settings. Their rules are in the modules that `build` takes them from."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypedDict

import numpy as np
from pydantic import Field, model_validator

from tasks.core.boxes import covers_patch
from tasks.core.registry import register
from tasks.core.settings import Masks, Pixels, Positive, Share, added_later, patch_area, patch_size
from tasks.core.sizes import MaskUnit, Size
from tasks.defences.base import Defence
from tasks.defences.cascade import LEAST_MASKS, Cascade
from tasks.defences.certifier import MaskingCertifier
from tasks.defences.claims import RIGHT, RIGHT_OR_ALERT, Preference
from tasks.defences.detection import Detector
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import bounding_shapes, boxes_for_any_shape, covering_set
from tasks.defences.smoothing import Smoothing
from tasks.defences.view_lists import MaskUnions

Patches = Annotated[Positive, Field(le=4)]
Shape = Literal["given", "any"]
Inference = Literal["majority", "challenger"]
AlertRule = Literal["minority_reports", "hicert"]
QUICK_MASKS = 3


class DefenceKeywords(TypedDict, total=False):
    """The types of the built-in defences' settings, which `masksweep.certify` takes as keyword arguments."""

    patches: int
    shape: Shape
    inference: Inference
    cascade: float | None
    positions: bool
    rule: AlertRule
    threshold: float
    band: int
    stride: int


class CoveringDefence(Defence):
    """Base class of the defences that use a grid of masks, of which one hides the patch wherever it is."""

    masks: Masks = 6
    """The number of masks per side, so 6 gives a grid of 36."""
    patches: Patches = added_later(1, old=1, description="How many patches the attacker may place.")
    shape: Shape = added_later(
        "given",
        old="given",
        description="given defends against the patch's own shape, and any against every rectangle of its area.",
    )

    def certifier(self, patch: str, image: Size, unit: MaskUnit) -> MaskingCertifier[Any]:
        """Make what `build` returns, without its cache and its check."""
        raise NotImplementedError

    def build(self, patch: str, image: Size, unit: MaskUnit) -> MaskingCertifier[Any]:
        return _built(self, patch, image, unit)

    def boxes(self, patch: str, image: Size, unit: MaskUnit) -> np.ndarray:
        """Return the masks [M, 4] that cover the patch."""
        if self.shape == "any":
            return boxes_for_any_shape(image, patch_area(patch, image), self.masks, unit)
        return covering_set(image, patch_size(patch, image), self.masks, unit).boxes

    def settled_patch(self, patch: str, image: Size) -> str:
        in_pixels = super().settled_patch(patch, image)  # also checks that the patch is valid
        return patch if self.shape == "any" else in_pixels

    def patch_count(self) -> int:
        return self.patches

    def patch_shapes(self, patch: str, image: Size) -> list[Size]:
        if self.shape != "any":
            return super().patch_shapes(patch, image)
        area = patch_area(patch, image)
        shapes = [(min(height, area // width), width) for height, width in bounding_shapes(image, area, self.masks)]
        return sorted(dict.fromkeys(shapes), key=sum)

    def mask_grid(self, patch: str, image: Size, unit: MaskUnit) -> Size | None:
        return None if self.shape == "any" else covering_set(image, patch_size(patch, image), self.masks, unit).shape

    def describe(self, patch: str, image: Size, unit: MaskUnit) -> str:
        grid = self.mask_grid(patch, image, unit)
        return f"{grid[0]}x{grid[1]} masks" if grid else f"{len(self.boxes(patch, image, unit))} masks"


@lru_cache(16)
def _built(defence: CoveringDefence, patch: str, image: Size, unit: MaskUnit) -> MaskingCertifier[Any]:
    certifier = defence.certifier(patch, image, unit)
    for views, _ in certifier.views.parts:
        assert isinstance(views, MaskUnions)
        views.check_something_remains(image, unit)
    return certifier


@register
class DoubleMaskingDefence(CoveringDefence):
    """Certify against a patch by double masking; report undefended, defended and certified accuracy."""

    kind = "certify"
    long_name = "double masking"
    promise = RIGHT
    report_settings = ("positions",)

    inference: Inference = added_later(
        "majority",
        old="majority",
        description="How double masking predicts. challenger has the same certificate, and needs fewer forward passes.",
    )
    cascade: Share | None = added_later(
        None,
        old=None,
        description="A confidence, such as 0.95, from which a coarse view stands for the finer ones. It saves most "
        "forward passes, and makes another classifier.",
    )
    positions: bool = added_later(
        False, old=False, description="Also report the share of patch positions at which each image is provably safe."
    )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.positions and (self.patches > 1 or self.shape == "any"):
            raise ValueError("positions is defined for one patch of a given shape. Remove it, or patches and shape.")
        if self.cascade is None:
            return self
        if self.cascade == 0:
            raise ValueError("cascade must be above 0, such as 0.95. For plain double masking, leave it out.")
        if self.shape == "any":
            raise ValueError("cascade needs one grid of masks, and shape: any has several. Remove one of the two.")
        if self.masks < LEAST_MASKS:
            raise ValueError(
                f"cascade needs at least {LEAST_MASKS} masks per side, since {self.masks}x{self.masks} has no coarser "
                "level. Ask for more masks, or remove cascade."
            )
        return self

    def certifier(self, patch: str, image: Size, unit: MaskUnit) -> DoubleMasking:
        boxes = self.boxes(patch, image, unit)
        grid = self.mask_grid(patch, image, unit)
        challenger = self.inference == "challenger"
        covers = covers_patch(boxes, image, patch_size(patch, image)) if self.positions else None
        if self.cascade is None or grid is None:
            return DoubleMasking(boxes, self.patches, challenger, covers)
        return Cascade(boxes.reshape(*grid, 4), self.cascade, self.patches, challenger, covers)

    def result_columns(self) -> dict[str, type]:
        columns = {"undefended": int, "defended": int, "certified": bool, "one_mask": list, "failing_pair": list}
        positions = {"certified_positions": float} if self.positions else {}
        return columns | {"passes": int} | positions

    def needs_only_top_class(self) -> bool:
        return self.cascade is None

    def preference(self) -> Preference:
        return Preference.DOUBLE_MASKING if self.cascade is None else Preference.CASCADE

    def cost_setting(self) -> str | None:
        return None if self.cascade is None else "cascade"

    def describe(self, patch: str, image: Size, unit: MaskUnit) -> str:
        text = super().describe(patch, image, unit)
        if self.cascade is not None:
            text += f" in a cascade at a confidence of {self.cascade}"
        if self.inference == "challenger":
            text += " and the challenger game"
        return text

    def for_tuning(self) -> Iterator[Defence]:
        same_certificate = self.model_copy(update={"inference": "majority", "positions": False})
        # Against more patches, so few masks certify nothing. A cascade is about as quick as they are.
        if self.patches == 1 and self.cascade is None:
            yield same_certificate.model_copy(update={"masks": QUICK_MASKS})
        yield same_certificate


@register
class DetectionDefence(CoveringDefence):
    """Certify a detector, which gives a label or an alert: no patch may cause a wrong label without an alert."""

    kind = "detect"
    long_name = "detection"
    promise = RIGHT_OR_ALERT
    levels = {"rule": ["minority_reports", "hicert"], "threshold": [0.5, 0.8]}

    rule: AlertRule = "hicert"
    """minority_reports alerts if a masked prediction confidently disagrees; hicert if one disagrees or is unsure."""
    threshold: Share = 0.8
    """The top softmax value that divides confident masked predictions from unsure ones."""

    def certifier(self, patch: str, image: Size, unit: MaskUnit) -> Detector:
        return Detector(self.boxes(patch, image, unit), self.rule, self.threshold, self.patches)

    def result_columns(self) -> dict[str, type]:
        return {"undefended": int, "alert": bool, "certified": bool, "passes": int}

    def preference(self) -> Preference:
        return Preference.DETECTION

    def describe(self, patch: str, image: Size, unit: MaskUnit) -> str:
        masks = super().describe(patch, image, unit)
        return f"{masks} and the alert rule {self.rule} at a threshold of {self.threshold:g}"


@register
class SmoothingDefence(Defence):
    """Certify by derandomised smoothing: bands of columns vote, and the true class must win under any patch."""

    kind = "smooth"
    long_name = "smoothing"
    promise = RIGHT
    fills = ("black", "drop")
    levels = {"band": [19], "stride": [1]}

    band: Pixels = 19
    """The width in pixels of the band of columns that the model sees for each vote."""
    stride: Pixels = 1
    """The pixels from the start of one band to the start of the next."""

    def build(self, patch: str, image: Size, unit: MaskUnit) -> Smoothing:
        return Smoothing(image, patch_size(patch, image)[1], self.band, self.stride)

    def result_columns(self) -> dict[str, type]:
        return {"defended": int, "certified": bool, "certified_by_margin": bool, "passes": int}

    def needs_only_top_class(self) -> bool:
        return True

    def preference(self) -> Preference:
        return Preference.SMOOTHING

    def describe(self, patch: str, image: Size, unit: MaskUnit) -> str:
        return f"bands of {self.band} px at a stride of {self.stride}"
