"""Optimises one patch that works on many images, wherever it is placed (Brown et al. 2017)."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from tasks.attacks.attacked_model import AttackedModel, Scores
from tasks.attacks.goals import ANY_WRONG_LABEL, Goals
from tasks.attacks.placements import Placement, Placer
from tasks.attacks.random_search import coloured_squares, repaint
from tasks.core.devices import upload
from tasks.data.loader import Decoded

BATCH = 16
"""The number of images in each step."""
ENOUGH = 5
"""The lead of the wrong classes, in logits, at which the optimiser turns to other images."""
MOST_STEPS_WITHOUT_GRADIENT = 10
QUERIES_PER_SAMPLE = 100
"""Random search compares patches on the same images and placements, and draws new ones after this many queries."""


@dataclass(frozen=True)
class _Sample:
    """A few of the fitting images, each with a placement of the patch and the one view of it that is scored."""

    pixels: torch.Tensor
    goals: Goals
    placements: list[Placement]
    views: list[np.ndarray]


@dataclass
class UniversalSearch:
    """The search for one patch that fools `model` on any of the `images`, at any placement."""

    model: AttackedModel
    images: Decoded
    placer: Placer
    views: np.ndarray
    """The boxes [V, K, 4] of the defence's views. Each use of an image is scored under one of them."""
    rng: np.random.Generator
    target: int = ANY_WRONG_LABEL
    pulse: Callable[[], None] = lambda: None
    success: list[float] = field(default_factory=list)
    """For each step so far, the share of its images on which the patch reached its goal."""

    def _sample(self) -> _Sample:
        batch = self.images.only(self.rng.permutation(len(self.images.keys))[:BATCH])
        count = len(batch.keys)
        placements = [self.placer.draw(self.rng) for _ in range(count)]
        views = self.views[self.rng.integers(len(self.views), size=(count, 1))]
        goals = Goals(batch.labels, np.full(count, self.target), ENOUGH, against_all=True)
        return _Sample(upload(batch.pixels, self.model.scorer.device) / 255, goals, placements, list(views))

    def _scores(self, sample: _Sample, pixels: torch.Tensor, covered: torch.Tensor | None = None) -> Scores:
        self.pulse()
        return self.model.scores(pixels, sample.goals, sample.views, covered)

    def by_gradient(self, noise: np.ndarray, steps: int) -> np.ndarray | None:
        """Optimise a patch [3, h, w] with Adam. Return None if the gradient is too often zero or not finite.

        It starts from `noise`. Purifiers tend to remove noise, so behind one it starts grey and takes smaller steps.
        """
        start, rate = (np.full_like(noise, 0.5), 0.03) if self.model.purifier else (noise.copy(), 0.1)
        patch = upload(start, self.model.scorer.device).requires_grad_()
        optimizer = torch.optim.Adam([patch], lr=rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=rate / 10)
        steps_without_gradient = 0
        for _ in range(steps):
            sample = self._sample()
            pixels, covered = self.placer.apply(sample.pixels, patch, sample.placements)
            scores = self._scores(sample, pixels.detach(), covered)
            assert scores.gradient is not None
            self.success.append(sample.goals.reached_by(scores.votes).mean())
            steps_without_gradient = steps_without_gradient + 1 if scores.is_blind else 0
            if steps_without_gradient == min(steps, MOST_STEPS_WITHOUT_GRADIENT):
                return None
            (patch.grad,) = torch.autograd.grad(pixels, patch, scores.gradient / len(pixels))
            optimizer.step()
            schedule.step()
            patch.data.clamp_(0, 1)
        return patch.detach().cpu().numpy()

    def by_random_search(self, queries: int) -> np.ndarray:
        """Find a patch [3, h, w] from scores alone, by repainting squares of it. Each query scores one batch."""
        height, width = self.placer.opacity.shape
        patch = coloured_squares((height, width), self.rng)
        for query in range(queries):
            candidate = patch.copy()
            if query % QUERIES_PER_SAMPLE == 0:
                sample = self._sample()
                best_margin, best_success = np.inf, 0.0
            else:
                repaint(candidate, query / queries, self.rng)
            pixels, _ = self.placer.apply(sample.pixels, upload(candidate, sample.pixels.device), sample.placements)
            scores = self._scores(sample, pixels)
            if scores.margins.mean() <= best_margin:
                patch = candidate
                best_margin, best_success = scores.margins.mean(), sample.goals.reached_by(scores.votes).mean()
            self.success.append(best_success)
        return patch
