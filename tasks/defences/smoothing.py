"""Derandomised smoothing: bands of columns vote, and a patch can change only the votes of those that it touches."""

from dataclasses import dataclass

import numpy as np

from tasks.core.boxes import check_band
from tasks.core.sizes import Size
from tasks.defences.answers import Inquiry, Rule
from tasks.defences.base import Defence, Verdict
from tasks.defences.views import Bands


@dataclass(frozen=True)
class Vote(Verdict):
    COLUMNS = ("defended", "certified", "certified_by_margin", "passes")

    certified_by_margin: bool
    """By the published rule, which certifies fewer: a lead of over twice the most bands that a patch can touch."""
    leads: np.ndarray
    """For each left edge of the patch, the true class's lead at worst. It wins where this is above 0."""


class Smoothing(Defence[Vote]):
    scores_unmasked = False

    def __init__(self, image: Size, patch_width: int, band: int, stride: int) -> None:
        check_band(image, band)
        starts, lefts = np.arange(0, image[1], stride), np.arange(image[1] - patch_width + 1)[:, None]
        self.views, self.first_views, self.most_views = Bands(image, band), 1 + starts, len(starts)
        self.touched = ((lefts - starts) % image[1] < band) | ((starts - lefts) % image[1] < patch_width)
        """[lefts, bands]: either the patch begins in the band, or the band in the patch."""

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        return int(np.bincount((yield from inquiry.top(self.first_views))).argmax())

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[Vote]:
        defended = yield from self.answer(inquiry)
        votes = inquiry.answers.top[self.first_views]
        rivals = np.setdiff1d([0, 1, *votes], [label])  # of the classes without a vote, the lowest wins most ties
        ballots, taken = votes[:, None] == np.append(label, rivals), self.touched.sum(axis=1, keepdims=True)
        totals, safe = ballots.sum(axis=0), (~self.touched).astype(np.int64) @ ballots
        leads = safe[:, :1] - (safe[:, 1:] + taken) + 0.5 * (label < rivals)
        return Vote(
            defended=defended,
            certified=bool(leads.min() > 0),
            passes=inquiry.passes,
            rival=int(rivals[leads.min(axis=0).argmin()]),
            certified_by_margin=bool(totals[0] - totals[1:].max() > 2 * taken.max()),
            leads=leads.min(axis=1),
        )

    def resistance(self, verdict: Vote, image: Size, patch: Size, attempt: int, number: int) -> np.ndarray:
        return np.broadcast_to(verdict.leads, (image[0] - patch[0] + 1, len(verdict.leads)))
