"""The `attack` evaluation: an adaptive patch attack on each image, which also audits the certificates.

The defence says where it is weakest. The patch goes there, and is optimised against the masked views that every
prediction reads. Then the real defence predicts. The accuracy that remains is an upper bound on robust accuracy.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pydantic import model_validator

from tasks.core.arrays import Arrays, npz
from tasks.core.devices import true_float32, upload
from tasks.core.pictures import contact_sheet
from tasks.core.registry import register
from tasks.core.settings import Pixels, Positive, Share, added_later
from tasks.core.sizes import Size
from tasks.core.values import Columns
from tasks.defences.answers import label_margin
from tasks.defences.base import ALERT, Verdict
from tasks.defences.double_masking import Certificate
from tasks.defences.options import SETTINGS_OF, AlertRule, DefenceName, refuse_foreign_settings
from tasks.evaluations.base import EvidencedFailure, Outcome
from tasks.evaluations.declarations import ACCURACY, EXAMPLE_ANSWERS, EXAMPLE_ROWS, Declarations
from tasks.evaluations.defence_evaluation import CertifyingEvaluation, InferenceSettings
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.evaluations.patches import paste
from tasks.evaluations.verdicts import verdict_columns
from tasks.models.setup import ModelSetup

CONFIDENT_MARGIN = 6
"""A margin between logits at which a prediction is confident enough for any usual threshold of a detector."""


def _setting_of(defence: str, meaning: str) -> Any:
    """Declare an optional setting that applies only when the named defence is attacked."""
    description = f"{meaning} Only for defence: {defence}, with that evaluation's default."
    return added_later(None, old=None, description=description)


def _survives(answers: Any, labels: Any, undefended: Any) -> Any:
    """Flag the images that withstood the attack: those whose defended label is correct, or is now an alert.

    An alert counts only if the undefended prediction for the clean image was correct.
    """
    return (answers == labels) | ((answers == ALERT) & (undefended == labels))


def _audit_failure(chunk: Chunk, row: int, image: torch.Tensor, answer: int, corners: np.ndarray) -> EvidencedFailure:
    """Make the error for a certified image [3, H, W] that the attack broke, with the patched image as evidence."""
    return EvidencedFailure(
        f"AUDIT FAILED: certified image {chunk.keys[row]} (label {chunk.labels[row]}) is classified as {answer} with "
        f"a patch at {', '.join(map(str, corners.tolist()))}. This is a bug in masksweep: do not trust this cell's "
        "certificates, and report it with the saved files.",
        {
            "broken.png": contact_sheet(chunk.examples(image[None])["examples"]),
            "broken.npz": npz({"input": image.cpu().numpy(), "corner": corners.squeeze()}),
        },
    )


@register
class Attack(InferenceSettings, CertifyingEvaluation):
    """Attack each image behind a defence with its own patch. Breaking a certified image is reported as a failure."""

    kind = "attack"

    precision: Literal["fp32"] = "fp32"
    """Only fp32, since the attack audits certificates and half precision could give a false alarm."""
    defence: DefenceName = added_later(
        "certify", old="certify", description="The defence to attack, named after the evaluation that certifies it."
    )
    rule: AlertRule | None = _setting_of("detect", "The rule that raises an alert.")
    threshold: Share | None = _setting_of("detect", "The alert rule's confidence threshold.")
    band: Pixels | None = _setting_of("smooth", "The width of a band in pixels.")
    stride: Pixels | None = _setting_of("smooth", "The pixels from the start of one band to the next.")
    steps: Positive = 40
    """The number of optimiser steps at each position that is tried."""
    tries: Positive = 4
    """The number of patch positions to try on an uncertified image. A certified image gets half as many."""

    @model_validator(mode="after")
    def _check_settings_belong(self) -> Self:
        refuse_foreign_settings(self.defence, self.model_fields_set)
        if self.defence == "smooth" and self.fill == "mean" and "fill" in self.model_fields_set:
            raise ValueError("with defence: smooth, fill cannot be mean. Choose black or drop.")
        return self

    def defence_name(self) -> DefenceName:
        return self.defence

    def needs_only_top_class(self) -> bool:
        return False

    def resolve(self, setup: ModelSetup) -> list[Self]:
        (resolved,) = super().resolve(setup)
        settled = {key: getattr(resolved.options(), key) for key in SETTINGS_OF[self.defence]}
        if self.defence == "smooth" and resolved.fill == "mean":
            settled["fill"] = "black"
        return [resolved.model_copy(update=settled)]

    def _without_unused(self, settings: Columns) -> Columns:
        """Return `settings` without those that belong to double masking but not to the defence under attack."""
        unused = set(SETTINGS_OF["certify"]) - set(SETTINGS_OF[self.defence])
        return {key: value for key, value in settings.items() if key not in unused}

    def title_settings(self) -> Columns:
        return self._without_unused(super().title_settings())

    def columns(self) -> Columns:
        return self._without_unused(super().columns())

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
        return super().passes(setup) + self.tries * 3 * self.steps * len(self.build_defence().first_views)

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        verdicts = self.verdicts(chunk)
        certified = np.array([verdict.certified for verdict in verdicts])
        undefended = [getattr(verdict, "undefended", None) for verdict in verdicts]
        survives = partial(_survives, labels=chunk.labels, undefended=undefended)
        images, answers, corners = self._attack(chunk, verdicts, survives)

        survived = survives(answers)
        broken_certificates = np.flatnonzero(certified & ~survived)
        if len(broken_certificates):
            row = int(broken_certificates[0])
            raise _audit_failure(chunk, row, images[row], answers[row], corners[row])

        columns = {"attacked": answers, "patch_top": corners[:, 0, 0], "patch_left": corners[:, 0, 1]}
        never_patched = corners[:, 0, 0] < 0
        broken_first = np.argsort(survived | never_patched, kind="stable")
        examples = chunk.examples(images[upload(broken_first, images.device)])
        examples |= {EXAMPLE_ROWS: broken_first[:EXAMPLES], EXAMPLE_ANSWERS: answers[broken_first[:EXAMPLES]]}
        return Outcome(verdict_columns(verdicts, Certificate.COLUMNS) | columns, examples)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        survived = _survives(rows["attacked"], rows["label"], rows["undefended"])
        return super().metrics(rows) | {"attacked_accuracy": survived}

    def _attack(
        self, chunk: Chunk, verdicts: list[Verdict], survives: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
        """Try patches on each image of a batch, until the defence gives a wrong label or the tries are used up.

        Returns:
            Each image with its last patches [N, 3, H, W], the defence's label or alert for it [N], and the patches' top
            left corners [N, patches, 2]. An image that was wrong from the start is not patched, and its corners are -1.
        """
        scorer = self.scorer(chunk)
        shapes = self.options().patch_shapes(chunk.size)
        certified = np.array([verdict.certified for verdict in verdicts])
        images = chunk.images.clone()
        answers = np.array([verdict.defended for verdict in verdicts])
        corners = np.full((len(chunk), self.patches, 2), -1)
        rngs = chunk.rngs(self.kind, self.patch, self.masks)
        saliency = _saliency_by_position(chunk, shapes[: self.tries])
        for attempt in range(self.tries):
            has_tries_left = ~certified | (2 * attempt < self.tries)
            rows = np.flatnonzero(survives(answers) & has_tries_left)
            if not len(rows):
                break
            patch = shapes[attempt % len(shapes)]
            for row in rows:
                corners[row] = self._place(verdicts[row], chunk.size, patch, saliency[patch][row], rngs[row], attempt)
            noise = np.array([rngs[row].random((self.patches, 3, *patch), np.float32) for row in rows])
            patched = self._optimise(chunk, rows, [verdicts[row].rival for row in rows], corners[rows], noise)
            answers[rows] = self.build_defence().predict(scorer, patched)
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
        for patch_index in range(self.patches):
            difficulty = self.build_defence().position_difficulty(verdict, image, patch, attempt, patch_index)
            among_easiest = np.where(difficulty == difficulty.min(), position_score, -1)
            top, left = np.unravel_index(among_easiest.argmax(), saliency.shape)
            # Steer the next patches away from positions that overlap this one.
            position_score[max(top - height + 1, 0) : top + height, max(left - width + 1, 0) : left + width] = 0
            corners.append((int(top), int(left)))
        return corners

    def _optimise(
        self, chunk: Chunk, rows: np.ndarray, rivals: list[int | None], corners: np.ndarray, start: np.ndarray
    ) -> torch.Tensor:
        """Optimise patches by signed gradient steps, and return the batch's images at `rows` with them applied.

        The patches begin as `start` [N, patches, 3, h, w]. An image with a target class in `rivals` is pushed towards
        that class, and any other image away from its true label.
        """
        loaded = chunk.loaded
        scorer = self.scorer(chunk)
        defence = self.build_defence()
        clean = chunk.images[upload(rows, loaded.device)]
        patches = upload(start, loaded.device)
        is_targeted = np.array([rival is not None and rival < scorer.classes for rival in rivals])
        labels = np.where(is_targeted, [rival or 0 for rival in rivals], chunk.labels[rows])
        boxes = defence.views.boxes_of(defence.first_views)
        # The loss has one term for each view of each image.
        image_of_term, view_of_term = np.divmod(np.arange(len(rows) * len(boxes)), len(boxes))

        def patched(patches: torch.Tensor) -> torch.Tensor:
            images = clean
            for patch_index in range(self.patches):
                images = paste(images, chunk.preprocess.normalise(patches[:, patch_index]), corners[:, patch_index])
            return images

        def gradient_of(images: torch.Tensor, terms: slice) -> torch.Tensor:
            inputs = images.detach().requires_grad_()
            image = image_of_term[terms]
            logits = scorer.with_gradients(inputs, image, boxes[view_of_term[terms]])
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
