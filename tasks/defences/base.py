"""What a defence is: a rule over views that gives a prediction and a verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch

from tasks.core.boxes import holds_patch
from tasks.core.errors import InputError
from tasks.core.sizes import Size
from tasks.defences.answers import Answers, Inquiry, Rule, SharedAnswers, follow
from tasks.defences.views import MaskUnions, Views
from tasks.scoring.scorer import ViewScorer

ALERT = -1
"""Stands for the label where a defence raises an alert."""
MOST_OPEN_VIEWS = 1 << 23  # of all the images whose rules run together, which bounds their memory


@dataclass(frozen=True)
class Verdict:
    """What a defence makes of one labelled image."""

    COLUMNS: ClassVar[tuple[str, ...]]
    """The attributes that make its row."""

    defended: int
    certified: bool
    passes: int
    """The masked views that it needed."""
    rival: int | None
    """A wrong label that an attack should aim at, if any will not do."""


V = TypeVar("V", bound=Verdict)
T = TypeVar("T")


class Defence(Generic[V]):
    """For one size of input. Certification, the attack and saved models know a defence by these methods alone."""

    views: Views
    first_views: np.ndarray
    """Those that every prediction rests on, which an attack must sway."""
    most_views: int
    """The masked views that a verdict can need."""
    scores_unmasked: ClassVar[bool] = True
    exits_early: ClassVar[bool] = False

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        """The defended label, or `ALERT`."""
        raise NotImplementedError

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[V]:
        raise NotImplementedError

    def resistance(self, verdict: V, image: Size, patch: Size, attempt: int, number: int) -> np.ndarray:
        """[tops, lefts]: lowest where the patch of that number is likeliest to succeed, at that attempt."""
        raise NotImplementedError

    def predict(self, scorer: ViewScorer, images: torch.Tensor) -> np.ndarray:
        """The defended labels [N] for images [N, C, H, W]."""
        labels = np.zeros(len(images), np.int64)
        return np.array(self._run(lambda inquiry, _: self.answer(inquiry), scorer, images, labels, None), np.int64)

    def certify(
        self,
        scorer: ViewScorer,
        images: torch.Tensor,
        labels: np.ndarray,
        exhaustive: bool = False,
        shared: SharedAnswers | None = None,
    ) -> list[V]:
        """For images [N, C, H, W] with true labels [N]."""
        truth = labels.astype(np.int64)
        return self._run(lambda inquiry, label: self.verdict(inquiry, label, exhaustive), scorer, images, truth, shared)

    def _run(
        self,
        rule: Callable[[Inquiry, int], Rule[T]],
        scorer: ViewScorer,
        images: torch.Tensor,
        labels: np.ndarray,
        shared: SharedAnswers | None,
    ) -> list[T]:
        results, views, at_once = [], self.views, max(MOST_OPEN_VIEWS // self.views.count, 1)
        with scorer.requiring_purity(images):
            if labels.min() < 0 or labels.max() >= scorer.classes:
                raise InputError(f"labels must be from 0 to {scorer.classes - 1}, the model's outputs.")
            for start in range(0, len(images), at_once):
                part = slice(start, start + at_once)
                answers = shared.of(scorer, views)[part] if shared else [Answers(views) for _ in labels[part]]
                rules = [
                    rule(Inquiry(own, views), int(label)) for own, label in zip(answers, labels[part], strict=True)
                ]
                results += follow(rules, scorer, images[part], labels[part], views, answers)
        return results


class MaskingDefence(Defence[V]):
    """One that rests on a covering set. Against several patches, its masks are the unions of up to that many."""

    views: MaskUnions

    def __init__(self, boxes: np.ndarray, patches: int, masks_a_view: int) -> None:
        self.patches, self.views = patches, MaskUnions(boxes, patches * masks_a_view)
        self.most_views = self.views.count - 1

    @cached_property
    def unions(self) -> np.ndarray:
        """[U, patches]: the boxes of each of the rule's masks."""
        return self.views.sets(self.patches)

    @cached_property
    def one_mask_views(self) -> np.ndarray:
        return self.views.numbers(self.unions)

    def one_mask(self, inquiry: Inquiry) -> Rule[np.ndarray]:
        """The predictions [U] under each mask. Single boxes go first, in the same batches for every defence."""
        yield from inquiry.top(np.arange(1, self.views.singles + 1))
        return (yield from inquiry.top(self.one_mask_views))

    def guards(self, weak: list[int], attempt: int, number: int, image: Size, patch: Size) -> np.ndarray:
        """A `resistance`: under one of the `weak` masks, the count of other boxes that cover the patch too."""
        covers, sound = holds_patch(self.views.boxes, image, patch), np.ones(self.views.singles, bool)
        if not weak:
            return covers.sum(axis=0)
        sound[self.unions[weak]] = False
        return covers[sound].sum(axis=0) + len(covers) * ~covers[self.unions[weak[attempt % len(weak)], number]]
