"""Predicts for images that have no label, and says of each prediction whether it is certified."""

from collections.abc import Sequence
from typing import TypedDict

import torch

from tasks.core.devices import upload
from tasks.core.locks import device_of
from tasks.data.classes import synset_words
from tasks.defences.certifier import ALERT
from tasks.defences.saved_model import SavedModel


class Prediction(TypedDict):
    """A defended model's answer for one image."""

    class_name: str | None
    """None after an alert, or if the model's classes have no names."""
    label: int
    """The number of the class, or `ALERT`."""
    alert: bool
    certified: bool
    """Whether no patch can change the label or, with a detector, change it without an alert."""


def _class_names(saved: SavedModel) -> dict[int, str]:
    """Return the name of each of a model's outputs, with ImageNet's synsets in words. It is empty if none is known."""
    names = saved.config.get("label_names") or []
    if len(names) != saved.config["num_classes"]:
        return {}
    words = synset_words(names)
    return {label: words.get(name, name) for label, name in enumerate(names)}


def predict_certified(saved: SavedModel, inputs: Sequence[torch.Tensor]) -> list[Prediction]:
    """Predict through the defence for model inputs [3, H, W], and certify each image for the label that it got.

    A certificate for that label proves that the answer stands under any patch, and not that it is correct.
    """
    if not inputs:
        return []
    images = upload(torch.stack(list(inputs)), device_of(saved.model))
    labels = saved.defended(images)
    answered = labels != ALERT
    verdicts = iter(saved.defended.certify(images[answered], labels[answered]))
    names = _class_names(saved)
    found = []
    for label in labels.tolist():
        verdict = None if label == ALERT else next(verdicts)
        certified = verdict is not None and verdict.certified and verdict.defended == label
        found.append(Prediction(class_name=names.get(label), label=label, alert=label == ALERT, certified=certified))
    return found
