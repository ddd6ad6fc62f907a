"""PatchCleanser's double masking: the defended prediction and its certificate."""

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
    """One image's verdict under double masking."""

    COLUMNS = ("undefended", "defended", "certified", "one_mask", "failing_pair", "passes")

    undefended: int
    failing_pair: Pair | None
    one_mask: np.ndarray
    answers: np.ndarray = field(repr=False)
    """The prediction for each masked view that was needed, in the order of `needed`."""
    needed: np.ndarray = field(repr=False)
    defence: "DoubleMasking" = field(repr=False)

    @property
    def table(self) -> np.ndarray:
        """[M, M]: the prediction under each pair of masks, or -1 where that was not needed."""
        top = np.full(self.defence.views.count, UNKNOWN, np.int32)
        top[self.needed] = self.answers
        return top[self.defence.pair_views]


def _rounds(views: np.ndarray) -> Iterator[np.ndarray]:
    """Short rounds first, where a wrong view is likeliest, and longer ones as an image holds."""
    done = 0
    while done < len(views):
        size = min(max(done // 2, 2), 128)
        yield views[done : done + size]
        done += size


def _first_other(inquiry: Inquiry, views: np.ndarray, label: int) -> Rule[int | None]:
    """The first of the views whose prediction is not `label`, looking first at those that were asked for before."""
    asked = inquiry.asked[views]
    for batch in itertools.chain([views[asked]], _rounds(views[~asked])):
        if len(wrong := batch[(yield from inquiry.top(batch)) != label]):
            return int(wrong[0])
    return None


class DoubleMasking(MaskingDefence[Certificate]):
    exits_early = True

    def __init__(self, boxes: np.ndarray, patches: int = 1, challenger: bool = False) -> None:
        super().__init__(boxes, patches, masks_a_view=2)
        self.challenger = challenger

    @property
    def first_views(self) -> np.ndarray:  # type: ignore[override]
        return self.one_mask_views

    def _row(self, mask: int) -> np.ndarray:
        """The views [U] of this mask with each."""
        return self.views.numbers(np.hstack([np.broadcast_to(self.unions[mask], self.unions.shape), self.unions]))

    @cached_property
    def pair_views(self) -> np.ndarray:
        return np.array([self._row(mask) for mask in range(len(self.unions))], np.int32)

    @cached_property
    def _all_views(self) -> np.ndarray:
        """The masked ones, in lexicographic order."""
        return (1 + np.lexsort(self.views.members[1:].T[::-1])).astype(np.int32)

    def view_of(self, pair: Pair) -> int:
        return int(self.views.numbers(self.unions[list(pair)].ravel()))

    def _pair(self, view: int) -> Pair:
        """Two masks that make the view."""
        boxes = np.unique(self.views.members[view])
        halves = boxes[: self.patches], boxes[-self.patches :]
        first, second = (int(np.argmax(self.one_mask_views == self.views.numbers(half))) for half in halves)
        return first, second

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        one_mask = yield from self.one_mask(inquiry)
        return (yield from (self._by_challenge if self.challenger else self._by_majority)(inquiry, one_mask))

    def _by_majority(self, inquiry: Inquiry, one_mask: np.ndarray) -> Rule[int]:
        """The first dissenting mask whose whole row is one label wins; failing that, the majority."""
        labels, counts = np.unique(one_mask, return_counts=True)
        majority = int(labels[counts == counts.max()].max())
        for mask in np.flatnonzero(one_mask != majority).tolist():
            partners = np.argsort(one_mask == one_mask[mask], kind="stable")  # those who disagree end a row soonest
            if (yield from _first_other(inquiry, distinct(self._row(mask)[partners]), one_mask[mask])) is None:
                return int(one_mask[mask])
        return majority

    def _by_challenge(self, inquiry: Inquiry, one_mask: np.ndarray) -> Rule[int]:
        """Each pair puts one mask out, and never one that covers the patch of a certified image."""
        candidate, surviving = 0, np.ones(len(one_mask), bool)
        while len(others := np.flatnonzero(surviving & (one_mask != one_mask[candidate]))):
            challenger = int(others[0])
            wins = (yield from inquiry.top_of(self.view_of((candidate, challenger)))) == one_mask[challenger]
            candidate, loser = (challenger, candidate) if wins else (candidate, challenger)
            surviving[loser] = False
        return int(one_mask[candidate])

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[Certificate]:
        undefended = yield from inquiry.top_of(UNMASKED)
        one_mask = yield from self.one_mask(inquiry)
        views, margins = self._all_views, inquiry.answers.margin[1:]
        views = views[np.argsort(margins[self.views.members[views]].sum(axis=1), kind="stable")]
        if exhaustive:
            yield from inquiry.top(views)
        failing = yield from _first_other(inquiry, views, label)
        defended = yield from self.answer(inquiry)
        needed = (1 + np.flatnonzero(inquiry.asked[1:])).astype(np.int32)
        return Certificate(
            defended=defended,
            certified=failing is None,
            passes=inquiry.passes,
            rival=None,
            undefended=undefended,
            failing_pair=None if failing is None else self._pair(failing),
            one_mask=one_mask,
            answers=inquiry.answers.top[needed],
            needed=needed,
            defence=self,
        )

    def resistance(self, verdict: Certificate, image: Size, patch: Size, attempt: int, number: int) -> np.ndarray:
        """A mask that covers the patch keeps its row, so the patch goes under one with a wrong view in its row."""
        return self.guards(list(verdict.failing_pair or ()), attempt, number, image, patch)
