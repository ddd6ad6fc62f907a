"""Defences that answer with the unmasked label or raise an alert: Minority Reports and HiCert."""

from dataclasses import dataclass

import numpy as np

from tasks.core.sizes import Size
from tasks.defences.answers import Inquiry, Rule
from tasks.defences.base import ALERT, MaskingDefence, Verdict
from tasks.defences.views import UNMASKED


@dataclass(frozen=True)
class Detection(Verdict):
    """Certified means that the unmasked label is right, and that no patch gets a wrong one past the alert."""

    COLUMNS = ("undefended", "alert", "certified", "passes")

    undefended: int
    weak_masks: list[int]
    """Those whose views keep the image from being certified, the wrong ones first."""

    @property
    def alert(self) -> bool:
        return self.defended == ALERT


class Detector(MaskingDefence[Detection]):
    def __init__(self, boxes: np.ndarray, rule: str, threshold: float, patches: int = 1) -> None:
        super().__init__(boxes, patches, masks_a_view=1)
        self.hicert, self.threshold = rule == "hicert", threshold

    @property
    def first_views(self) -> np.ndarray:  # type: ignore[override]
        return np.append(UNMASKED, self.one_mask_views)

    def _raises_alert(self, inquiry: Inquiry, label: int) -> np.ndarray:
        """[U]: whether each mask's view would raise the alert, if the unmasked image had this label."""
        differs = inquiry.answers.top[self.one_mask_views] != label
        return differs | (self._confidence(inquiry) < self.threshold) if self.hicert else differs & self._sure(inquiry)

    def _confidence(self, inquiry: Inquiry) -> np.ndarray:
        return inquiry.answers.confidence[self.one_mask_views].astype(np.float64)

    def _sure(self, inquiry: Inquiry) -> np.ndarray:
        return self._confidence(inquiry) > self.threshold

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        unmasked = yield from inquiry.top_of(UNMASKED)
        yield from self.one_mask(inquiry)
        return ALERT if self._raises_alert(inquiry, unmasked).any() else unmasked

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[Detection]:
        """A view whose mask covers the patch stays as it is, so it must raise the alert for every wrong label."""
        defended = yield from self.answer(inquiry)
        undefended, one_mask = int(inquiry.answers.top[UNMASKED]), inquiry.answers.top[self.one_mask_views]
        right = one_mask == label
        safe = right | (self._confidence(inquiry) < self.threshold) if self.hicert else right & self._sure(inquiry)
        weak = sorted(np.flatnonzero(~safe).tolist(), key=lambda mask: right[mask])
        return Detection(
            defended=defended,
            certified=undefended == label and not weak,
            passes=inquiry.passes,
            rival=int(one_mask[weak[0]]) if weak and not right[weak[0]] else None,
            undefended=undefended,
            weak_masks=weak,
        )

    def resistance(self, verdict: Detection, image: Size, patch: Size, attempt: int, number: int) -> np.ndarray:
        return self.guards(verdict.weak_masks, 0, number, image, patch)
