"""Certified detection (Minority Reports and HiCert): answer with the unmasked image's label, or raise an alert."""

from dataclasses import dataclass

import numpy as np

from tasks.core.sizes import Size
from tasks.defences.answers import Inquiry, Rule
from tasks.defences.certifier import ALERT, MaskingCertifier, Verdict
from tasks.defences.view_lists import UNMASKED


@dataclass(frozen=True)
class Detection(Verdict):
    """One image's verdict under certified detection.

    Attributes:
        defended: The prediction for the unmasked image, or `masksweep.ALERT`.
        certified: Whether the unmasked prediction is correct, and no patch can cause a wrong one without an alert.
        passes: The number of masked views that were needed.
        rival: The wrong label that an attack should aim at, if a mask gave one.
        undefended: The prediction for the unmasked image.
        weak_masks: The masks that keep the image from being certified, those with a wrong prediction first.
    """

    undefended: int
    weak_masks: list[int]


class Detector(MaskingCertifier[Detection]):
    """A defence that detects patches by comparing the unmasked prediction with the prediction under each mask.

    The rule "minority_reports" raises an alert if a masked prediction disagrees with a confidence above the threshold.
    The rule "hicert" raises one if a masked prediction disagrees at all, or has a confidence below the threshold.
    """

    def __init__(self, boxes: np.ndarray, rule: str, threshold: float, patches: int = 1) -> None:
        super().__init__(boxes, patches, masks_per_view=1)
        self.hicert = rule == "hicert"
        self.threshold = threshold

    @property
    def first_views(self) -> np.ndarray:  # type: ignore[override]
        return np.append(UNMASKED, self.one_mask_views)

    def _confidence(self, inquiry: Inquiry) -> np.ndarray:
        return inquiry.answers.confidence[self.one_mask_views].astype(np.float64)

    def _raises_alert(self, inquiry: Inquiry, unmasked: int) -> np.ndarray:
        """Flag the masks under which the prediction raises an alert, given the prediction for the unmasked image."""
        differs = inquiry.answers.top[self.one_mask_views] != unmasked
        if self.hicert:
            return differs | (self._confidence(inquiry) < self.threshold)
        return differs & (self._confidence(inquiry) > self.threshold)

    def _catches_wrong_labels(self, inquiry: Inquiry, is_correct: np.ndarray) -> np.ndarray:
        """Flag the masks whose prediction is sure to raise an alert if a patch makes the unmasked prediction wrong."""
        if self.hicert:
            return is_correct | (self._confidence(inquiry) < self.threshold)
        return is_correct & (self._confidence(inquiry) > self.threshold)

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        unmasked = yield from inquiry.top_of(UNMASKED)
        yield from inquiry.top(np.arange(1, self.masked.singles + 1))  # first, so that a CNN can reuse them
        yield from inquiry.top(self.one_mask_views)
        return ALERT if self._raises_alert(inquiry, unmasked).any() else unmasked

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[Detection]:
        """Return one image's `Detection`: the defence's label or alert, and whether the image is certified.

        Two things must hold for a certificate. The unmasked prediction must be correct. And the prediction under each
        mask must be one that would raise an alert if a patch made the unmasked prediction wrong. That is enough because
        some mask covers the patch, and the patch cannot change the prediction under that mask.
        """
        defended = yield from self.answer(inquiry)
        undefended = int(inquiry.answers.top[UNMASKED])
        one_mask = inquiry.answers.top[self.one_mask_views]
        is_correct = one_mask == label
        weak_masks = np.flatnonzero(~self._catches_wrong_labels(inquiry, is_correct)).tolist()
        weak_masks.sort(key=lambda mask: is_correct[mask])
        rival = None
        if weak_masks and not is_correct[weak_masks[0]]:
            rival = int(one_mask[weak_masks[0]])
        return Detection(
            defended=defended,
            certified=undefended == label and not weak_masks,
            passes=inquiry.passes,
            rival=rival,
            undefended=undefended,
            weak_masks=weak_masks,
        )

    def position_difficulty(
        self, verdict: Detection, image: Size, patch: Size, attempt: int, patch_index: int
    ) -> np.ndarray:
        """Rate patch positions for an attack, always favouring those under the first mask that fails certification."""
        return self.count_covering_masks(verdict.weak_masks, 0, patch_index, image, patch)
