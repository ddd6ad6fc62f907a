"""The base classes of certifiers. A certifier is a defence that has been set up for one patch and one input size.

Evaluations, attacks and `DefendedModel` use every defence through `Certifier` alone. This module needs no pydantic, so
that the benchmarks can run on a bare GPU host.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch

from tasks.core.boxes import covers_patch
from tasks.core.errors import InputError
from tasks.core.sizes import Size
from tasks.defences.answers import Answers, Inquiry, Rule, SharedAnswers, run_rules
from tasks.defences.view_lists import MaskUnions, ViewList
from tasks.scoring.scorer import ViewScorer

ALERT = -1
"""Returned in place of a label when a defence detects an attack."""
MOST_OPEN_VIEWS = 1 << 23
"""The limit on the views of all the images whose rules run together, which bounds the memory of their answers."""
SAMPLE_VIEWS = 1000


@dataclass(frozen=True)
class Verdict:
    """A defence's prediction for one labelled image, and whether that prediction is certified.

    Attributes:
        defended: The defence's prediction, or `masksweep.ALERT`.
        certified: Whether the defence's promise holds for this image, wherever the patch is and whatever it shows.
        passes: The number of masked views that were needed.
        rival: The wrong label that an attack should aim at, or None if any wrong label will do.
    """

    defended: int
    certified: bool
    passes: int
    rival: int | None

    @property
    def alert(self) -> bool:
        """Whether the defence raised an alert instead of giving a label."""
        return self.defended == ALERT


@dataclass(frozen=True)
class Workload:
    """The masked views that a defence needs of an image, for estimates of its cost and for example pictures."""

    most_views: int
    """The number of masked views that a verdict needs when it cannot stop early."""
    sample: np.ndarray
    """The boxes [V, K, 4] of at most `SAMPLE_VIEWS` of those views, evenly spaced."""
    first: np.ndarray
    """The boxes [V, K, 4] of the views that a prediction starts from."""


def evenly_spaced(views: np.ndarray, most: int) -> np.ndarray:
    """Return at most `most` rows of an array: the first, the last, and others evenly spaced between them."""
    return views[np.unique(np.linspace(0, len(views) - 1, min(most, len(views))).astype(int))]


def check_labels(labels: np.ndarray, classes: int) -> None:
    """Raise `InputError` if a label is not the number of one of the model's outputs."""
    if labels.min() < 0 or labels.max() >= classes:
        raise InputError(f"labels must be from 0 to {classes - 1}, to match the model's outputs.")


V = TypeVar("V", bound=Verdict)
T = TypeVar("T")


class Certifier(Generic[V]):
    """A defence that has been set up for one patch and one size of input, ready to predict and certify."""

    scores_unmasked: ClassVar[bool] = True
    """Whether a verdict also needs the prediction for the unmasked image."""
    exits_early: ClassVar[bool] = False
    """Whether a verdict stops at the first wrong view."""

    def predict(self, scorer: ViewScorer, images: torch.Tensor) -> np.ndarray:
        """Return the defended labels [N] of images [N, C, H, W].

        Raise `InputError` if the model's logits depend on more than its input image.
        """
        raise NotImplementedError

    def certify(
        self,
        scorer: ViewScorer,
        images: torch.Tensor,
        labels: np.ndarray,
        exhaustive: bool = False,
        shared: SharedAnswers | None = None,
    ) -> list[V]:
        """Return the defence's prediction for each image [N, C, H, W] and whether it is certified, given labels [N].

        `exhaustive` turns off any early exit. `shared` lets several defences reuse each other's predictions for masked
        images. Raise `InputError` if a label is out of range, or if the model's logits depend on more than its input.
        """
        raise NotImplementedError

    def workload(self, classes: int) -> Workload:
        """Describe the masked views that the defence needs of an image, for a model with this many classes."""
        raise NotImplementedError

    def views_to_mislead(self, verdict: V) -> np.ndarray:
        """Return the boxes [V, K, 4] of the views that an image's prediction reads, which an attack must mislead."""
        raise NotImplementedError

    def position_difficulty(self, verdict: V, image: Size, patch: Size, attempt: int, patch_index: int) -> np.ndarray:
        """Rate how hard it is for an attack to succeed with its patch at each position. Lower values are easier.

        The result is indexed by the patch's top left corner, as [top, left]. It may vary with `attempt`, the number of
        the attack's try on this image, and with `patch_index`, which counts the patches placed in one try.
        """
        raise NotImplementedError


