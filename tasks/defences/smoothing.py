"""Derandomised smoothing: bands of columns vote, and a patch can change only the votes of the bands it touches."""

from dataclasses import dataclass

import numpy as np

from tasks.core.boxes import check_band
from tasks.core.sizes import Size
from tasks.defences.answers import Inquiry, Rule
from tasks.defences.certifier import AdaptiveCertifier, Verdict
from tasks.defences.view_lists import Bands


@dataclass(frozen=True)
class Vote(Verdict):
    """One image's verdict under derandomised smoothing.

    Attributes:
        defended: The class with the most votes. Ties go to the lowest class.
        certified: Whether the true class wins at every patch position, however the bands under the patch vote.
        passes: The number of bands that voted.
        rival: The wrong class that comes closest to winning under a patch.
        certified_by_margin: Whether the image is certified by the published rule, which certifies fewer images. That
            rule needs a lead of more than twice the most bands that a patch can touch.
        leads: The true class's worst-case lead in votes, for each left edge of the patch. It wins if this is above 0.
    """

    certified_by_margin: bool
    leads: np.ndarray


class Smoothing(AdaptiveCertifier[Vote]):
    """A defence that shows the model one narrow band of columns at a time, and predicts the class with most votes."""

    scores_unmasked = False

    def __init__(self, image: Size, patch_width: int, band: int, stride: int) -> None:
        check_band(image, band)
        width = image[1]
        starts = np.arange(0, width, stride)
        self.views = Bands(image, band)
        self.first_views = 1 + starts
        self.verdict_views = self.first_views

        lefts = np.arange(width - patch_width + 1)[:, None]
        patch_starts_in_band = (lefts - starts) % width < band
        band_starts_in_patch = (starts - lefts) % width < patch_width
        self.touched = patch_starts_in_band | band_starts_in_patch
        """Flags [lefts, bands] for the bands that the patch overlaps, at each position of its left edge."""

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        votes = yield from inquiry.top(self.first_views)
        return int(np.bincount(votes).argmax())

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[Vote]:
        """Return one image's `Vote`: the class that most bands of columns vote for, and whether it is certified.

        A patch can change the vote of every band that it touches. So the image is certified if, at every patch
        position, the true class still wins when all the touched bands vote for the same wrong class.
        """
        defended = yield from self.answer(inquiry)
        votes = inquiry.answers.top[self.first_views]
        # Of the classes without a vote, the lowest is the strongest rival, since it wins the most ties.
        rivals = np.setdiff1d([0, 1, *votes], [label])
        ballots = votes[:, None] == np.append(label, rivals)  # [bands, 1 + rivals], with the true class first
        totals = ballots.sum(axis=0)
        touched_bands = self.touched.sum(axis=1, keepdims=True)  # [lefts, 1]
        safe_votes = (~self.touched).astype(np.int64) @ ballots  # [lefts, 1 + rivals]
        tie_bonus = np.where(label < rivals, 0.5, 0.0)
        leads = safe_votes[:, :1] - (safe_votes[:, 1:] + touched_bands) + tie_bonus  # [lefts, rivals]
        return Vote(
            defended=defended,
            certified=bool(leads.min() > 0),
            passes=inquiry.passes,
            rival=int(rivals[leads.min(axis=0).argmin()]),
            certified_by_margin=bool(totals[0] - totals[1:].max() > 2 * touched_bands.max()),
            leads=leads.min(axis=1),
        )

    def position_difficulty(
        self, verdict: Vote, image: Size, patch: Size, attempt: int, patch_index: int
    ) -> np.ndarray:
        """Rate each patch position for an attack by how many votes the true class would still lead by, at worst.

        Bands span the image's height, so all the positions in one column get the same rating.
        """
        return np.broadcast_to(verdict.leads, (image[0] - patch[0] + 1, len(verdict.leads)))
