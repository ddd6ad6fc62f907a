"""Runs a defence's rule on many images at once, and caches the model's answers to their views.

A view is an image with masks applied. A rule is a generator that yields the numbers of the views that it still needs,
and returns its result. One image's logic therefore reads straight through, while many images share each batch. What a
rule asks for depends on its image alone: never on the batch size, on other images, or on what is already cached.
"""

from collections.abc import Generator, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.defences.view_lists import UNMASKED, ViewList
from tasks.scoring.group import Group
from tasks.scoring.scorer import ViewScorer

UNKNOWN = -1
"""Stands in for the prediction of a view that has not been scored."""
T = TypeVar("T")
Rule = Generator[np.ndarray, None, T]
"""A generator that yields arrays of view numbers to be scored, and returns a `T`."""


class Answers:
    """The model's predicted class and confidence for each masked view of one image, filled in as they are computed.

    The arrays are indexed by the number that `ViewList` gives each combination of masks.
    """

    def __init__(self, views: ViewList) -> None:
        self.top = np.full(views.count, UNKNOWN, np.int32)
        """The predicted class."""
        self.confidence = np.zeros(views.count, np.float32)
        """The top softmax value."""
        self.margin = np.zeros(views.count, np.float32)
        """How far the true label's logit leads the others. It may decide the order of the views, but never a result."""

    def make_room(self, views: ViewList) -> None:
        """Grow the arrays, if needed, to one entry per masked view in `views`."""
        extra = views.count - len(self.top)
        if extra > 0:
            self.top = np.pad(self.top, (0, extra), constant_values=UNKNOWN)
            self.confidence = np.pad(self.confidence, (0, extra))
            self.margin = np.pad(self.margin, (0, extra))

    def copy_from(self, other: "Answers", theirs: slice, ours: slice) -> None:
        """Copy the predictions for the views `theirs` in `other` to the views `ours` here."""
        self.top[ours] = other.top[theirs]
        self.confidence[ours] = other.confidence[theirs]
        self.margin[ours] = other.margin[theirs]


class SharedAnswers:
    """A cache of the model's predictions for masked images, shared by several defences so that none is run twice.

    It holds only real outputs of the model, never a label that a defence has derived. All its users must have the same
    model, precision and labelled images.
    """

    def __init__(self, images: int) -> None:
        self._images = images
        self._cache: dict[Hashable, list[Answers]] = {}

    @contextmanager
    def lent(self, scorer: ViewScorer, views: ViewList, images: slice) -> Iterator[list[Answers]]:
        """Provide what is known of some images under `views`, and keep what is added to it inside the `with` block."""
        parts = [(self._cached(scorer, part)[images], slice(part.count), numbers) for part, numbers in views.parts]
        lent = [Answers(views) for _ in range(self._images)[images]]
        for cached, own_numbers, numbers in parts:
            for answers, known in zip(lent, cached, strict=True):
                answers.copy_from(known, own_numbers, numbers)
        yield lent
        for cached, own_numbers, numbers in parts:
            for answers, known in zip(lent, cached, strict=True):
                known.copy_from(answers, numbers, own_numbers)

    def _cached(self, scorer: ViewScorer, views: ViewList) -> list[Answers]:
        """Return each image's cached predictions and confidences under the combinations of masks in `views`.

        Each `scorer`, which runs the model with its own way of masking, has a separate cache. The prediction for the
        unmasked image is the same in all the caches, so it is copied between them.
        """
        key = (scorer, views.key)
        if key not in self._cache:
            self._cache[key] = [Answers(views) for _ in range(self._images)]
        for image, answers in enumerate(self._cache[key]):
            answers.make_room(views)
            answers.top[UNMASKED] = max(cached[image].top[UNMASKED] for cached in self._cache.values())
        return self._cache[key]


class Inquiry:
    """Gives a defence the model's predictions for masked views of one image, and records which views it asked for."""

    def __init__(self, answers: Answers, views: ViewList) -> None:
        self.answers = answers
        self.asked = np.zeros(views.count, bool)

    def top(self, views: np.ndarray) -> Rule[np.ndarray]:
        """Return the model's predicted class for each of the image's masked views with these numbers.

        This is a generator. It first yields the numbers that have no prediction yet, for the caller to compute.
        """
        self.asked[views] = True
        missing = views[self.answers.top[views] == UNKNOWN]
        if len(missing):
            yield distinct(missing)
        return self.answers.top[views]

    def top_of(self, view: int) -> Rule[int]:
        """Return the model's predicted class for one masked view of the image, given the view's number.

        This is a generator. If there is no prediction yet, it first yields the number, for the caller to compute.
        """
        predicted = yield from self.top(np.array([view]))
        return int(predicted[0])

    @property
    def passes(self) -> int:
        """The number of masked views of the image that the defence asked for, whether or not they were cached."""
        return int(self.asked[1:].sum())