class AdaptiveCertifier(Certifier[V]):
    """Base class of the built-in defences, in which each image asks for its own views while batches stay full.

    A subclass writes `answer` and `verdict` for a single image, as generators that ask an `Inquiry` for the model's
    predictions under masks. `predict` and `certify` run those on a batch.
    """

    views: ViewList
    """All the views that the defence may request."""
    first_views: np.ndarray
    """The views that every prediction starts from."""
    verdict_views: np.ndarray
    """The masked views that a verdict can need."""

    def answer(self, inquiry: Inquiry) -> Rule[int]:
        """Return the defence's label for one image, or `ALERT`, from the masked predictions that `inquiry` gives."""
        raise NotImplementedError

    def verdict(self, inquiry: Inquiry, label: int, exhaustive: bool) -> Rule[V]:
        """Predict one image's class, check if that is certified given the true `label`, and return both as a `Verdict`.

        With `exhaustive`, all the masks are tried, even after a wrong prediction has ruled out a certificate.
        """
        raise NotImplementedError

    @property
    def most_views(self) -> int:
        """The most masked views that one verdict can need."""
        return len(self.verdict_views)

    def workload(self, classes: int) -> Workload:
        sample = evenly_spaced(self.verdict_views, SAMPLE_VIEWS)
        return Workload(self.most_views, self.views.boxes_of(sample), self.views.boxes_of(self.first_views))

    def views_to_mislead(self, verdict: V) -> np.ndarray:
        return self.views.boxes_of(self.first_views)

    def predict(self, scorer: ViewScorer, images: torch.Tensor) -> np.ndarray:
        unused_labels = np.zeros(len(images), np.int64)
        answers = self._apply(lambda inquiry, _: self.answer(inquiry), scorer, images, unused_labels, None)
        return np.array(answers, np.int64)

    def certify(
        self,
        scorer: ViewScorer,
        images: torch.Tensor,
        labels: np.ndarray,
        exhaustive: bool = False,
        shared: SharedAnswers | None = None,
    ) -> list[V]:
        def rule(inquiry: Inquiry, label: int) -> Rule[V]:
            return self.verdict(inquiry, label, exhaustive)

        return self._apply(rule, scorer, images, labels.astype(np.int64), shared)

    def _apply(
        self,
        rule: Callable[[Inquiry, int], Rule[T]],
        scorer: ViewScorer,
        images: torch.Tensor,
        labels: np.ndarray,
        shared: SharedAnswers | None,
    ) -> list[T]:
        """Run `rule`, the defence's logic for one image, on all the images, and return its results."""
        views = self.views
        images_at_once = max(MOST_OPEN_VIEWS // views.count, 1)
        results = []
        with scorer.requiring_purity(images):
            check_labels(labels, scorer.classes)
            for start in range(0, len(images), images_at_once):
                part = slice(start, start + images_at_once)
                known = (
                    shared.lent(scorer, views, part) if shared else nullcontext([Answers(views) for _ in labels[part]])
                )
                with known as answers:
                    rules = [
                        rule(Inquiry(image_answers, views), int(label))
                        for image_answers, label in zip(answers, labels[part], strict=True)
                    ]
                    results += run_rules(rules, scorer, images[part], labels[part], views, answers)
        return results


class MaskingCertifier(AdaptiveCertifier[V]):
    """Base class of defences built on a covering set: boxes of which one hides the patch, wherever the patch is.

    Against one patch, each box is a mask. Against several, a mask is a union of up to that many boxes.
    """

    def __init__(self, boxes: np.ndarray, patches: int, masks_per_view: int) -> None:
        self.patches = patches
        self.masked = MaskUnions(boxes, patches * masks_per_view)
        """The views under the covering set's own boxes."""
        self.views = self.masked
        self.verdict_views = np.arange(1, self.masked.count, dtype=np.int32)

    @cached_property
    def unions(self) -> np.ndarray:
        """The indices [masks, patches] of the boxes that make up each mask."""
        return self.masked.sets(self.patches)

    @cached_property
    def one_mask_views(self) -> np.ndarray:
        """The numbers [masks] that identify an image's masked views with each mask applied alone."""
        return self.masked.numbers(self.unions)

    def count_covering_masks(
        self, weak_masks: list[int], attempt: int, patch_index: int, image: Size, patch: Size
    ) -> np.ndarray:
        """Rate how hard an attack is with its patch at each position, by counting the boxes that would hide the patch.

        Returns an array that is indexed by the patch's corner, as [top, left]. Lower values are easier to attack.

        `weak_masks` lists the masks under which the image failed certification. If there are any, the rating changes in
        two ways. First, their boxes are left out of the count. Second, the attack is steered under one box of one weak
        mask: every position outside that box gets a penalty larger than any count. `attempt` selects the weak mask,
        cycling through the list, and `patch_index` selects the box within it.
        """
        covers = covers_patch(self.masked.boxes, image, patch)
        if not weak_masks:
            return covers.sum(axis=0)
        is_strong = np.ones(self.masked.singles, bool)
        is_strong[self.unions[weak_masks]] = False
        target_box = self.unions[weak_masks[attempt % len(weak_masks)], patch_index]
        penalty = np.where(covers[target_box], 0, len(covers))
        return covers[is_strong].sum(axis=0) + penalty
