"""Runs a plug-in defence's `predict` and `certify` on a real model, and checks what they return."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from tasks.core.boxes import covers_patch
from tasks.core.errors import InputError
from tasks.core.sizes import MaskUnit, Size
from tasks.defences.answers import SharedAnswers, predictions
from tasks.defences.certifier import ALERT, SAMPLE_VIEWS, Certifier, Verdict, Workload, check_labels, evenly_spaced
from tasks.defences.mask_sets import MaskSet
from tasks.defences.views import Box, Request, Score, Views, mask_indices, padded_boxes
from tasks.models.tokens import rows_of
from tasks.scoring.scorer import ViewScorer

MOST_KEPT_LOGITS = 1 << 25
"""The limit on the logits of all the images that a rule gets at once, unless a single image has more."""
COST_OF_A_VIEW = 128
"""What it costs to keep a view besides its logits, counted in logits."""
LEAST_VIEWS_TO_REUSE = 4
"""With fewer views per image, a CNN's pass over the unmasked image costs more than reusing its activations saves."""
SURE_LOGIT = 20.0


class BatchRule(Protocol):
    """The part of a `masksweep.Defence` that its author writes."""

    def predict(self, views: Views) -> Any:
        """Return each image's label, or `ALERT`."""

    def certify(self, views: Views, labels: np.ndarray) -> Any:
        """Flag the images for which the defence's promise holds under every patch."""


@dataclass(frozen=True)
class PluginVerdict(Verdict):
    """One image's verdict under a plug-in defence."""

    undefended: int
    read_boxes: np.ndarray = field(repr=False)
    """The boxes [V, K, 4] of the views that the prediction read."""


def _score(scorer: ViewScorer, images: torch.Tensor, requests: list[Request], mask_sets: list[MaskSet]) -> torch.Tensor:
    """Compute the logits [V, classes] of requested views of `images`, reusing a CNN's activations where that pays.

    Reuse has to be set up and checked for each table of boxes, so it is tried only for the defence's own mask sets.
    """
    views = [view for _, view in requests]
    needed, image_of_view = np.unique([image for image, _ in requests], return_inverse=True)
    boxes = {box for view in views for box in view}
    tables: list[list[Box]] = [list(map(tuple, masks.boxes.tolist())) for masks in mask_sets]
    known_table = next((table for table in tables if boxes <= set(table)), None)
    table = known_table or sorted(boxes)
    reuse = known_table is not None and len(views) >= LEAST_VIEWS_TO_REUSE * len(needed)
    masks = mask_indices(views, table)
    sizes = np.array([len(view) for view in views])

    parts = []
    order = []
    for group in scorer.groups(rows_of(images, needed), np.array(table, int).reshape(-1, 4), reuse):
        in_group = (image_of_view >= group.members.start) & (image_of_view < group.members.stop)
        for rows in map(np.flatnonzero, (in_group & (sizes <= 1), in_group & (sizes > 1))):  # pairs build on singles
            if len(rows):
                parts.append(group.score(image_of_view[rows] - group.members.start, *masks[rows].T))
                order.append(rows)
    logits = rows_of(torch.cat(parts), np.argsort(np.concatenate(order)))
    predictions(logits)  # refuses NaN
    return logits


def _always_sure(classes: int, requests: list[Request], mask_sets: list[MaskSet]) -> torch.Tensor:
    """Return the logits of an imaginary model that is sure of class 0 in every view."""
    logits = torch.zeros(classes)
    logits[0] = SURE_LOGIT
    return logits.expand(len(requests), -1)


