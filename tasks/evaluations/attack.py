"""An adaptive attack on the defended model: an upper bound on robust accuracy, and an audit of the certificates.

The defence says where it is weakest. The patch goes there, is optimised against the views that every prediction rests
on, and the real defence is then asked.
"""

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
from tasks.defences.answers import lead
from tasks.defences.base import ALERT, Verdict
from tasks.defences.double_masking import Certificate
from tasks.defences.options import SETTINGS_OF, AlertRule, DefenceName, refuse_foreign_settings
from tasks.evaluations.base import EvidencedFailure, Outcome
from tasks.evaluations.declarations import ACCURACY, EXAMPLE_ANSWERS, EXAMPLE_ROWS, Declarations
from tasks.evaluations.defended import Certifying, WithInference
from tasks.evaluations.loaded import EXAMPLES, Chunk
from tasks.evaluations.patches import paste
from tasks.evaluations.verdicts import verdict_columns
from tasks.models.setup import ModelSetup

SURE_LEAD = 6  # at which a view is confident enough for any usual threshold


def _of_defence(name: str) -> Any:
    return added_later(None, old=None, description=f"For defence: {name}, with that evaluation's default.")


def _holds(answers: Any, labels: Any, undefended: Any) -> Any:
    """An alert counts only on an image that would otherwise have had its right label."""
    return (answers == labels) | ((answers == ALERT) & (undefended == labels))


