"""The guard against given weights that score no better than guessing.

There are too many ways to misread a checkpoint or a data set to know each one. Nearly all end at chance, so the
weights are tried on a sample of the images first. Sound weights pass after a few images. Where the order of the classes
is only a guess, the sample is larger, so that even two classes that have changed places show.
"""

import json
from collections.abc import Iterator

import numpy as np
import torch

from tasks.core.devices import true_float32, upload
from tasks.core.errors import InputError
from tasks.core.statistics import wilson_interval
from tasks.data.classes import natural_order
from tasks.data.loader import Decoded
from tasks.data.preprocess import Preprocess
from tasks.defences.answers import predictions
from tasks.evaluations.loaded import LoadedModel
from tasks.models.setup import ModelSetup

LEAST_IMAGES, MOST_IMAGES = 20, 512
BY_LUCK = 1e-4  # weights pass once guessing would do as well less often than this
NEAR_CHANCE = 0.25  # they fail only if they are surely under this share of the way from chance to 100%
MOST_LISTED_CLASSES = 200
IMAGES_A_CLASS = 24  # enough to show that two classes have changed places
USUAL_CAUSES = (
    "The usual causes are another order of the classes (class_order: on the dataset), other preprocessing "
    "(preprocess: with mean, std, crop or channels, and image_size: on the model), and weights for other classes."
)


def is_guarded(setup: ModelSetup) -> bool:
    """Whether these weights, if they are evaluated as they were given, must score above chance."""
    has_enough = setup.data is not None and setup.data.eval.count >= LEAST_IMAGES
    return has_enough and setup.model.origin is not None and not setup.model.allow_chance and not setup.cannot_classify


