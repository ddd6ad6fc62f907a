"""`AttackedModel`, through which every attack sees a model behind a certified defence, a purifier, or nothing."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tasks.attacks.goals import Goals
from tasks.core.boxes import joined_views
from tasks.core.devices import true_float32, upload
from tasks.core.errors import InputError, one_line
from tasks.core.memory import BatchSize, is_out_of_memory
from tasks.data.preprocess import Preprocess
from tasks.defences.answers import predictions
from tasks.defences.certifier import Certifier
from tasks.defences.purifiers import Purifier
from tasks.models.purity import generators_used
from tasks.scoring.scorer import ViewScorer

log = logging.getLogger(__name__)
UNMASKED_VIEW = np.zeros((1, 0, 4), int)
"""The boxes [V, K, 4] of the single view that a model without masks sees."""
Vjp = Callable[[torch.Tensor], torch.Tensor]
"""Takes the gradient at a function's output, and returns the gradient at its input."""


@dataclass(frozen=True)
class Scores:
    """How close each of N images is to an attack's goal."""

    margins: np.ndarray
    """The mean margin [N] over the image's views. Lower is closer to the goal."""
    votes: np.ndarray
    """The commonest label [N] among the image's views. It only hints at the answer of a defence with masks."""
    lacks_gradient: np.ndarray
    """Flags [N] for the images whose gradient was asked for, and is no guide because it is zero or not finite."""
    is_blind: bool
    """Whether some images lack a gradient, and no other image has one."""
    gradient: torch.Tensor | None
    """If asked for: the gradient [N, 3, H, W] of the views' summed margins under the patch, and zero elsewhere."""