class PluginCertifier(Certifier[PluginVerdict]):
    """A plug-in defence that has been set up for one patch and one size of input."""

    def __init__(self, rule: BatchRule, name: str, may_alert: bool, image: Size, patch: Size, unit: MaskUnit) -> None:
        self._rule = rule
        self._name = name
        self._may_alert = may_alert
        self._geometry = image, patch, unit
        self._workloads: dict[int, Workload] = {}

    def workload(self, classes: int) -> Workload:
        """Find the views that the rule asks for, by running it for an imaginary model that is always right and sure."""
        if classes not in self._workloads:
            views = self._views(partial(_always_sure, classes), 2, classes)
            self._predicted(views)
            first = views.asked()[0]
            self._certified(views, np.zeros(len(views), np.int64))
            masked = [view for view in views.asked()[0] if view]
            sample = evenly_spaced(padded_boxes(masked or [()]), SAMPLE_VIEWS)
            self._workloads[classes] = Workload(len(masked), sample, padded_boxes(first or [()]))
        return self._workloads[classes]

    def predict(self, scorer: ViewScorer, images: torch.Tensor) -> np.ndarray:
        with scorer.requiring_purity(images):
            return np.concatenate([self._predicted(views) for _, views in self._batches(scorer, images)])

    def certify(
        self,
        scorer: ViewScorer,
        images: torch.Tensor,
        labels: np.ndarray,
        exhaustive: bool = False,
        shared: SharedAnswers | None = None,
    ) -> list[PluginVerdict]:
        verdicts = []
        with scorer.requiring_purity(images):
            check_labels(labels, scorer.classes)
            for part, views in self._batches(scorer, images):
                verdicts += self._verdicts(views, labels[part].astype(np.int64))
        return verdicts

    def views_to_mislead(self, verdict: PluginVerdict) -> np.ndarray:
        return verdict.read_boxes

    def position_difficulty(
        self, verdict: PluginVerdict, image: Size, patch: Size, attempt: int, patch_index: int
    ) -> np.ndarray:
        """Rate each patch position by how many of the prediction's masks would hide the whole patch."""
        boxes = np.unique(verdict.read_boxes.reshape(-1, 4), axis=0)
        return np.asarray(covers_patch(boxes, image, patch).sum(axis=0))

    def _views(self, score: Score, images: int, classes: int) -> Views:
        return Views(score, images, *self._geometry, classes)

    def _batches(self, scorer: ViewScorer, images: torch.Tensor) -> Iterator[tuple[slice, Views]]:
        """Split the images into batches whose logits fit in memory, and yield each one's slice and `Views`."""
        logits_per_image = (1 + self.workload(scorer.classes).most_views) * (scorer.classes + COST_OF_A_VIEW)
        at_once = max(MOST_KEPT_LOGITS // logits_per_image, 1)
        for start in range(0, len(images), at_once):
            part = slice(start, start + at_once)
            yield part, self._views(partial(_score, scorer, images[part]), len(images[part]), scorer.classes)

    def _verdicts(self, views: Views, labels: np.ndarray) -> list[PluginVerdict]:
        defended = self._predicted(views)
        read = views.asked()
        certified = self._certified(views, labels)
        is_kept = (defended == labels) | ((defended == ALERT) & self._may_alert)
        if (certified & ~is_kept).any():
            row = int(np.argmax(certified & ~is_kept))
            answer = "an alert" if defended[row] == ALERT else f"class {defended[row]}"
            raise InputError(
                f"the defence {self._name} is unsound: it certifies an image of class {labels[row]}, for which it "
                f"predicts {answer} even without a patch. Correct its certify, its predict or its promise."
            )
        passes = [sum(map(bool, asked)) for asked in views.asked()]
        undefended = predictions(views.logits()[:, 0])
        # As for the built-in detectors, an alert earns no certificate on an image that the model gets wrong anyway.
        certified = certified & ((defended == labels) | (undefended == labels))
        return [
            PluginVerdict(
                defended=int(defended[row]),
                certified=bool(certified[row]),
                passes=passes[row],
                rival=None,
                undefended=int(undefended[row]),
                read_boxes=padded_boxes(read[row] or [()]),
            )
            for row in range(len(views))
        ]

    def _predicted(self, views: Views) -> np.ndarray:
        labels = self._per_image(self._rule.predict(views), views, "predict", "iu", "one whole label")
        outside = labels[(labels < ALERT) | (labels >= views.classes)]
        if len(outside):
            raise InputError(
                f"predict of the defence {self._name} returned the label {outside[0]}. Return a class from 0 to "
                f"{views.classes - 1}, or masksweep.ALERT."
            )
        return labels.astype(np.int64)

    def _certified(self, views: Views, labels: np.ndarray) -> np.ndarray:
        return self._per_image(self._rule.certify(views, labels.copy()), views, "certify", "b", "one bool")

    def _per_image(self, returned: Any, views: Views, method: str, kinds: str, wanted: str) -> np.ndarray:
        """Return a rule's result as an array [N] whose NumPy kind is one of `kinds`, or raise `InputError`."""
        values = returned.cpu().numpy() if torch.is_tensor(returned) else np.asarray(returned)
        if values.shape != (len(views),) or values.dtype.kind not in kinds:
            found = "None" if returned is None else f"{values.dtype} {list(values.shape)}"
            raise InputError(
                f"{method} of the defence {self._name} must return {wanted} per image, but for {len(views)} images it "
                f"returned {found}."
            )
        return values