def beats_chance(hits: int, images: int, chance: float) -> bool:
    """Whether so many hits are too many to be luck, if each image is a hit with the probability `chance`."""
    shares = torch.tensor(chance, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    tail = torch.distributions.Binomial(images, shares).log_prob(torch.arange(hits, images + 1.0).double())
    return float(tail.exp().sum()) < BY_LUCK


class _Sample:
    """The labels of the images that have been tried so far, and the model's predictions for them."""

    def __init__(self, loaded: LoadedModel, preprocess: Preprocess) -> None:
        self.loaded, self.preprocess = loaded, preprocess
        self.labels, self.predicted = np.zeros(0, int), np.zeros(0, int)

    def _predict(self, pixels: torch.Tensor) -> np.ndarray:
        images = self.preprocess.normalise(upload(pixels, self.loaded.device)).contiguous()
        with torch.inference_mode(), true_float32():
            logits = self.loaded.model(images)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            raise InputError("the model must return one tensor of logits, [images, classes]. Wrap it so that it does.")
        return predictions(logits)

    def _batches(self) -> Iterator[Decoded]:
        """A fixed, shuffled choice of the images, in batches that double."""
        order, done = self.loaded.images.shuffled(np.random.default_rng(0))[:MOST_IMAGES], 0
        while done < len(order):
            self.loaded.pulse()
            size = min(max(done, 4), 64)
            yield self.loaded.images.decode(order[done : done + size])
            done += size

    def fill(self, at_least: int) -> "_Sample":
        """Try images until the weights pass, and `at_least` so many if there are."""
        size = self.loaded.batch_size("inference")
        for decoded in self._batches():
            parts = size.over(len(decoded.keys), lambda part: self._predict(decoded.pixels[part]))  # noqa: B023
            self.labels, self.predicted = np.append(self.labels, decoded.labels), np.hstack([self.predicted, *parts])
            if len(self.labels) >= at_least and self.passes():
                break
        return self

    @property
    def hits(self) -> int:
        return int((self.labels == self.predicted).sum())

    @property
    def chance(self) -> float:
        """What these predictions would score on shuffled labels. So always answering the commonest class is chance."""
        labels, uniform = self.loaded.images.labels, 1 / self.loaded.setup.outputs
        if not np.ptp(labels):  # shuffling changes nothing
            return uniform
        shares = np.bincount(labels, minlength=self.predicted.max() + 1) / len(labels)
        return max(float(shares[self.predicted].mean()), uniform)

    def passes(self) -> bool:
        return len(self.labels) > 0 and beats_chance(self.hits, len(self.labels), self.chance)

    def is_at_chance(self) -> bool:
        """Whether the sample is large enough to be sure that the weights have next to no skill."""
        if len(self.labels) < LEAST_IMAGES or self.passes():
            return False
        if not np.ptp(self.predicted) and len(self.labels) - self.hits >= LEAST_IMAGES // 2:
            return True  # one answer for everything, however common that class is
        highest = wilson_interval(self.hits / len(self.labels), len(self.labels))[1]
        return highest < self.chance + NEAR_CHANCE * (1 - self.chance)


def _matched(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """For each label, the output that it gets in the one-to-one match with the most hits."""
    from scipy.optimize import linear_sum_assignment

    counts = np.zeros((classes, classes))
    np.add.at(counts, (labels, predicted), 1)
    return linear_sum_assignment(counts, maximize=True)[1]


def _order_that_fits(sample: _Sample) -> str | None:
    """A `class_order` that does better beyond luck, fitted to each half of the sample and tried on the other."""
    setup, labels, predicted = sample.loaded.setup, sample.labels, sample.predicted
    assert setup.data is not None
    classes = setup.data.classes
    if setup.outputs != len(classes) or len(classes) > MOST_LISTED_CLASSES or predicted.max() >= len(classes):
        return None
    if (labels != predicted).sum() < -np.log2(BY_LUCK):  # too few to mend, and SciPy need not be imported
        return None
    halves = slice(0, None, 2), slice(1, None, 2)
    guesses = np.empty_like(labels)
    for fitted, tried in (halves, halves[::-1]):
        guesses[tried] = _matched(labels[fitted], predicted[fitted], len(classes))[labels[tried]]
    fitted_hits, own_hits = guesses == predicted, labels == predicted
    by_luck = float((np.bincount(predicted, minlength=len(classes)) / len(labels))[guesses].mean())
    gained, changed = int((fitted_hits & ~own_hits).sum()), int((fitted_hits != own_hits).sum())
    if not beats_chance(int(fitted_hits.sum()), len(labels), by_luck) or not beats_chance(gained, changed, 0.5):
        return None
    outputs = _matched(labels, predicted, len(classes))
    order = [classes[number] for number in np.argsort(outputs[setup.class_outputs or slice(None)])]
    setting = "natural" if order == natural_order(classes) else json.dumps(order, ensure_ascii=False)
    accuracy = (outputs[labels] == predicted).mean()
    return f"They score {accuracy:.0%} with the classes in another order. Write class_order: {setting} on the dataset."


def _swap_that_fits(sample: _Sample) -> str | None:
    """The `channels` under which the weights are right, if they are."""
    if sample.loaded.setup.model.takes_grey:
        return None
    channels = "bgr" if sample.preprocess.channels == "rgb" else "rgb"
    swapped = _Sample(sample.loaded, sample.preprocess.model_copy(update={"channels": channels})).fill(MOST_IMAGES)
    if not swapped.passes():
        return None
    return (
        f"They score {swapped.hits / len(swapped.labels):.0%} with red and blue swapped. Write preprocess: "
        f"{{channels: {channels}}} on the model."
    )


def refuse_chance(loaded: LoadedModel) -> None:
    """Raise `InputError`, with the likely causes, if given weights score at chance or have their classes mixed up."""
    if not is_guarded(loaded.setup):
        return
    setup = loaded.setup
    doubts_order = setup.order_is_guessed and setup.outputs <= MOST_LISTED_CLASSES
    sample = _Sample(loaded, setup.preprocess).fill(IMAGES_A_CLASS * setup.outputs if doubts_order else 0)
    score = f"the weights get {sample.hits} of {len(sample.labels)} images right"
    if sample.is_at_chance():
        score += f", where guessing would get about {sample.chance * len(sample.labels):.0f}"
        advice = [_swap_that_fits(sample), _order_that_fits(sample), USUAL_CAUSES]
    elif doubts_order and (order := _order_that_fits(sample)):
        advice = [order]
    else:
        return
    way_on = "To evaluate them anyway, write allow_chance: true on the model."
    raise InputError(" ".join(filter(None, [f"{score}.", *advice, way_on])))
