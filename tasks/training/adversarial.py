"""Adversarial patch training (after Rao et al. 2020), the usual empirical baseline. It gives no certificate."""

import numpy as np
import torch
import torch.nn.functional as F

from tasks.attacks.gradient import FROM_NOISE
from tasks.attacks.pasting import paste
from tasks.core.devices import true_float32, upload
from tasks.core.memory import BatchSize
from tasks.core.registry import register
from tasks.core.settings import Positive
from tasks.core.sizes import Size
from tasks.models.modes import evaluating, without_parameter_gradients
from tasks.scoring.fast_paths import batch_size_for
from tasks.scoring.view_builder import no_boxes
from tasks.training.base import Batch, Strategy


@register
class Adversarial(Strategy):
    """Trains on each image as it is, and with a patch at a random position that is optimised to raise the loss."""

    kind = "adversarial"
    masks_images = False
    alters_images = True
    searches = False
    views = 2

    steps: Positive = 10
    """The number of signed gradient steps on each patch."""

    def choose(self, batch: Batch) -> np.ndarray:
        return np.zeros((len(batch.images), self.views, 0, 4), int)

    def passes(self, image: Size, patch: Size) -> int:
        return 3 * self.steps

    def alter(self, batch: Batch) -> torch.Tensor:
        scorer, preprocess = batch.scorer, batch.preprocess
        assert preprocess is not None
        corners = np.array([rng.integers(np.subtract(batch.size, batch.patch) + 1) for rng in batch.rngs])
        noise = np.array([rng.random((3, *batch.patch), np.float32) for rng in batch.rngs])

        def attacked(part: slice) -> torch.Tensor:
            clean = batch.images[part]
            labels = upload(batch.labels[part], scorer.device)
            patches = upload(noise[part], scorer.device)
            for step in range(self.steps):
                images = paste(clean, preprocess.normalise(patches.requires_grad_()), corners[part])
                logits = scorer.with_gradients(images, np.arange(len(clean)), no_boxes(len(clean)))
                (gradient,) = torch.autograd.grad(-F.cross_entropy(logits, labels, reduction="sum"), patches)
                patches = FROM_NOISE.moved(patches.detach(), gradient.nan_to_num(), step, self.steps)
            return paste(clean, preprocess.normalise(patches), corners[part])

        with evaluating(scorer.model), without_parameter_gradients(scorer.model), torch.enable_grad(), true_float32():
            patched = torch.cat(list(BatchSize(batch_size_for(batch.images)).over(len(noise), attacked)))
        scorer.passes += self.passes(batch.size, batch.patch) * len(noise)
        return torch.stack([batch.images, patched], dim=1)