class _Differentiator:
    """Runs a function that may or may not be differentiable, such as a user's purifier or model."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_failed = False

    def _give_up(self, error: RuntimeError) -> None:
        log.warning("%s gives no gradient: %s", self._name, one_line(error))
        self._has_failed = True

    def run(self, function: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor) -> tuple[torch.Tensor, Vjp]:
        """Return `function(inputs)`, and its backward pass, which gives zeros if PyTorch cannot differentiate it."""
        inputs = inputs.detach().requires_grad_()
        outputs = None
        if not self._has_failed:
            try:
                with torch.enable_grad():
                    outputs = function(inputs)
            except RuntimeError as error:  # as from .numpy(). Any other fault is raised again by the call below
                if is_out_of_memory(error):
                    raise
                self._give_up(error)
        if outputs is None:
            with torch.no_grad():
                outputs = function(inputs.detach())

        def backward(gradient: torch.Tensor) -> torch.Tensor:
            if outputs.requires_grad:
                try:
                    return torch.autograd.grad(outputs, inputs, gradient, materialize_grads=True)[0]
                except RuntimeError as error:  # an operation has no derivative, or worked in place
                    if is_out_of_memory(error):
                        raise
                    self._give_up(error)
            return torch.zeros_like(inputs)

        return outputs.detach(), backward


def _is_usable(gradient: torch.Tensor) -> torch.Tensor:
    """Flag the images [N, 1, 1, 1] whose gradient [N, 3, H, W] is finite and not all zero."""
    size = gradient.abs().sum(dim=(1, 2, 3), keepdim=True)
    return size.isfinite() & (size > 0)


class AttackedModel:
    """A model behind a purifier or a certified defence, which takes RGB pixels [N, 3, H, W] from 0 to 1.

    Args:
        scorer: Runs the model.
        preprocess: Normalises pixels for the model.
        batch: How many images go through the model at once with gradients.
        purifier: What changes the pixels first, if anything.
        certifier: The certified defence that makes the predictions, if any.
    """

    def __init__(
        self,
        scorer: ViewScorer,
        preprocess: Preprocess,
        batch: BatchSize,
        purifier: Purifier | None = None,
        certifier: Certifier[Any] | None = None,
    ) -> None:
        self.scorer = scorer
        self.preprocess = preprocess
        self.certifier = certifier
        self._batch = batch
        self.purifier = purifier
        self._model_pass = _Differentiator("the model")
        self._purifier_pass = _Differentiator("the purifier")

    def bare(self) -> "AttackedModel":
        """Return the same model without its defence."""
        return AttackedModel(self.scorer, self.preprocess, self._batch)

    def _purify(self, pixels: torch.Tensor) -> torch.Tensor:
        """Run the purifier on one batch, and check the type and shape of what it returns."""
        if self.purifier is None:
            return pixels
        purified = self.purifier.purify(pixels.clone())
        if isinstance(purified, np.ndarray):
            purified = torch.from_numpy(purified.copy())
        if not torch.is_tensor(purified) or purified.shape != pixels.shape or not purified.is_floating_point():
            found = f"{purified.dtype} {list(purified.shape)}" if torch.is_tensor(purified) else repr(purified)[:60]
            raise InputError(
                f"purify of the defence {self.purifier.kind} must return floats {list(pixels.shape)} like its input, "
                f"but it returned {found}."
            )
        return purified.to(pixels.device, pixels.dtype)

    def purified(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the pixels as the purifier leaves them, without gradients."""
        if self.purifier is None:
            return pixels
        with torch.no_grad(), true_float32():
            return torch.cat(list(self._batch.over(len(pixels), lambda part: self._purify(pixels[part]))))

    def check_purifier(self, pixels: torch.Tensor) -> None:
        """Raise `InputError` if the purifier turns these images into something far from the range of pixels."""
        if self.purifier is None:
            return
        low, high = torch.stack(self.purified(pixels).aminmax()).tolist()
        if not -1 <= low <= high <= 2:  # a filter may overshoot a little
            raise InputError(
                f"purify of the defence {self.purifier.kind} returned values from {low:.3g} to {high:.3g}. Return "
                "pixels from 0 to 1, neither normalised nor scaled to 255."
            )

    def has_random_purifier(self, pixels: torch.Tensor) -> bool:
        """Tell whether the purifier draws from a global random generator, or treats the same images differently."""
        if self.purifier is None or self.purifier.is_built_in():
            return False
        draws = all(generators_used(lambda: self.purified(pixels), pixels.device) for _ in range(2))
        return draws or not torch.allclose(self.purified(pixels), self.purified(pixels), atol=1e-5)

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the model's logits [N, classes] for the purified images, without any masks."""
        return self.scorer.logits(self.preprocess.normalise(self.purified(pixels)))

    def predict(self, pixels: torch.Tensor) -> np.ndarray:
        """Return the defended model's real answers [N]: labels, or `ALERT`."""
        if self.certifier is None:
            return predictions(self.logits(pixels))
        return self.certifier.predict(self.scorer, self.preprocess.normalise(pixels))

    def scores(
        self, pixels: torch.Tensor, goals: Goals, views: Sequence[np.ndarray], patched: torch.Tensor | None = None
    ) -> Scores:
        """Measure how close each image is to its goal, and optionally which change of its patch would bring it closer.

        Args:
            pixels: The patched images [N, 3, H, W].
            goals: Each image's goal.
            views: For each image, the boxes [V, K, 4] of the views to score.
            patched: Flags [N, 1, H, W] for the pixels of the patches. A gradient is computed only if they are given.
        """
        counts = [len(boxes) for boxes in views]
        image_of_view = np.repeat(np.arange(len(pixels)), counts)
        boxes = joined_views(list(views))
        goals = goals.only(image_of_view)
        if patched is None:
            gradient = None
            images = self.preprocess.normalise(self.purified(pixels))
            work = partial(self._score_views, images, image_of_view, boxes, goals)
            summaries = list(BatchSize(16 * self.scorer.batch_size).over(len(boxes), work))
            gradient_size = torch.ones(len(pixels), device=pixels.device)
        else:
            gradient = torch.zeros_like(pixels)
            summaries = []
            differentiate = partial(self._differentiate_views, pixels, patched, image_of_view, boxes, goals)
            with true_float32():
                for span, part, summary in self._batch.over(len(boxes), differentiate):
                    gradient[span] += part
                    summaries.append(summary)
            gradient_size = gradient.abs().sum(dim=(1, 2, 3))
            gradient = torch.where(_is_usable(gradient), gradient, 0)

        # One transfer, so that each step waits for the device only once.
        on_host = torch.cat([torch.cat(summaries).T.flatten(), gradient_size]).cpu().numpy()
        margins, top, sizes = np.split(on_host, [len(boxes), 2 * len(boxes)])
        starts = np.cumsum([0, *counts[:-1]])
        votes = np.array([np.bincount(labels).argmax() for labels in np.split(top.astype(int), starts[1:])])
        # A view that is far enough past its goal has no gradient by design.
        has_finished_view = np.logical_or.reduceat(margins <= -np.asarray(goals.enough, np.float32), starts)
        lacks_gradient = ~np.isfinite(sizes) | ((sizes == 0) & ~has_finished_view)
        is_blind = bool(lacks_gradient.any() and (lacks_gradient | (sizes == 0)).all())
        return Scores(np.add.reduceat(margins, starts) / counts, votes, lacks_gradient, is_blind, gradient)

    def _score_views(
        self, images: torch.Tensor, image_of_view: np.ndarray, boxes: np.ndarray, goals: Goals, part: slice
    ) -> torch.Tensor:
        """Return the margin and top class [V, 2] of some of the views of normalised images."""
        logits = self.scorer.logits(images[upload(image_of_view[part], images.device)], boxes[part])
        margins = goals.only(np.arange(len(boxes))[part]).margins(logits)
        return torch.stack([margins, logits.argmax(dim=1).float()], dim=1)

    def _differentiate_views(
        self,
        pixels: torch.Tensor,
        patched: torch.Tensor,
        image_of_view: np.ndarray,
        boxes: np.ndarray,
        goals: Goals,
        part: slice,
    ) -> tuple[slice, torch.Tensor, torch.Tensor]:
        """Run some of the views forwards and backwards.

        Returns:
            The slice of the images that they belong to, those images' gradient, and the margins and top classes [V, 2].
        """
        image = image_of_view[part]
        span = slice(image[0], image[-1] + 1)
        goals = goals.only(np.arange(len(boxes))[part])

        def margins_and_classes(purified: torch.Tensor) -> torch.Tensor:
            logits = self.scorer.with_gradients(self.preprocess.normalise(purified), image - image[0], boxes[part])
            return torch.stack([goals.margins(logits), logits.argmax(dim=1).float()], dim=1)

        purified, through_purifier = self._purifier_pass.run(self._purify, pixels[span])
        summary, through_model = self._model_pass.run(margins_and_classes, purified)
        at_model = through_model(torch.ones_like(summary))
        exact = torch.where(patched[span], through_purifier(at_model), 0)
        # Where the purifier gives no gradient, it counts as the identity (BPDA; Athalye et al. 2018).
        straight_through = torch.where(patched[span], at_model, 0)
        return span, torch.where(_is_usable(exact), exact, straight_through), summary

    def sensitivity(self, pixels: torch.Tensor, goals: Goals) -> torch.Tensor:
        """Return the size [N, H, W] of the bare model's input gradient at each pixel, or zeros if it has none."""

        def of_batch(part: slice) -> torch.Tensor:
            def margins(images: torch.Tensor) -> torch.Tensor:
                logits = self.scorer.with_gradients(
                    images, np.arange(len(images)), UNMASKED_VIEW.repeat(len(images), 0)
                )
                return goals.only(np.arange(len(pixels))[part]).margins(logits)

            outputs, backward = self._model_pass.run(margins, self.preprocess.normalise(pixels[part]))
            return backward(torch.ones_like(outputs)).abs().sum(dim=1).nan_to_num(0, 0, 0)

        with true_float32():
            return torch.cat(list(self._batch.over(len(pixels), of_batch)))
