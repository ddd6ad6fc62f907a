"""The cascade: double masking that asks a coarse view first, and scores finer views only where the model is unsure.

The masks are grouped 2 by 2 into coarser levels, whose boxes are the groups' bounding boxes. The label for a pair of
masks comes from the coarsest view around them whose confidence reaches a threshold, or else from the pair itself.

That label is the same for (i, j) as for (j, i), does not depend on the true label, and reads no pixel under either
mask. Double masking's proof needs nothing more, so its rules are used unchanged.
"""

import itertools
from functools import cached_property

import numpy as np

from tasks.core.boxes import NO_MASK
from tasks.core.errors import InputError
from tasks.core.sizes import Size
from tasks.defences.answers import Inquiry, Rule
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.prediction_table import PredictionTable, by_rising_margin, growing_batches
from tasks.defences.view_lists import MaskUnions, ViewList

LEAST_MASKS = 5
"""A grid of masks has a coarser level only if it has at least this many on both sides."""


def coarser_level(grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group a grid of boxes [rows, columns, 4] 2 by 2, and return the groups' bounding boxes and each box's group.

    The bounding boxes form a grid of half the size, rounded up. The groups [rows * columns] are numbered row by row. A
    covering set of that size would not do, since it can miss a few pixels of the finer masks.
    """
    rows, columns = grid.shape[:2]
    padded = np.pad(grid, ((0, rows % 2), (0, columns % 2), (0, 0)), mode="edge")
    groups = padded.reshape(len(padded) // 2, 2, -1, 2, 4)
    bounds = np.concatenate([groups[..., :2].min(axis=(1, 3)), groups[..., 2:].max(axis=(1, 3))], axis=-1)
    row, column = np.indices((rows, columns))
    return bounds, (row // 2 * bounds.shape[1] + column // 2).ravel()


class Levels(ViewList):
    """The views of all a cascade's levels in one list, so that they share batches and a CNN's activations.

    Level 0 is the finest, and its views keep their own numbers. Each coarser level's views follow.
    """

    overlap = True

    def __init__(self, finest: MaskUnions, shape: Size) -> None:
        if min(shape) < LEAST_MASKS:
            raise InputError(
                f"cascade needs at least {LEAST_MASKS} masks on both sides, and only {shape[0]}x{shape[1]} fit this "
                "model and patch. Ask for more masks, use smaller tokens or windows, or remove cascade."
            )
        self.levels = [finest]
        self._groups = []
        grid = finest.boxes.reshape(*shape, 4)
        while min(grid.shape[:2]) >= LEAST_MASKS:
            grid, groups = coarser_level(grid)
            self.levels.append(MaskUnions(grid.reshape(-1, 4), finest.most))
            self._groups.append(groups)
        self.boxes = np.vstack([level.boxes for level in self.levels])
        *self.starts, self.count = itertools.accumulate((level.count for level in self.levels), initial=0)

    @property
    def parts(self) -> list[tuple[ViewList, slice]]:
        return [
            (level, slice(start, start + level.count)) for level, start in zip(self.levels, self.starts, strict=True)
        ]

    @cached_property
    def members(self) -> np.ndarray:  # type: ignore[override]
        first_boxes = itertools.accumulate((len(level.boxes) for level in self.levels), initial=0)
        return np.vstack(
            [
                np.where(level.members == NO_MASK, NO_MASK, level.members + first_box)
                for level, first_box in zip(self.levels, first_boxes, strict=False)
            ]
        )

    @cached_property
    def parents(self) -> np.ndarray:
        """For each view, the number of the view that hides its masks' groups, or -1 if there is no coarser view."""
        parents = np.full(self.count, -1, np.int32)
        for finer, groups in enumerate(self._groups):
            level = self.levels[finer]
            start = self.starts[finer]
            coarser = self.starts[finer + 1] + self.levels[finer + 1].numbers(groups[level.members[1:]])
            parents[start + 1 : start + level.count] = coarser
        return parents

    def lineage(self, finest_views: np.ndarray) -> list[np.ndarray]:
        """Return, for each level from the coarsest to the finest, the views that hide the masks of these views."""
        lineage = [finest_views]
        for _ in self._groups:
            lineage.insert(0, self.parents[lineage[0]])
        return lineage

    def children(self, views: np.ndarray) -> np.ndarray:
        """Return the views one level finer than these, with the children of the first view first."""
        place = np.full(self.count + 1, len(views))  # the extra element is for the parent -1
        place[views] = np.arange(len(views))
        places = place[self.parents]
        children = np.flatnonzero(places < len(views))
        return children[np.argsort(places[children], kind="stable")]


class CascadeTable(PredictionTable):
    """A table of labels in which a confident coarse view stands for all the finer views whose masks it hides."""

    def __init__(self, inquiry: Inquiry, levels: Levels, threshold: float) -> None:
        super().__init__(inquiry, levels.levels[0])
        self.levels = levels
        self.threshold = threshold

    def _is_unsure(self, views: np.ndarray) -> np.ndarray:
        """Flag the coarse views that have been asked for, and whose confidence leaves the label to finer views."""
        is_confident = self.inquiry.answers.confidence[views].astype(np.float64) >= self.threshold
        return np.asarray(self.inquiry.asked[views] & ~is_confident & (views >= self.masked.count))

    def deciding(self, entries: np.ndarray) -> np.ndarray:
        deciding, *finer_levels = self.levels.lineage(entries)
        for finer in finer_levels:
            deciding = np.where(self._is_unsure(deciding), finer, deciding)
        return deciding

    def labels(self, entries: np.ndarray) -> Rule[np.ndarray]:
        for _ in self.levels.levels:
            predicted = yield from self.inquiry.top(self.deciding(entries))
        return predicted

    def first_wrong(self, label: int) -> Rule[int | None]:
        coarsest = self.levels.levels[-1]
        start = self.levels.starts[-1]
        margins = self.inquiry.answers.margin[start + 1 : start + 1 + coarsest.singles]
        entries = self.masked.in_box_order
        wrong = yield from self.first_other_than(label, entries[self.is_known(entries)])
        if wrong is None:
            wrong = yield from self._wrong_entry_under(start + by_rising_margin(coarsest, margins), label)
        return wrong

    def _wrong_entry_under(self, views: np.ndarray, label: int) -> Rule[int | None]:
        """Search these views of one level and the finer views under them, and return a wrong entry or None.

        A view that is unsure and wrong is refined at once, since a finer one is likely to fail too. Those that are
        unsure and correct are refined last, the least sure first.
        """
        postponed = [views[:0]]
        for batch in growing_batches(views):
            is_wrong = (yield from self.inquiry.top(batch)) != label
            is_unsure = self._is_unsure(batch)
            if (is_wrong & ~is_unsure).any():
                return self._entry_under(batch[is_wrong & ~is_unsure][:1])
            wrong = yield from self._refine(batch[is_wrong], label)
            if wrong is not None:
                return wrong
            postponed.append(batch[is_unsure & ~is_wrong])
        return (yield from self._refine(np.concatenate(postponed), label))

    def _refine(self, unsure: np.ndarray, label: int) -> Rule[int | None]:
        """Search the finer views under these unsure views, the least sure first, and return a wrong entry or None."""
        if not len(unsure):
            return None
        least_sure_first = unsure[np.argsort(self.inquiry.answers.margin[unsure], kind="stable")]
        return (yield from self._wrong_entry_under(self.levels.children(least_sure_first), label))

    def _entry_under(self, view: np.ndarray) -> int:
        """Return one of the table's entries that a view [1] of any level stands for."""
        while view[0] >= self.masked.count:
            view = self.levels.children(view)[:1]
        return int(view[0])


class Cascade(DoubleMasking):
    """Double masking on a grid of boxes [rows, columns, 4], with the labels of a `CascadeTable`.

    This is another classifier than plain double masking. Its certificates hold only for predictions that are made with
    the same `threshold`.
    """

    views: Levels

    def __init__(
        self,
        grid: np.ndarray,
        threshold: float,
        patches: int = 1,
        challenger: bool = False,
        covers: np.ndarray | None = None,
    ) -> None:
        super().__init__(grid.reshape(-1, 4), patches, challenger, covers)
        self.threshold = threshold
        self.views = Levels(self.masked, (grid.shape[0], grid.shape[1]))
        self.verdict_views = np.setdiff1d(np.arange(self.views.count), self.views.starts)

    @property
    def first_views(self) -> np.ndarray:  # type: ignore[override]
        return np.unique(self.views.lineage(self.one_mask_views))

    def table(self, inquiry: Inquiry) -> CascadeTable:
        return CascadeTable(inquiry, self.views, self.threshold)
