"""Refuses supplied weights that score no better than guessing, and suggests the likely cause.

There are too many ways to misread a checkpoint or a data set to check for each one. Nearly all of them give chance
accuracy, so the weights are first tried on a sample of the images. Sound weights pass after a few images. Where the
order of the classes is only a guess, the sample is larger, so that even two swapped classes are noticed.
"""

import json
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from tasks.core.devices import true_float32, upload
from tasks.core.errors import InputError
from tasks.core.statistics import wilson_interval
from tasks.data.classes import natural_order
from tasks.data.loader import Decoded
from tasks.data.preprocess import Preprocess
from tasks.defences.answers import predictions
from tasks.evaluations.loaded_model import LoadedModel
from tasks.models.setup import ModelSetup

LEAST_IMAGES = 20
MOST_IMAGES = 512
BY_LUCK = 1e-4
"""Weights pass once the probability that guessing would do as well is below this."""
NEAR_CHANCE = 0.25
"""Weights fail only if their accuracy is surely below this share of the way from chance to 100%."""
MOST_LISTED_CLASSES = 200
"""With more classes than this, no other order of the classes is looked for."""
IMAGES_PER_CLASS = 24
"""Enough images to show that two classes have changed places."""
USUAL_CAUSES = (
    "The usual causes are another order of the classes (class_order: on the dataset), other preprocessing "
    "(preprocess: with mean, std, crop or channels, and image_size: on the model), and weights for other classes."
)


def is_guarded(setup: ModelSetup) -> bool:
    """Tell whether a model's supplied weights must score above chance before they are evaluated without training."""
    has_enough = setup.data is not None and setup.data.eval.count >= LEAST_IMAGES
    return has_enough and setup.model.origin is not None and not setup.model.allow_chance and not setup.cannot_classify


