"""One image's table of labels under pairs of masks, which is all that double masking's rules read.

The methods that may need the model are generators, as answers.py explains.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from tasks.defences.answers import Inquiry, Rule
from tasks.defences.view_lists import MaskUnions


def next_batch_size(done: int) -> int:
    """Return how many views to score next in a search that stops at a wrong one, given how many it has scored."""
    return min(max(done // 2, 2), 128)


def growing_batches(views: np.ndarray) -> Iterator[np.ndarray]:
    """Split an array of masked views into batches that start small and grow.

    A caller that stops at the first wrong prediction then wastes few forward passes if it comes early.
    """
    done = 0
    while done < len(views):
        size = next_batch_size(done)
        yield views[done : done + size]
        done += size


def by_rising_margin(views: MaskUnions, margins: np.ndarray) -> np.ndarray:
    """Return the numbers of an image's masked views, with those likeliest to be misclassified first.

    `margins` [boxes] say how far the true class's logit leads the others when each box alone is masked. Views are
    sorted by the sum of their boxes' margins, the lowest first.
    """
    numbers = views.in_box_order
    return numbers[np.argsort(margins[views.members[numbers]].sum(axis=1), kind="stable")]


class PredictionTable:
    """The label of one image under each combination of masks, filled in on demand. Each is the model's own prediction.

    The entries are numbered like the views in `masked`.
    """

    def __init__(self, inquiry: Inquiry, masked: MaskUnions) -> None:
        self.inquiry = inquiry
        self.masked = masked

    def deciding(self, entries: np.ndarray) -> np.ndarray:
        """Return the number of the view that gives each entry its label, or else of the view to score next for it."""
        return entries

    def is_known(self, entries: np.ndarray) -> np.ndarray:
        """Flag the entries whose labels follow from the views that the defence has asked for so far."""
        return np.asarray(self.inquiry.asked[self.deciding(entries)])

    def labels(self, entries: np.ndarray) -> Rule[np.ndarray]:
        """Return the label of each of these entries."""
        return (yield from self.inquiry.top(entries))

    def likeliest_wrong_first(self) -> np.ndarray:
        """Return all the entries, with those likeliest to be wrong first. The one-mask entries must be known."""
        singles = self.deciding(np.arange(1, self.masked.singles + 1))
        return by_rising_margin(self.masked, self.inquiry.answers.margin[singles])

    def first_other_than(self, label: int, entries: np.ndarray) -> Rule[int | None]:
        """Return the first of the entries whose label is not `label`, or None. Known entries are checked first."""
        is_known = self.is_known(entries)
        for batch in itertools.chain([entries[is_known]], growing_batches(entries[~is_known])):
            predicted = yield from self.labels(batch)
            disagreeing = batch[predicted != label]
            if len(disagreeing):
                return int(disagreeing[0])
        return None

    def first_wrong(self, label: int) -> Rule[int | None]:
        """Return some entry of the whole table that is not the true `label`, or None if the image is certified."""
        return (yield from self.first_other_than(label, self.likeliest_wrong_first()))
