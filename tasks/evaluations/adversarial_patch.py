"""The `adversarial_patch` evaluation: one patch, optimised to cause any wrong label on any image."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import torch

from tasks.core.arrays import Arrays
from tasks.core.devices import true_float32, upload
from tasks.core.errors import InputError
from tasks.core.pictures import contact_sheet
from tasks.core.registry import register
from tasks.core.settings import Positive
from tasks.core.sizes import Size
from tasks.data.loader import Decoded
from tasks.defences.answers import predictions
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import ACCURACY, Declarations
from tasks.evaluations.defence_evaluation import DefenceEvaluation
from tasks.evaluations.loaded_model import Chunk, LoadedModel
from tasks.evaluations.patches import paste
from tasks.models.setup import ModelSetup

BATCH = 16
"""The number of images in each optimiser step."""


@register
class AdversarialPatch(DefenceEvaluation):
    """Optimise one patch for all images; report accuracy with it, with a random patch, and behind a defence."""

    kind = "adversarial_patch"
    learns = True

    steps: Positive = 500
    """The number of optimiser steps, with 16 images in each."""
    fit_images: Positive = 512
    """How many training images to optimise the patch on. With none, up to half the evaluation images are set aside."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        if self.defence.patch_count() > 1 or self.columns().get("shape") == "any":
            raise InputError("adversarial_patch makes one patch of a given shape. Remove patches and shape.")
        return super().resolve(setup)

    def passes(self, setup: ModelSetup) -> float:
        images = setup.data.eval.count if setup.data else 1
        return 1 + super().passes(setup) + 3 * BATCH * self.steps / images

    def _random_corners(self, rng: np.random.Generator, image: Size, count: int) -> np.ndarray:
        """Draw top left corners [count, 2] at which the patch lies wholly inside the image."""
        return rng.integers(np.subtract(image, self.patch_size) + 1, size=(count, 2))

    def _fitting_images(self, loaded: LoadedModel, rng: np.random.Generator) -> tuple[Decoded, np.ndarray]:
        """Return the images to optimise the patch on, and the indices of any evaluation images among them."""
        if loaded.training_images is not None:
            training = loaded.training_images()
            chosen = rng.permutation(len(training))[: self.fit_images]
            return training.decode(np.sort(chosen)), np.zeros(0, int)
        count = min(self.fit_images, len(loaded.images) // 2)
        if not count:
            raise InputError("adversarial_patch needs at least two images. Raise the dataset's limit.")
        # This choice ignores the seed, so that all seeds are evaluated on the same images.
        set_aside = np.random.default_rng(0).permutation(len(loaded.images))[:count]
        return loaded.images.decode(np.sort(set_aside)), set_aside

    def prepare(self, loaded: LoadedModel) -> Arrays:
        """Optimise the patch, starting from noise. That noise is kept as the random patch to compare with."""
        rng = np.random.default_rng([loaded.seed, 3])
        normalise = loaded.setup.preprocess.normalise
        fitting, set_aside = self._fitting_images(loaded, rng)
        noise = rng.random((1, 3, *self.patch_size), np.float32)
        patch = upload(noise.copy(), loaded.device).requires_grad_()
        optimizer = torch.optim.Adam([patch], lr=0.1, maximize=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps, eta_min=0.01)

        def gradient_of(batch: Decoded, corners: np.ndarray, part: slice) -> torch.Tensor:
            images = paste(normalise(upload(batch.pixels[part], loaded.device)), normalise(patch), corners[part])
            logits = loaded.model(images.contiguous())
            labels = upload(batch.labels[part, None], loaded.device)
            # The loss is the wrong classes' margin, since a confident image's cross-entropy has almost no gradient.
            margin = logits.scatter(1, labels, -torch.inf).logsumexp(dim=1) - logits.gather(1, labels)[:, 0]
            return torch.autograd.grad(margin.clamp(max=5).sum() / len(batch.keys), patch)[0]

        for _ in range(self.steps):
            loaded.pulse()
            batch = fitting.only(rng.permutation(len(fitting.keys))[:BATCH])
            work = partial(gradient_of, batch, self._random_corners(rng, loaded.setup.size, len(batch.keys)))
            with true_float32():
                gradients = list(loaded.batch_size("patch gradients", BATCH).over(len(batch.keys), work))
            patch.grad = torch.stack(gradients).sum(dim=0)
            optimizer.step()
            schedule.step()
            patch.data.clamp_(0, 1)
        return {"patch": patch.detach().cpu().numpy()[0], "random_patch": noise[0], "set_aside": set_aside}

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        rows = np.flatnonzero(~np.isin(chunk.decoded.indices, prepared["set_aside"]))
        if not len(rows):
            return Outcome({}, images=rows)
        scorer = self.scorer(chunk)
        rngs = chunk.rngs(self.kind, self.patch)
        corners = np.vstack([self._random_corners(rng, chunk.size, 1) for rng in rngs])[rows]
        clean = chunk.images[upload(rows, scorer.device)]

        def with_patch(patch: np.ndarray) -> torch.Tensor:
            return paste(clean, chunk.preprocess.normalise(upload(patch[None], scorer.device)), corners)

        attacked = with_patch(prepared["patch"])
        control = with_patch(prepared["random_patch"])
        columns = {
            "prediction": predictions(scorer.logits(attacked)),
            "random_patch": predictions(scorer.logits(control)),
            "defended": self.certifier().predict(scorer, attacked),
            "patch_top": corners[:, 0],
            "patch_left": corners[:, 1],
        }
        return Outcome(columns, chunk.examples(attacked), images=rows)

    @classmethod
    def declarations(cls) -> Declarations:
        metrics = dict.fromkeys(("accuracy", "random_patch_accuracy", "defended_accuracy"), ACCURACY)
        return replace(super().declarations(), metrics=metrics, answer="prediction")

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        others = {f"{name}_accuracy": rows[name] == rows["label"] for name in ("random_patch", "defended")}
        return super().metrics(rows) | others

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        picture = np.rint(arrays["patch"] * 255).astype(np.uint8)
        return super().files(arrays) | {"patch.png": contact_sheet(picture[None])}
