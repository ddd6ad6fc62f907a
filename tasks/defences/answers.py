"""The model's answers to views, and running a defence's rule on many images at once.

A rule is a generator that yields the views which it lacks, so that one image's logic reads straight through while many
images share each batch. What a rule asks for depends on its image alone: never on the batch size, on the image's
neighbours, or on what other rules have had scored.
"""

from collections.abc import Generator, Hashable
from typing import TypeVar

import numpy as np
import torch

from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.defences.views import UNMASKED, Views
from tasks.scoring.group import Group
from tasks.scoring.scorer import ViewScorer

UNKNOWN = -1
T = TypeVar("T")
Rule = Generator[np.ndarray, None, T]


class Answers:
    """What has been scored of one image, by view."""

    def __init__(self, views: Views) -> None:
        self.top = np.full(views.count, UNKNOWN, np.int32)
        self.confidence = np.zeros(views.count, np.float32)
        """The top softmax value."""
        self.margin = np.zeros(1 + views.singles, np.float32)
        """The true label's lead, in the first views."""

    def make_room(self, views: Views) -> None:
        if (more := views.count - len(self.top)) > 0:
            self.top = np.pad(self.top, (0, more), constant_values=UNKNOWN)
            self.confidence = np.pad(self.confidence, (0, more))


class SharedAnswers:
    """For several defences of one model, in one precision, on the same labelled images."""

    def __init__(self, images: int) -> None:
        self._images = images
        self._kept: dict[Hashable, list[Answers]] = {}

    def of(self, scorer: ViewScorer, views: Views) -> list[Answers]:
        if (key := (scorer, views.key)) not in self._kept:
            self._kept[key] = [Answers(views) for _ in range(self._images)]
        for image, own in enumerate(self._kept[key]):
            own.make_room(views)
            own.top[UNMASKED] = max(others[image].top[UNMASKED] for others in self._kept.values())
        return self._kept[key]


class Inquiry:
    """What one rule has asked about one image."""

    def __init__(self, answers: Answers, views: Views) -> None:
        self.answers, self.asked = answers, np.zeros(views.count, bool)

    def top(self, views: np.ndarray) -> Rule[np.ndarray]:
        """The predictions for these views."""
        self.asked[views] = True
        if len(missing := views[self.answers.top[views] == UNKNOWN]):
            yield distinct(missing)
        return self.answers.top[views]

    def top_of(self, view: int) -> Rule[int]:
        return int((yield from self.top(np.array([view])))[0])

    @property
    def passes(self) -> int:
        """The masked views that were needed, whoever had them scored."""
        return int(self.asked[1:].sum())


def distinct(views: np.ndarray) -> np.ndarray:
    """The first of each, in their order."""
    return views[np.sort(np.unique(views, return_index=True)[1])]


def _top_class(logits: torch.Tensor) -> torch.Tensor:
    return torch.where(logits.isfinite().all(dim=1), logits.argmax(dim=1), UNKNOWN)


def _known(top: np.ndarray) -> np.ndarray:
    """A NaN would otherwise pass for a prediction."""
    if (top == UNKNOWN).any():
        raise InputError("the model gave NaN or infinite logits. Check its weights and its preprocessing.")
    return top


def predictions(logits: torch.Tensor) -> np.ndarray:
    """The top class of each row."""
    return _known(_top_class(logits).cpu().numpy())


def lead(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """By how much each row's label beats the best other class."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)


def _score(
    group: Group, views: Views, requests: dict[int, np.ndarray], labels: np.ndarray, answers: list[Answers]
) -> None:
    """Images are counted within the group."""

    def summary(logits: torch.Tensor, image: np.ndarray) -> torch.Tensor:
        margin = lead(logits, upload(labels[image], logits.device))
        return torch.stack([_top_class(logits).float(), logits.softmax(dim=1).amax(dim=1), margin], dim=1)

    counts = [len(wanted) for wanted in requests.values()]
    masks = views.masks_of(np.concatenate(list(requests.values())))
    scores = group.summarise(np.repeat(list(requests), counts), masks, summary)
    _known(scores[:, 0])
    for (image, wanted), part in zip(requests.items(), np.split(scores, np.cumsum(counts)[:-1]), strict=True):
        own, early = answers[image], wanted <= views.singles
        own.top[wanted], own.confidence[wanted], own.margin[wanted[early]] = part[:, 0], part[:, 1], part[early, 2]


def follow(
    rules: list[Rule[T]],
    scorer: ViewScorer,
    images: torch.Tensor,
    labels: np.ndarray,
    views: Views,
    answers: list[Answers],
) -> list[T]:
    """Run one rule for each image, scoring all their requests together. An image that lacks nothing costs nothing."""
    results: dict[int, T] = {}
    wanted: dict[int, np.ndarray] = {}

    def advance(image: int) -> None:
        try:
            wanted[image] = next(rules[image])
        except StopIteration as finished:
            results[image] = finished.value
            wanted.pop(image, None)

    for image in range(len(rules)):
        advance(image)
    lacking = np.array(list(wanted), int)
    some = images if len(lacking) == len(images) else images[upload(lacking, images.device)]
    for group in scorer.groups(some, views.boxes, views.overlap) if len(lacking) else ():
        members = lacking[group.members]
        while requests := {place: wanted[image] for place, image in enumerate(members) if image in wanted}:
            _score(group, views, requests, labels[members], [answers[image] for image in members])
            for place in requests:
                advance(members[place])
    return [results[image] for image in range(len(rules))]