def beats_chance(hits: int, images: int, chance: float) -> bool:
    """Tell whether `hits` correct predictions out of `images` are too many to be luck, by a binomial test.

    `chance` is the probability that a guess is correct.
    """
    probability = torch.tensor(chance, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    tail = torch.distributions.Binomial(images, probability).log_prob(torch.arange(hits, images + 1.0).double())
    return float(tail.exp().sum()) < BY_LUCK


class _Sample:
    """A growing sample of the evaluation images, with their labels and the model's predictions for them."""

    def __init__(self, loaded: LoadedModel, preprocess: Preprocess) -> None:
        self.loaded = loaded
        self.preprocess = preprocess
        self.labels = np.zeros(0, int)
        self.predicted = np.zeros(0, int)

    def _predict(self, pixels: torch.Tensor, part: slice) -> np.ndarray:
        images = self.preprocess.normalise(upload(pixels[part], self.loaded.device)).contiguous()
        with torch.inference_mode(), true_float32():
            logits = self.loaded.model(images)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            raise InputError("the model must return one tensor of logits, [images, classes]. Wrap it so that it does.")
        return predictions(logits)

    def _batches(self) -> Iterator[Decoded]:
        """Decode the images in a fixed shuffled order, in batches that double in size."""
        order = self.loaded.images.shuffled(np.random.default_rng(0))[:MOST_IMAGES]
        done = 0
        while done < len(order):
            self.loaded.pulse()
            size = min(max(done, 4), 64)
            yield self.loaded.images.decode(order[done : done + size])
            done += size

    def grow(self, at_least: int) -> "_Sample":
        """Classify more evaluation images, add them to the sample, and return the sample.

        It stops once the sample has `at_least` images and the model beats chance on them, or when no images are left.
        """
        batch_size = self.loaded.batch_size("inference")
        for decoded in self._batches():
            parts = batch_size.over(len(decoded.keys), partial(self._predict, decoded.pixels))
            self.predicted = np.hstack([self.predicted, *parts])
            self.labels = np.append(self.labels, decoded.labels)
            if len(self.labels) >= at_least and self.is_above_chance():
                break
        return self

    @property
    def hits(self) -> int:
        return int((self.labels == self.predicted).sum())

    @property
    def chance(self) -> float:
        """The accuracy that these predictions would have on shuffled labels, or that of a uniform guess if higher.

        By this measure, always predicting the commonest class is no better than chance.
        """
        labels = self.loaded.images.labels
        uniform = 1 / self.loaded.setup.outputs
        if not np.ptp(labels):  # there is only one class, so shuffling changes nothing
            return uniform
        class_shares = np.bincount(labels, minlength=self.predicted.max() + 1) / len(labels)
        return max(float(class_shares[self.predicted].mean()), uniform)

    def is_above_chance(self) -> bool:
        return len(self.labels) > 0 and beats_chance(self.hits, len(self.labels), self.chance)

    def is_at_chance(self) -> bool:
        """Tell whether the sample shows beyond doubt that the weights are hardly better than guessing."""
        if len(self.labels) < LEAST_IMAGES or self.is_above_chance():
            return False
        if not np.ptp(self.predicted) and len(self.labels) - self.hits >= LEAST_IMAGES // 2:
            return True  # one answer for everything, however common that class is
        highest_plausible = wilson_interval(self.hits / len(self.labels), len(self.labels))[1]
        return highest_plausible < self.chance + NEAR_CHANCE * (1 - self.chance)


def _best_matching(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Match labels to model outputs one to one so that most predictions are correct. Return each label's output."""
    from scipy.optimize import linear_sum_assignment

    counts = np.zeros((classes, classes))
    np.add.at(counts, (labels, predicted), 1)
    return linear_sum_assignment(counts, maximize=True)[1]


def _reordering_helps(labels: np.ndarray, predicted: np.ndarray, classes: int) -> bool:
    """Tell whether another order of the classes beats both chance and the present order, by more than luck.

    An order is fitted to each half of the sample, and tested on the other half.
    """
    even, odd = slice(0, None, 2), slice(1, None, 2)
    reordered = np.empty_like(labels)
    for fitted, tested in ((even, odd), (odd, even)):
        reordered[tested] = _best_matching(labels[fitted], predicted[fitted], classes)[labels[tested]]
    new_hits = reordered == predicted
    old_hits = labels == predicted
    chance = float((np.bincount(predicted, minlength=classes) / len(labels))[reordered].mean())
    gained = int((new_hits & ~old_hits).sum())
    changed = int((new_hits != old_hits).sum())
    return beats_chance(int(new_hits.sum()), len(labels), chance) and beats_chance(gained, changed, 0.5)


def _class_order_advice(sample: _Sample) -> str | None:
    """Suggest a `class_order` setting under which the weights do clearly better, if there is one."""
    setup = sample.loaded.setup
    labels = sample.labels
    predicted = sample.predicted
    assert setup.data is not None
    classes = setup.data.classes
    if setup.outputs != len(classes) or len(classes) > MOST_LISTED_CLASSES or predicted.max() >= len(classes):
        return None
    if (labels != predicted).sum() < -np.log2(BY_LUCK):  # too few errors to prove a gain; saves importing SciPy
        return None
    if not _reordering_helps(labels, predicted, len(classes)):
        return None
    outputs = _best_matching(labels, predicted, len(classes))
    order = [classes[number] for number in np.argsort(outputs[setup.class_outputs or slice(None)])]
    setting = "natural" if order == natural_order(classes) else json.dumps(order, ensure_ascii=False)
    accuracy = (outputs[labels] == predicted).mean()
    return f"They score {accuracy:.0%} with the classes in another order. Write class_order: {setting} on the dataset."


def _channel_order_advice(sample: _Sample) -> str | None:
    """Suggest swapping the red and blue channels, if the weights beat chance that way."""
    if sample.loaded.setup.model.takes_grey:
        return None
    channels = "bgr" if sample.preprocess.channels == "rgb" else "rgb"
    swapped = _Sample(sample.loaded, sample.preprocess.model_copy(update={"channels": channels})).grow(MOST_IMAGES)
    if not swapped.is_above_chance():
        return None
    return (
        f"They score {swapped.hits / len(swapped.labels):.0%} with red and blue swapped. Write preprocess: "
        f"{{channels: {channels}}} on the model."
    )


def refuse_chance(loaded: LoadedModel) -> None:
    """Raise `InputError`, with the likely causes, if supplied weights score at chance or mix their classes up."""
    setup = loaded.setup
    if not is_guarded(setup):
        return
    doubts_order = setup.order_is_guessed and setup.outputs <= MOST_LISTED_CLASSES
    sample = _Sample(loaded, setup.preprocess).grow(IMAGES_PER_CLASS * setup.outputs if doubts_order else 0)
    finding = f"the weights classify {sample.hits} of {len(sample.labels)} images correctly"
    advice = []
    if sample.is_at_chance():
        finding += f", where guessing would get about {sample.chance * len(sample.labels):.0f}"
        advice = [_channel_order_advice(sample), _class_order_advice(sample), USUAL_CAUSES]
    elif doubts_order:
        advice = [_class_order_advice(sample)]
    if any(advice):
        override = "To evaluate them anyway, write allow_chance: true on the model."
        raise InputError(" ".join([f"{finding}.", *filter(None, advice), override]))
