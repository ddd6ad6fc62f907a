"""The `attack` evaluation: an adaptive patch attack on each image, which also audits the certificates.

The defence says where it is weakest. The patch goes there, and is optimised against the masked views that every
prediction reads. Then the real defence predicts. The accuracy that remains is an upper bound on robust accuracy.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import torch.nn.functional as F

from tasks.core.arrays import Arrays, npz
from tasks.core.boxes import joined_views
from tasks.core.devices import true_float32, upload
from tasks.core.pictures import contact_sheet
from tasks.core.registry import register
from tasks.core.settings import Positive
from tasks.core.sizes import Size
from tasks.defences.answers import label_margin
from tasks.defences.built_in import DoubleMaskingDefence
from tasks.defences.certifier import ALERT, Verdict
from tasks.defences.claims import BROKEN_CERTIFICATE, RIGHT_OR_ALERT
from tasks.evaluations.base import EvidencedFailure, Outcome
from tasks.evaluations.declarations import ACCURACY, EXAMPLE_ANSWERS, EXAMPLE_ROWS, Declarations
from tasks.evaluations.defence_evaluation import CertifyingEvaluation
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.evaluations.patches import paste
from tasks.evaluations.verdicts import verdict_columns
from tasks.models.setup import ModelSetup

CONFIDENT_MARGIN = 6
"""A margin between logits at which a prediction is confident enough for any usual threshold of a detector."""
_CLEAN_COLUMNS = DoubleMaskingDefence().result_columns()
"""The columns for the image without a patch. They are the same for every defence, and null where it has no value."""


def _survives(answers: Any, labels: Any, counts_alert: Any) -> Any:
    """Flag the images that withstood the attack: those whose defended label is correct, or is an alert that counts."""
    return (answers == labels) | ((answers == ALERT) & counts_alert)


@register
class Attack(CertifyingEvaluation):
    """Attack each image behind a defence with its own patch. Breaking a certified image is reported as a failure."""

    kind = "attack"

    precision: Literal["fp32"] = "fp32"
    """Only fp32, since the attack audits certificates and half precision could give a false alarm."""
    steps: Positive = 40
    """The number of optimiser steps at each position that is tried."""
    tries: Positive = 4
    """The number of patch positions to try on an uncertified image. A certified image gets half as many."""

    def needs_only_top_class(self) -> bool:
        return False

    @classmethod
    def declarations(cls) -> Declarations:
        declared = super().declarations()
        return replace(
            declared,
            metrics=declared.metrics | {"attacked_accuracy": ACCURACY},
            against_passes=False,
            side_by_side=declared.side_by_side | {"attacked_accuracy": "Attacked"},
            answer=None,
        )

    def passes(self, setup: ModelSetup) -> float:
        return super().passes(setup) + self.tries * 3 * self.steps * len(self.workload().first)

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        verdicts = self.verdicts(chunk)
        certified = np.array([verdict.certified for verdict in verdicts])
        clean = verdict_columns(verdicts, _CLEAN_COLUMNS)
        counts_alert = self._counts_alert(pa.table(clean | {"label": chunk.labels}).to_pandas())
        survives = partial(_survives, labels=chunk.labels, counts_alert=counts_alert)
        images, answers, corners = self._attack(chunk, verdicts, survives)

        survived = survives(answers)
        broken_certificates = np.flatnonzero(certified & ~survived)
        if len(broken_certificates):
            row = int(broken_certificates[0])
            raise self._audit_failure(chunk, row, images[row], answers[row], corners[row])

        columns = {"attacked": answers, "patch_top": corners[:, 0, 0], "patch_left": corners[:, 0, 1]}
        never_patched = corners[:, 0, 0] < 0
        broken_first = np.argsort(survived | never_patched, kind="stable")
        examples = chunk.examples(images[upload(broken_first, images.device)])
        examples |= {EXAMPLE_ROWS: broken_first[:EXAMPLES], EXAMPLE_ANSWERS: answers[broken_first[:EXAMPLES]]}
        return Outcome(clean | columns, examples)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        survived = _survives(rows["attacked"], rows["label"], self._counts_alert(rows))
        return super().metrics(rows) | {"attacked_accuracy": survived}

    def _counts_alert(self, rows: pd.DataFrame) -> np.ndarray:
        """Flag the images for which an alert under attack counts as withstanding it.

        The defence must promise no more than that. And without a patch the image must be classified correctly, with the
        defence or without it.
        """
        is_correct = (rows["undefended"] == rows["label"]) | (rows["defended"] == rows["label"])
        return np.asarray(is_correct & (self.defence.promise == RIGHT_OR_ALERT))

    def _audit_failure(
        self, chunk: Chunk, row: int, image: torch.Tensor, answer: int, corners: np.ndarray
    ) -> EvidencedFailure:
        """Make the error for a certified image [3, H, W] that the attack broke, with the patched image as evidence."""
        outcome = "raises an alert" if answer == ALERT else f"is classified as {answer}"
        if self.defence.is_built_in():
            cause = (
                "This is a bug in masksweep: do not trust this cell's certificates, and report it with the saved files."
            )
        else:
            cause = f"The defence {self.defence.kind} is unsound: its certify accepts an image that a patch can break."
        return EvidencedFailure(
            f"{BROKEN_CERTIFICATE} {chunk.keys[row]} (label {chunk.labels[row]}) {outcome} with a patch at "
            f"{', '.join(map(str, corners.tolist()))}. {cause}",
            {
                "broken.png": contact_sheet(chunk.examples(image[None])["examples"]),
                "broken.npz": npz({"input": image.cpu().numpy(), "corner": corners.squeeze()}),
            },
            unsound_rule=self.defence.plugin_digest(),
        )

    def _attack(
        self, chunk: Chunk, verdicts: list[Verdict], survives: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
        """Try patches on each image of a batch, until the defence gives a wrong label or the tries are used up.

        Returns:
            Each image with its last patches [N, 3, H, W], the defence's label or alert for it [N], and the patches' top
            left corners [N, patches, 2]. An image that was wrong from the start is not patched, and its corners are -1.
        """
        scorer = self.scorer(chunk)
        shapes = self.defence.patch_shapes(str(self.patch), chunk.size)
        certified = np.array([verdict.certified for verdict in verdicts])
        images = chunk.images.clone()
        answers = np.array([verdict.defended for verdict in verdicts])
        corners = np.full((len(chunk), self.defence.patch_count(), 2), -1)
        rngs = chunk.rngs(self.kind, self.patch, self.identity().get("masks"))
        saliency = _saliency_by_position(chunk, shapes[: self.tries])
        for attempt in range(self.tries):
            has_tries_left = ~certified | (2 * attempt < self.tries)
            rows = np.flatnonzero(survives(answers) & has_tries_left)
            if not len(rows):
                break
            patch = shapes[attempt % len(shapes)]
            for row in rows:
                corners[row] = self._place(verdicts[row], chunk.size, patch, saliency[patch][row], rngs[row], attempt)
            noise = np.array([rngs[row].random((self.defence.patch_count(), 3, *patch), np.float32) for row in rows])
            patched = self._optimise(chunk, rows, [verdicts[row] for row in rows], corners[rows], noise)
            answers[rows] = self.certifier().predict(scorer, patched)
            images[upload(rows, scorer.device)] = patched
        return images, answers, corners

    def _place(
        self, verdict: Verdict, image: Size, patch: Size, saliency: np.ndarray, rng: np.random.Generator, attempt: int
    ) -> list[tuple[int, int]]:
        """Choose where to put each patch in one attempt to attack an image, and return their (top, left) corners.

        Only the positions that the defence rates as easiest to attack are considered. The first one or two attempts
        take the position with the highest `saliency`, where the model is most sensitive. Later attempts choose at
        random.
        """
        salient_attempts = 1 if verdict.certified else 2
        position_score = saliency.copy() if attempt < salient_attempts else rng.random(saliency.shape)
        height, width = patch
        corners = []
        for patch_index in range(self.defence.patch_count()):
            difficulty = self.certifier().position_difficulty(verdict, image, patch, attempt, patch_index)
            among_easiest = np.where(difficulty == difficulty.min(), position_score, -1)
            top, left = np.unravel_index(among_easiest.argmax(), saliency.shape)
            # Steer the next patches away from positions that overlap this one.
            position_score[max(top - height + 1, 0) : top + height, max(left - width + 1, 0) : left + width] = 0
            corners.append((int(top), int(left)))
        return corners

    def _optimise(
        self, chunk: Chunk, rows: np.ndarray, verdicts: list[Verdict], corners: np.ndarray, start: np.ndarray
    ) -> torch.Tensor:
        """Optimise patches by signed gradient steps, and return the batch's images at `rows` with them applied.

        The patches begin as `start` [N, patches, 3, h, w]. An image whose verdict names a rival class is pushed
        towards that class, and any other image away from its true label.
        """
        loaded = chunk.loaded
        scorer = self.scorer(chunk)
        rivals = [verdict.rival for verdict in verdicts]
        clean = chunk.images[upload(rows, loaded.device)]
        patches = upload(start, loaded.device)
        is_targeted = np.array([rival is not None and rival < scorer.classes for rival in rivals])
        labels = np.where(is_targeted, [rival or 0 for rival in rivals], chunk.labels[rows])
        # The loss has one term for each view of each image.
        views = list(map(self.certifier().views_to_mislead, verdicts))
        boxes = joined_views(views)
        image_of_term = np.repeat(np.arange(len(rows)), list(map(len, views)))

        def patched(patches: torch.Tensor) -> torch.Tensor:
            images = clean
            for patch_index in range(self.defence.patch_count()):
                images = paste(images, chunk.preprocess.normalise(patches[:, patch_index]), corners[:, patch_index])
            return images

        def gradient_of(images: torch.Tensor, terms: slice) -> torch.Tensor:
            inputs = images.detach().requires_grad_()
            image = image_of_term[terms]
            logits = scorer.with_gradients(inputs, image, boxes[terms])
            margins = label_margin(logits, upload(labels[image], loaded.device))
            targeted = upload(is_targeted[image], loaded.device)
            loss = torch.where(targeted, -margins.clamp(max=CONFIDENT_MARGIN), margins.clamp(min=-1))
            return torch.autograd.grad(loss.sum(), inputs)[0]

        for step in range(self.steps):
            loaded.pulse()
            images = patched(patches.requires_grad_())
            image_gradient = torch.zeros_like(clean)
            with true_float32():
                for part in loaded.batch_size("gradients").over(len(image_of_term), partial(gradient_of, images)):
                    image_gradient += part
            (gradient,) = torch.autograd.grad(images, patches, image_gradient)
            step_size = 0.3 * (1 - step / self.steps)
            patches = (patches.detach() - step_size * gradient.sign()).clamp(0, 1)
        return patched(patches)


def _saliency_by_position(chunk: Chunk, shapes: list[Size]) -> dict[Size, np.ndarray]:
    """Measure how sensitive the model is to the pixels under each patch position, for each patch shape.

    Each shape gets an array [N, top, left]. It holds the mean size, under the patch, of the input gradient of the true
    class's lead over the next best logit.
    """
    labels = upload(chunk.labels, chunk.loaded.device)

    def gradient_size(part: slice) -> torch.Tensor:
        inputs = chunk.images[part].contiguous().detach().requires_grad_()
        margins = label_margin(chunk.loaded.model(inputs.clone()), labels[part])
        (gradient,) = torch.autograd.grad(margins.sum(), inputs)
        return gradient.abs().sum(dim=1)

    with true_float32():
        by_pixel = torch.cat(list(chunk.loaded.batch_size("gradients").over(len(chunk), gradient_size)))
    return {shape: F.avg_pool2d(by_pixel, shape, stride=1).cpu().numpy() for shape in shapes}
