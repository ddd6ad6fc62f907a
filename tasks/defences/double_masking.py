"""PatchCleanser's double masking, which predicts and certifies from the model's answers under pairs of masks.

A mask's "row" is its predictions when paired with each mask in turn, itself included.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tasks.core.sizes import Size
from tasks.defences.answers import UNKNOWN, Inquiry, Rule, distinct
from tasks.defences.certifier import MaskingCertifier, Verdict
from tasks.defences.prediction_table import PredictionTable, next_batch_size
from tasks.defences.view_lists import UNMASKED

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
        failing_boxes: The boxes [K, 4] that were hidden for that wrong prediction. A cascade's can be larger than the
            two masks.
        one_mask: The prediction [masks] under each mask alone.
        safe_masks: With `positions`, flags [masks] for the masks that give the true label with every second mask.
        answers: The prediction for each masked view of the image in `needed`.
        needed: The numbers of the masked views whose predictions are known.
        defence: The defence that gave this verdict.
    """

    undefended: int
    failing_pair: Pair | None
    failing_boxes: np.ndarray | None = field(repr=False)
    one_mask: np.ndarray
    safe_masks: np.ndarray | None = field(repr=False)
    answers: np.ndarray = field(repr=False)
    needed: np.ndarray = field(repr=False)
    defence: "DoubleMasking" = field(repr=False)

    @property
    def table(self) -> np.ndarray:
        """The prediction [masks, masks] under each pair of masks, with -1 for a pair that was not needed."""
        top = np.full(self.defence.masked.count, UNKNOWN, np.int32)
        top[self.needed] = self.answers
        return top[self.defence.pair_views]

    @property
    def position_map(self) -> np.ndarray | None:
        """With `positions`, flags [top, left] for where a patch's corner can be without changing the true label."""
        if self.safe_masks is None or self.defence.covers is None:
            return None
        return np.asarray(self.defence.covers[self.safe_masks].any(axis=0))

    @property
    def certified_positions(self) -> float | None:
        """With `positions`, the share of patch positions at which the label is provably safe. It is 1 if certified."""
        safe = self.position_map
        return None if safe is None else float(safe.mean())


class DoubleMasking(MaskingCertifier[Certificate]):
    """PatchCleanser's defence, which certifies an image if the model is correct under every pair of masks.

    It predicts by a majority of the one-mask predictions or, with `challenger`, by a knockout among the masks that
    disagree, which needs fewer forward passes. The certificate is the same for both.

    Given `covers` [masks, top, left], which flags the patch positions that each mask hides, its verdicts also say which
    of those positions are safe. That is defined only for one patch.
    """

    exits_early = True

    def __init__(
        self, boxes: np.ndarray, patches: int = 1, challenger: bool = False, covers: np.ndarray | None = None
    ) -> None:
        super().__init__(boxes, patches, masks_per_view=2)
        self.challenger = challenger
        self.covers = covers

    @property
    def first_views(self) -> np.ndarray:  # type: ignore[override]
        return self.one_mask_views

    def table(self, inquiry: Inquiry) -> PredictionTable:
        """Return the table from which the rules read one image's label under each pair of masks."""
        return PredictionTable(inquiry, self.masked)

    def _row(self, mask: int) -> np.ndarray:
        """Return the numbers [masks] of an image's masked views that pair this mask with each mask in turn."""
        repeated = np.broadcast_to(self.unions[mask], self.unions.shape)
        return self.masked.numbers(np.hstack([repeated, self.unions]))

    @cached_property
    def pair_views(self) -> np.ndarray:
        """The numbers [masks, masks] that identify an image's masked views under each pair of masks."""
        return np.array([self._row(mask) for mask in range(len(self.unions))], np.int32)

    def view_of(self, pair: Pair) -> int:
        """Return the number that identifies an image's masked view under this pair of masks."""
        return int(self.masked.numbers(self.unions[list(pair)].ravel()))

    def _pair_of(self, view: int) -> Pair:
        """Return the numbers of two masks that make up a masked image, given the view's number."""
        boxes = np.unique(self.masked.members[view])
        halves = boxes[: self.patches], boxes[-self.patches :]
        first, second = (int(np.argmax(self.one_mask_views == self.masked.numbers(half))) for half in halves)
        return first, second

    def _one_mask_labels(self, table: PredictionTable) -> Rule[np.ndarray]:
        """Return one image's label [masks] under each mask alone."""
        yield from table.labels(np.arange(1, self.masked.singles + 1))  # first, so that a CNN can reuse them
        return (yield from table.labels(self.one_mask_views))

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        table = self.table(inquiry)
        one_mask = yield from self._one_mask_labels(table)
        if self.challenger:
            return (yield from self._by_challenge(table, one_mask))
        return (yield from self._by_majority(table, one_mask))

    def _by_majority(self, table: PredictionTable, one_mask: np.ndarray) -> Rule[int]:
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
            disagreeing = yield from table.first_other_than(one_mask[mask], row)
            if disagreeing is None:
                return int(one_mask[mask])
        return majority

    def _by_challenge(self, table: PredictionTable, one_mask: np.ndarray) -> Rule[int]:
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
            (under_both,) = yield from table.labels(np.array([self.view_of((champion, challenger))]))
            if under_both == one_mask[challenger]:
                surviving[champion] = False
                champion = challenger
            else:
                surviving[challenger] = False

    def _safe_masks(self, table: PredictionTable, label: int) -> Rule[np.ndarray]:
        """Flag the masks [masks] whose whole row is the true label. No patch under such a mask can change the answer.

        A pair is scored only while one of its two masks could still be safe.
        """
        views = table.likeliest_wrong_first()
        pairs = self.masked.members
        is_safe = np.ones(self.masked.singles, bool)
        done = 0
        while len(views):
            in_batch = table.is_known(views)
            if not in_batch.any():
                in_batch = np.arange(len(views)) < next_batch_size(done)
                done += int(in_batch.sum())
            predicted = yield from table.labels(views[in_batch])
            is_safe[pairs[views[in_batch][predicted != label]]] = False
            views = views[~in_batch & is_safe[pairs[views]].any(axis=1)]
        return is_safe

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[Certificate]:
        table = self.table(inquiry)
        all_views = np.arange(1, self.masked.count, dtype=np.int32)
        undefended = yield from inquiry.top_of(UNMASKED)
        one_mask = yield from self._one_mask_labels(table)
        if exhaustive:
            yield from table.labels(table.likeliest_wrong_first())
        failing = yield from table.first_wrong(label)
        defended = yield from self.answer(inquiry)
        safe_masks = None
        if self.covers is not None:
            safe_masks = yield from self._safe_masks(table, label)
        needed = all_views[table.is_known(all_views)]
        answers = yield from table.labels(needed)
        return Certificate(
            defended=defended,
            certified=failing is None,
            passes=inquiry.passes,
            rival=None,
            undefended=undefended,
            failing_pair=None if failing is None else self._pair_of(failing),
            failing_boxes=None if failing is None else self.views.boxes_of(table.deciding(np.array([failing])))[0],
            one_mask=one_mask,
            safe_masks=safe_masks,
            answers=answers,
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
