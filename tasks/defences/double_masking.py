"""PatchCleanser's double masking, which predicts and certifies from the model's answers under pairs of masks.

A mask's "row" is its predictions when paired with each mask in turn, itself included.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tasks.core.sizes import Size
from tasks.defences.answers import UNKNOWN, Inquiry, Rule, distinct
from tasks.defences.base import MaskingDefence, Verdict
from tasks.defences.views import UNMASKED

Pair = tuple[int, int]


@dataclass(frozen=True)
class Certificate(Verdict):
    """One image's verdict under double masking.

    Attributes:
        defended: The defence's prediction.
        certified: Whether every pair of masks gives the true label, so that no patch can change the prediction.
        passes: The number of masked views that were needed.
        rival: Always None, since an attack on double masking may aim at any wrong label.
        undefended: The prediction for the unmasked image.
        failing_pair: Two masks under which the prediction is wrong, or None if the image is certified.
        one_mask: The prediction [masks] under each mask alone.
        answers: The prediction for each masked view of the image in `needed`.
        needed: The numbers of the masked views that were needed.
        defence: The defence that gave this verdict.
    """

    COLUMNS = ("undefended", "defended", "certified", "one_mask", "failing_pair", "passes")

    undefended: int
    failing_pair: Pair | None
    one_mask: np.ndarray
    answers: np.ndarray = field(repr=False)
    needed: np.ndarray = field(repr=False)
    defence: "DoubleMasking" = field(repr=False)

    @property
    def table(self) -> np.ndarray:
        """The prediction [masks, masks] under each pair of masks, with -1 for a pair that was not needed."""
        top = np.full(self.defence.views.count, UNKNOWN, np.int32)
        top[self.needed] = self.answers
        return top[self.defence.pair_views]


def _growing_batches(views: np.ndarray) -> Iterator[np.ndarray]:
    """Split an array of masked views into batches that start small and grow.

    A caller that stops at the first wrong prediction then wastes few forward passes if it comes early.
    """
    done = 0
    while done < len(views):
        size = min(max(done // 2, 2), 128)
        yield views[done : done + size]
        done += size


def _first_disagreeing_view(inquiry: Inquiry, views: np.ndarray, label: int) -> Rule[int | None]:
    """Return the number of the first masked view of an image whose prediction is not `label`, or None.

    Views that were asked for before are checked first.
    """
    asked = inquiry.asked[views]
    for batch in itertools.chain([views[asked]], _growing_batches(views[~asked])):
        predicted = yield from inquiry.top(batch)
        disagreeing = batch[predicted != label]
        if len(disagreeing):
            return int(disagreeing[0])
    return None


class DoubleMasking(MaskingDefence[Certificate]):
    """PatchCleanser's defence, which certifies an image if the model is correct under every pair of masks.

    It predicts by a majority of the one-mask predictions or, with `challenger`, by a knockout among the masks that
    disagree, which needs fewer forward passes. The certificate is the same for both.
    """

    exits_early = True

    def __init__(self, boxes: np.ndarray, patches: int = 1, challenger: bool = False) -> None:
        super().__init__(boxes, patches, masks_per_view=2)
        self.challenger = challenger

    @property
    def first_views(self) -> np.ndarray:  # type: ignore[override]
        return self.one_mask_views

    def _row(self, mask: int) -> np.ndarray:
        """Return the numbers [masks] of an image's masked views that pair this mask with each mask in turn."""
        repeated = np.broadcast_to(self.unions[mask], self.unions.shape)
        return self.views.numbers(np.hstack([repeated, self.unions]))

    @cached_property
    def pair_views(self) -> np.ndarray:
        """The numbers [masks, masks] that identify an image's masked views under each pair of masks."""
        return np.array([self._row(mask) for mask in range(len(self.unions))], np.int32)

    @cached_property
    def _masked_views(self) -> np.ndarray:
        """The numbers of all the masked views, in the lexicographic order of their boxes."""
        return (1 + np.lexsort(self.views.members[1:].T[::-1])).astype(np.int32)

    def view_of(self, pair: Pair) -> int:
        """Return the number that identifies an image's masked view under this pair of masks."""
        return int(self.views.numbers(self.unions[list(pair)].ravel()))

    def _pair_of(self, view: int) -> Pair:
        """Return the numbers of two masks that make up a masked image, given its index in the defence's `views`."""
        boxes = np.unique(self.views.members[view])
        halves = boxes[: self.patches], boxes[-self.patches :]
        first, second = (int(np.argmax(self.one_mask_views == self.views.numbers(half))) for half in halves)
        return first, second

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        one_mask = yield from self.one_mask_predictions(inquiry)
        if self.challenger:
            return (yield from self._by_challenge(inquiry, one_mask))
        return (yield from self._by_majority(inquiry, one_mask))

    def _by_majority(self, inquiry: Inquiry, one_mask: np.ndarray) -> Rule[int]:
        """Return one image's defended label by PatchCleanser's two rounds of masking.

        `one_mask` [masks] is the first round: the prediction under each mask alone. In the second round, each mask that
        disagrees with the majority is applied together with every other mask in turn. If all of its pairs still give
        that mask's label, this label is returned at once. If no mask passes that test, the majority's label is
        returned.
        """
        labels, counts = np.unique(one_mask, return_counts=True)
        majority = int(labels[counts == counts.max()].max())
        for mask in np.flatnonzero(one_mask != majority).tolist():
            # Partners with another label go first, since they are the likeliest to end the row early.
            partners = np.argsort(one_mask == one_mask[mask], kind="stable")
            row = distinct(self._row(mask)[partners])
            disagreeing = yield from _first_disagreeing_view(inquiry, row, one_mask[mask])
            if disagreeing is None:
                return int(one_mask[mask])
        return majority

    def _by_challenge(self, inquiry: Inquiry, one_mask: np.ndarray) -> Rule[int]:
        """Predict one image's label by eliminating masks until the remaining ones all give the same prediction.

        This is the challenger game. The mask in the lead is applied together with one that disagrees with it. That
        challenger takes the lead if the model then gives the challenger's label, and is eliminated otherwise.
        """
        champion = 0
        surviving = np.ones(len(one_mask), bool)
        while True:
            dissenters = np.flatnonzero(surviving & (one_mask != one_mask[champion]))
            if not len(dissenters):
                return int(one_mask[champion])
            challenger = int(dissenters[0])
            under_both = yield from inquiry.top_of(self.view_of((champion, challenger)))
            if under_both == one_mask[challenger]:
                surviving[champion] = False
                champion = challenger
            else:
                surviving[challenger] = False

    def _likeliest_wrong_first(self, inquiry: Inquiry) -> np.ndarray:
        """Return the numbers of an image's masked views, with those likeliest to be misclassified first.

        Each box is rated by how far the true class's logit leads the others when that box alone is masked. Views are
        sorted by the sum of their boxes' ratings, the lowest first.
        """
        views = self._masked_views
        margin_by_box = inquiry.answers.margin[1:]
        return views[np.argsort(margin_by_box[self.views.members[views]].sum(axis=1), kind="stable")]

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[Certificate]:
        undefended = yield from inquiry.top_of(UNMASKED)
        one_mask = yield from self.one_mask_predictions(inquiry)
        views = self._likeliest_wrong_first(inquiry)
        if exhaustive:
            yield from inquiry.top(views)
        failing = yield from _first_disagreeing_view(inquiry, views, label)
        defended = yield from self.answer(inquiry)
        needed = (1 + np.flatnonzero(inquiry.asked[1:])).astype(np.int32)
        return Certificate(
            defended=defended,
            certified=failing is None,
            passes=inquiry.passes,
            rival=None,
            undefended=undefended,
            failing_pair=None if failing is None else self._pair_of(failing),
            one_mask=one_mask,
            answers=inquiry.answers.top[needed],
            needed=needed,
            defence=self,
        )

    def position_difficulty(
        self, verdict: Certificate, image: Size, patch: Size, attempt: int, patch_index: int
    ) -> np.ndarray:
        """Rate patch positions for an attack, favouring those under a mask of the pair that failed certification.

        A patch cannot change the predictions under a mask that covers it, so it does best under a mask that already
        fails.
        """
        return self.count_covering_masks(list(verdict.failing_pair or ()), attempt, patch_index, image, patch)
