"""An adaptive attack on the defended model: an upper bound on robust accuracy, and an audit of the certificates.

A mask that covers the patch keeps its whole row of predictions. So the patch goes where only a mask with a
wrong view in its row covers it, and is optimised until the other one-mask predictions outvote that mask.
"""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from tasks.core.arrays import Arrays, npz
from tasks.core.boxes import blank
from tasks.core.devices import true_float32, upload
from tasks.core.pictures import contact_sheet
from tasks.core.registry import register
from tasks.core.settings import Positive
from tasks.core.sizes import Size
from tasks.defences.double_masking import Certificate, certify, defend, lead
from tasks.defences.mask_sets import MaskSet
from tasks.evaluations.base import EvidencedFailure, Outcome
from tasks.evaluations.certify import Certifying, certificate_columns
from tasks.evaluations.declarations import ACCURACY, Declarations
from tasks.evaluations.loaded import Chunk
from tasks.evaluations.patches import paste
from tasks.models.setup import ModelSetup


def _covers(masks: MaskSet, image: Size, patch: Size) -> np.ndarray:
    """[M, tops, lefts]: whether each mask wholly covers the patch at each position."""
    rows, columns = (
        (starts >= masks.boxes[:, axis, None]) & (starts + patch[axis] <= masks.boxes[:, axis + 2, None])
        for axis in (0, 1)
        for starts in [np.arange(image[axis] - patch[axis] + 1)]
    )
    return rows[:, :, None] & columns[:, None, :]


@register
class Attack(Certifying):
    """Attack every image behind the defence. A certified image that falls fails the step."""

    kind = "attack"

    precision: Literal["fp32"] = "fp32"
    """An audit has no use for half precision."""
    steps: Positive = 40
    """Optimisation steps for each try."""
    tries: Positive = 4
    """Positions tried on an uncertified image. A certified one gets half as many."""

    @classmethod
    def declarations(cls) -> Declarations:
        declared = super().declarations()
        return replace(declared, metrics=declared.metrics | {"attacked_accuracy": ACCURACY})

    def passes(self, setup: ModelSetup) -> float:
        masks = self.mask_set(setup.size)
        return masks.pairs + 1 + self.tries * 3 * self.steps * len(masks)

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        masks, scorer = self.mask_set(chunk.size), chunk.loaded.scorer(self.fill)
        certificates = certify(scorer, chunk.images, chunk.labels, masks)
        certified = np.array([certificate.certified for certificate in certificates])
        attacked = np.array([certificate.defended for certificate in certificates])
        images, corners = chunk.images.clone(), np.full((len(chunk), 2), -1)
        covers, rngs = _covers(masks, chunk.size, self.patch_size), chunk.rngs(self.kind, self.patch, self.masks)
        sway = self._sway(chunk)
        for attempt in range(self.tries):
            rows = np.flatnonzero((attacked == chunk.labels) & (~certified | (2 * attempt < self.tries)))
            if not len(rows):
                break
            corners[rows] = [self._position(certificates[r], covers, sway[r], rngs[r], attempt) for r in rows]
            start = np.array([rngs[row].random((3, *self.patch_size), np.float32) for row in rows])
            images[upload(rows, scorer.device)] = patched = self._optimise(chunk, rows, corners[rows], start, masks)
            attacked[rows] = defend(scorer, patched, masks)
        for row in np.flatnonzero(certified & (attacked != chunk.labels)):
            raise EvidencedFailure(
                f"AUDIT FAILED: certified image {chunk.keys[row]} (label {chunk.labels[row]}) is classified as "
                f"{attacked[row]} with a patch at {corners[row].tolist()}. This is a bug in masksweep: do not trust "
                "this cell's certificates, and report it with the saved files.",
                {
                    "broken.png": contact_sheet(chunk.examples(images[row : row + 1])["examples"]),
                    "broken.npz": npz({"input": images[row].cpu().numpy(), "corner": corners[row]}),
                },
            )
        columns = {"attacked": attacked, "patch_top": corners[:, 0], "patch_left": corners[:, 1]}
        broken_first = np.argsort((attacked == chunk.labels) | (corners[:, 0] < 0), kind="stable")
        return Outcome(
            certificate_columns(certificates) | columns, chunk.examples(images[upload(broken_first, scorer.device)])
        )

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return super().metrics(rows) | {"attacked_accuracy": rows["attacked"] == rows["label"]}

    def _sway(self, chunk: Chunk) -> np.ndarray:
        """[N, tops, lefts]: how strongly the pixels under each position bear on the true label."""
        labels = upload(chunk.labels, chunk.loaded.device)

        def of_batch(part: slice) -> torch.Tensor:
            inputs = chunk.images[part].contiguous().detach().requires_grad_()
            (gradient,) = torch.autograd.grad(lead(chunk.loaded.model(inputs.clone()), labels[part]).sum(), inputs)
            return F.avg_pool2d(gradient.abs().sum(dim=1), self.patch_size, stride=1)

        with true_float32():
            return torch.cat(list(chunk.loaded.batch_size("gradients").over(len(chunk), of_batch))).cpu().numpy()

    def _position(
        self, certificate: Certificate, covers: np.ndarray, sway: np.ndarray, rng: np.random.Generator, attempt: int
    ) -> tuple[int, int]:
        """Among the positions that the fewest sound masks cover: first the most telling, then random ones."""
        sound = np.ones(len(covers), bool)
        allowed = np.ones(sway.shape, bool)
        if certificate.failing_pair is not None:
            sound[list(certificate.failing_pair)] = False
            allowed = covers[certificate.failing_pair[attempt % 2]]
        guards = np.where(allowed, covers[sound].sum(axis=0), len(covers) + 1)
        appeal = sway if attempt < (1 if certificate.certified else 2) else rng.random(sway.shape)
        top, left = np.unravel_index(np.where(guards == guards.min(), appeal, -1).argmax(), sway.shape)
        return int(top), int(left)

    def _optimise(
        self, chunk: Chunk, rows: np.ndarray, corners: np.ndarray, start: np.ndarray, masks: MaskSet
    ) -> torch.Tensor:
        """The images with their patches, after sign-gradient steps against all one-mask views."""
        loaded, normalise = chunk.loaded, chunk.preprocess.normalise
        clean, patches = chunk.images[upload(rows, loaded.device)], upload(start, loaded.device)
        labels, boxes = upload(chunk.labels[rows], loaded.device), upload(masks.boxes[:, None], loaded.device)
        views, fill = torch.arange(len(rows) * len(masks), device=loaded.device), loaded.scorer(self.fill).fill

        def gradient_of(images: torch.Tensor, part: slice) -> torch.Tensor:
            image, mask, inputs = views[part] // len(masks), views[part] % len(masks), images.detach().requires_grad_()
            logits = loaded.model(blank(inputs[image], boxes[mask], fill).contiguous())
            return torch.autograd.grad(lead(logits, labels[image]).clamp(min=-1).sum(), inputs)[0]

        for step in range(self.steps):
            loaded.pulse()
            images, total = paste(clean, normalise(patches.requires_grad_()), corners), torch.zeros_like(clean)
            with true_float32():
                for share in loaded.batch_size("gradients").over(len(views), partial(gradient_of, images)):
                    total += share
            (gradient,) = torch.autograd.grad(images, patches, total)
            patches = (patches.detach() - 0.3 * (1 - step / self.steps) * gradient.sign()).clamp(0, 1)
        return paste(clean, normalise(patches), corners)