def distinct(views: np.ndarray) -> np.ndarray:
    """Remove repeats from an array of integers, keeping the first of each in its place."""
    _, first_places = np.unique(views, return_index=True)
    return views[np.sort(first_places)]


def _top_class(logits: torch.Tensor) -> torch.Tensor:
    """Return each row's top class, or `UNKNOWN` for a row with a NaN or an infinity."""
    return torch.where(logits.isfinite().all(dim=1), logits.argmax(dim=1), UNKNOWN)


def _check_finite(top: np.ndarray) -> None:
    """Refuse predictions that came from NaN or infinite logits, which would otherwise pass for real ones."""
    if (top == UNKNOWN).any():
        raise InputError("the model gave NaN or infinite logits. Check its weights and its preprocessing.")


def predictions(logits: torch.Tensor) -> np.ndarray:
    """Return the top class [N] of logits [N, classes]. Raise `InputError` if a logit is NaN or infinite."""
    top = _top_class(logits).cpu().numpy()
    _check_finite(top)
    return top


def label_margin(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return how far each label's logit is above the best other class's, for logits [N, classes] and labels [N]."""
    of_label = logits.gather(1, labels[:, None])[:, 0]
    best_other = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    return of_label - best_other


def _score(
    group: Group, views: ViewList, requests: dict[int, np.ndarray], labels: np.ndarray, answers: list[Answers]
) -> None:
    """Run the model on the masked views requested for each image, and store the predictions in `answers`.

    `group` holds the images that are run together. `requests`, `labels` and `answers` are all indexed by an image's
    place in it.
    """

    def summary(logits: torch.Tensor, image: np.ndarray) -> torch.Tensor:
        margin = label_margin(logits, upload(labels[image], logits.device))
        return torch.stack([_top_class(logits).float(), logits.softmax(dim=1).amax(dim=1), margin], dim=1)

    counts = [len(wanted) for wanted in requests.values()]
    masks = views.masks_of(np.concatenate(list(requests.values())))
    scores = group.summarise(np.repeat(list(requests), counts), masks, summary)
    _check_finite(scores[:, 0])
    by_image = np.split(scores, np.cumsum(counts)[:-1])
    for (image, wanted), image_scores in zip(requests.items(), by_image, strict=True):
        top, confidence, margin = image_scores.T
        answers[image].top[wanted] = top
        answers[image].confidence[wanted] = confidence
        answers[image].margin[wanted] = margin


def run_rules(
    rules: list[Rule[T]],
    scorer: ViewScorer,
    images: torch.Tensor,
    labels: np.ndarray,
    views: ViewList,
    answers: list[Answers],
) -> list[T]:
    """Run a defence's logic for many images at once, batching their forward passes, and return each image's result.

    Each of `rules` is one image's generator, which yields the numbers of the masked views whose predictions it needs.
    Those are computed and stored in `answers`. An image that needs only cached predictions never reaches the model.
    """
    results: dict[int, T] = {}
    wanted: dict[int, np.ndarray] = {}

    def advance(image: int) -> None:
        try:
            wanted[image] = next(rules[image])
        except StopIteration as finished:
            results[image] = finished.value
            wanted.pop(image, None)

    def finish_group(group: Group, members: np.ndarray) -> None:
        while requests := {place: wanted[image] for place, image in enumerate(members) if image in wanted}:
            _score(group, views, requests, labels[members], [answers[image] for image in members])
            for place in requests:
                advance(members[place])

    for image in range(len(rules)):
        advance(image)
    unfinished = np.array(list(wanted), int)
    if len(unfinished):
        to_score = images if len(unfinished) == len(images) else images[upload(unfinished, images.device)]
        for group in scorer.groups(to_score, views.boxes, views.overlap):
            finish_group(group, unfinished[group.members])
    return [results[image] for image in range(len(rules))]