@register
class Attack(WithInference, Certifying):
    """Attack every image behind a defence. A certified image that falls fails the step."""

    kind = "attack"

    precision: Literal["fp32"] = "fp32"
    """An audit has no use for half precision."""
    defence: DefenceName = added_later("certify", old="certify", description="The evaluation whose defence it attacks.")
    rule: AlertRule | None = _of_defence("detect")
    threshold: Share | None = _of_defence("detect")
    band: Pixels | None = _of_defence("smooth")
    stride: Pixels | None = _of_defence("smooth")
    steps: Positive = 40
    """Optimisation steps for each try."""
    tries: Positive = 4
    """Positions tried on an uncertified image. A certified one gets half as many."""

    @model_validator(mode="after")
    def _all_its_own(self) -> Self:
        refuse_foreign_settings(self.defence, self.model_fields_set)
        if self.defence == "smooth" and self.fill == "mean" and "fill" in self.model_fields_set:
            raise ValueError("the fill of defence: smooth is black or drop.")
        return self

    def defence_name(self) -> DefenceName:
        return self.defence

    def needs_only_top_class(self) -> bool:
        return False

    def resolve(self, setup: ModelSetup) -> list[Self]:
        (resolved,) = super().resolve(setup)
        settled = {key: getattr(resolved.options(), key) for key in SETTINGS_OF[self.defence]}
        settled |= {"fill": "black"} if (self.defence, resolved.fill) == ("smooth", "mean") else {}
        return [resolved.model_copy(update=settled)]

    def _without_masks(self, settings: Columns) -> Columns:
        idle = SETTINGS_OF["certify"] if self.defence == "smooth" else ("inference",) * (self.defence == "detect")
        return {key: value for key, value in settings.items() if key not in idle}

    def title_settings(self) -> Columns:
        return self._without_masks(super().title_settings())

    def columns(self) -> Columns:
        return self._without_masks(super().columns())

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
        return super().passes(setup) + self.tries * 3 * self.steps * len(self.built().first_views)

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        verdicts, scorer, shapes = self.verdicts(chunk), self.scorer(chunk), self.options().patch_shapes(chunk.size)
        certified, attacked = (np.array([getattr(v, key) for v in verdicts]) for key in ("certified", "defended"))
        holds = partial(_holds, labels=chunk.labels, undefended=[getattr(v, "undefended", None) for v in verdicts])
        images, corners = chunk.images.clone(), np.full((len(chunk), self.patches, 2), -1)
        rngs, sways = chunk.rngs(self.kind, self.patch, self.masks), self._sways(chunk, shapes[: self.tries])
        for attempt in range(self.tries):
            rows = np.flatnonzero(holds(attacked) & (~certified | (2 * attempt < self.tries)))
            if not len(rows):
                break
            patch = shapes[attempt % len(shapes)]
            corners[rows] = [
                self._positions(verdicts[r], chunk.size, patch, sways[patch][r], rngs[r], attempt) for r in rows
            ]
            start = np.array([rngs[row].random((self.patches, 3, *patch), np.float32) for row in rows])
            patched = self._optimise(chunk, rows, [verdicts[row].rival for row in rows], corners[rows], start)
            images[upload(rows, scorer.device)], attacked[rows] = patched, self.built().predict(scorer, patched)
        for row in np.flatnonzero(certified & ~holds(attacked)):
            raise EvidencedFailure(
                f"AUDIT FAILED: certified image {chunk.keys[row]} (label {chunk.labels[row]}) is classified as "
                f"{attacked[row]} with a patch at {', '.join(map(str, corners[row].tolist()))}. This is a bug in "
                "masksweep: do not trust this cell's certificates, and report it with the saved files.",
                {
                    "broken.png": contact_sheet(chunk.examples(images[row : row + 1])["examples"]),
                    "broken.npz": npz({"input": images[row].cpu().numpy(), "corner": corners[row].squeeze()}),
                },
            )
        columns = {"attacked": attacked, "patch_top": corners[:, 0, 0], "patch_left": corners[:, 0, 1]}
        broken_first = np.argsort(holds(attacked) | (corners[:, 0, 0] < 0), kind="stable")
        examples = chunk.examples(images[upload(broken_first, scorer.device)])
        examples |= {EXAMPLE_ROWS: broken_first[:EXAMPLES], EXAMPLE_ANSWERS: attacked[broken_first[:EXAMPLES]]}
        return Outcome(verdict_columns(verdicts, Certificate.COLUMNS) | columns, examples)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return super().metrics(rows) | {
            "attacked_accuracy": _holds(rows["attacked"], rows["label"], rows["undefended"])
        }

    def _sways(self, chunk: Chunk, shapes: list[Size]) -> dict[Size, np.ndarray]:
        """For each shape, [N, tops, lefts]: how strongly the pixels under each position bear on the true label."""
        labels = upload(chunk.labels, chunk.loaded.device)

        def of_batch(part: slice) -> torch.Tensor:
            inputs = chunk.images[part].contiguous().detach().requires_grad_()
            (gradient,) = torch.autograd.grad(lead(chunk.loaded.model(inputs.clone()), labels[part]).sum(), inputs)
            return gradient.abs().sum(dim=1)

        with true_float32():
            pixels = torch.cat(list(chunk.loaded.batch_size("gradients").over(len(chunk), of_batch)))
        return {shape: F.avg_pool2d(pixels, shape, stride=1).cpu().numpy() for shape in shapes}

    def _positions(
        self, verdict: Verdict, image: Size, patch: Size, sway: np.ndarray, rng: np.random.Generator, attempt: int
    ) -> list[tuple[int, int]]:
        """Among the positions that resist least: first the most telling, then random ones. Patches keep apart."""
        appeal = sway.copy() if attempt < (1 if verdict.certified else 2) else rng.random(sway.shape)
        corners = []
        for number in range(self.patches):
            resistance = self.built().resistance(verdict, image, patch, attempt, number)
            top, left = np.unravel_index(np.where(resistance == resistance.min(), appeal, -1).argmax(), sway.shape)
            appeal[max(top - patch[0] + 1, 0) : top + patch[0], max(left - patch[1] + 1, 0) : left + patch[1]] = 0
            corners.append((int(top), int(left)))
        return corners

    def _optimise(
        self, chunk: Chunk, rows: np.ndarray, rivals: list[int | None], corners: np.ndarray, start: np.ndarray
    ) -> torch.Tensor:
        """The images with their patches [N, patches, 3, h, w], after sign-gradient steps."""
        loaded, scorer, defence = chunk.loaded, self.scorer(chunk), self.built()
        clean, patches = chunk.images[upload(rows, loaded.device)], upload(start, loaded.device)
        aimed = np.array([rival is not None and rival < scorer.classes for rival in rivals])
        labels = np.where(aimed, [rival or 0 for rival in rivals], chunk.labels[rows])
        image, view = np.divmod(np.arange(len(rows) * len(defence.first_views)), len(defence.first_views))
        boxes = defence.views.boxes_of(defence.first_views)

        def patched(patches: torch.Tensor) -> torch.Tensor:
            images = clean
            for number in range(self.patches):
                images = paste(images, chunk.preprocess.normalise(patches[:, number]), corners[:, number])
            return images

        def gradient_of(images: torch.Tensor, part: slice) -> torch.Tensor:
            inputs, own = images.detach().requires_grad_(), image[part]
            leads = lead(scorer.with_gradients(inputs, own, boxes[view[part]]), upload(labels[own], loaded.device))
            loss = torch.where(upload(aimed[own], loaded.device), -leads.clamp(max=SURE_LEAD), leads.clamp(min=-1))
            return torch.autograd.grad(loss.sum(), inputs)[0]

        for step in range(self.steps):
            loaded.pulse()
            images, total = patched(patches.requires_grad_()), torch.zeros_like(clean)
            with true_float32():
                for share in loaded.batch_size("gradients").over(len(image), partial(gradient_of, images)):
                    total += share
            (gradient,) = torch.autograd.grad(images, patches, total)
            patches = (patches.detach() - 0.3 * (1 - step / self.steps) * gradient.sign()).clamp(0, 1)
        return patched(patches)
