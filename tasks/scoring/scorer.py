"""`ViewScorer`, which computes a model's logits for masked images and hides every optimisation from its callers."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from tasks.core.boxes import boxes_of_views
from tasks.core.devices import upload
from tasks.core.locks import device_lock, device_of
from tasks.core.sizes import MaskUnit, Size
from tasks.models.outputs import with_two_classes
from tasks.scoring.admission import is_observed, structure_of
from tasks.scoring.audit import Audit
from tasks.scoring.engine import ViewEngine
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.group import Compute, Group
from tasks.scoring.path_log import COMPILED, REUSE, FastPathLog
from tasks.scoring.precision import PrecisionGuard, float32_inference, require_float32
from tasks.scoring.purity_guard import PurityGuard
from tasks.scoring.reuse_engine import ReuseEngine
from tasks.scoring.view_builder import ViewBuilder, no_boxes

__all__ = ["COMPILED", "REUSE", "ViewScorer"]

MOST_LOGITS = 1 << 23  # how many `Group.summarise` holds at once, unless a single batch has more


class ViewScorer:
    """Computes a model's logits for views (images with boxes blanked), in evaluation mode and in bounded batches.

    It picks the fastest method that is correct for the model, and checks it against the unmodified model. A model with
    a single logit is reported as having two classes. Threads may share a scorer: they take turns.

    Args:
        model: A float32 classifier from images [N, C, H, W] to logits [N, classes], already on its device.
        fill: The value of a blanked pixel in the model's input: a number, or one per channel.
        mixed: Score views in half precision, and again in float32 if they overflow.
        guard: With `mixed`, also use float32 for views whose top two logits are close enough to be swapped.
        techniques: The optimisations that may be used. The default allows all but `torch.compile`.

    Attributes:
        passes: The number of views scored so far, not counting the scorer's own checks.
        audit: The running comparison of a sample of the views with the unmodified model.

    Raises:
        InputError: If the model's weights are not in float32.
    """

    engine_class: type[ViewEngine] = ViewEngine

    def __init__(
        self,
        model: nn.Module,
        fill: torch.Tensor | float = 0.0,
        *,
        mixed: bool = False,
        guard: bool = True,
        techniques: Techniques | None = None,
    ) -> None:
        require_float32(model)
        self.model = model
        self.device = device_of(model)
        self.mixed = mixed
        self.guard = guard and mixed
        self.techniques = techniques or Techniques()
        self.passes = 0
        self.audit = Audit(mixed)
        # No part refers back to the scorer, so that dropping the scorer frees its device memory at once.
        self._views = ViewBuilder(fill, self.device)
        self._paths = FastPathLog()
        self._precision = PrecisionGuard(self.device, mixed, rescores_close_calls=self.guard)
        self._engine = self.engine_class(model, self._views, self.techniques, self._precision, self._paths)
        self._reuse = ReuseEngine(self._engine)
        self._purity = PurityGuard(model)
        self._prepared_shape: torch.Size | None = None
        self._prepared_structure: list[Hashable] = []

    @property
    def fill(self) -> torch.Tensor:
        """The value of a blanked pixel, as [C, 1, 1] or [1, 1, 1] on the model's device."""
        return self._views.fill

    @property
    def batch_size(self) -> int:
        """The number of masked images per forward pass, which halves whenever memory runs out."""
        return self._engine.batch.size

    @property
    def classes(self) -> int:
        """The number of classes that the model scores, or 0 before it has first run."""
        return self._engine.classes

    @property
    def margin(self) -> float:
        """The gap between the top two half-precision logits at or below which an image is run again in float32."""
        return self._precision.margin

    @property
    def rescored(self) -> int:
        """The number of masked images that were run in half precision and had to be run again in float32."""
        return self._precision.rescored

    @property
    def dropped(self) -> dict[str, str]:
        """The names of the optimisations that failed their check and were switched off, each with the cause."""
        return self._paths.dropped

    def fast_paths(self) -> set[str]:
        """Return the names of the optimisations that have been used so far."""
        return self._paths.used | self._engine.built_in_paths()

    def unit(self, image: Size) -> MaskUnit:
        """Return what masks must be made of (pixels, tokens or windows), for images of (height, width)."""
        return self._engine.unit(image)

    def logits(self, images: torch.Tensor, boxes: np.ndarray | None = None) -> torch.Tensor:
        """Compute the model's logits for each image with its own boxes blanked, without gradients.

        Args:
            images: Model inputs [N, C, H, W], on any device.
            boxes: The boxes [N, K, 4] to blank in each image, as (top, left, bottom, right). None blanks nothing.

        Returns:
            Float32 logits [N, classes] on the model's device.

        Raises:
            InputError: If the model does not return one tensor of logits, or a spot check finds wrong logits.
        """
        images = upload(images, self.device)
        image_index = np.arange(len(images))
        if boxes is None:
            boxes = no_boxes(len(images))
        with device_lock(self.device):
            self.prepare(images)
            self.passes += len(images)
            with float32_inference(self.device):
                logits = self._precision.logits(self._engine.whole_views(images), image_index, boxes)
            self._offer_to_audit(logits, images, image_index, boxes)
            self._run_audit()
        return with_two_classes(logits)

    def groups(self, images: torch.Tensor, boxes: np.ndarray, reuse: bool = True) -> Iterator[Group]:
        """Split images into groups that fit in memory, for computing each image's logits under many masks.

        Finish with a group before taking the next, or its activations are computed again. Ask for single masks (the
        same mask twice) before pairs, so that a CNN can reuse their activations. Iterate to the end, where the last
        logits are spot-checked against the unmodified model.

        Args:
            images: Model inputs [N, C, H, W], on any device.
            boxes: The masks [M, 4] to choose from.
            reuse: Whether a CNN may keep activations. Pass False when only a few pairs per image will be scored.

        Yields:
            Groups of consecutive images, each with a `score` function that returns their logits under masks.

        Raises:
            InputError: If the model does not return one tensor of logits, or a spot check finds wrong logits.
        """
        images = upload(images, self.device)
        with device_lock(self.device):
            self.prepare(images)
            reusing_groups = self._reuse.groups(images, boxes) if reuse else iter(())
            self.audit.restart()
        done = 0
        for members, score in reusing_groups:
            yield self._audited_group(members, score, images, boxes)
            done = members.stop
        if not images.is_cpu:  # a GPU's allocator hands memory out again at no cost, and a training step needs it
            self._reuse.release_pools()
        for members in self._engine.group_slices(done, len(images)):
            score = self._engine.under_masks(self._engine.group_views(images, members), boxes)
            yield self._audited_group(members, score, images, boxes)
        self._run_audit()

    def with_gradients(self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        """Compute masked images' logits in one differentiable batch, with the model itself in its current mode.

        Args:
            images: Model inputs [N, C, H, W] on the model's device.
            image: The index [V] into `images` of each image to mask. An index may be repeated.
            boxes: The boxes [V, K, 4] to blank in each of those.

        Returns:
            Logits [V, classes].
        """
        with device_lock(self.device):
            return with_two_classes(self._engine.with_gradients(images, image, boxes))

    @contextmanager
    def training_step(self, images: torch.Tensor) -> Iterator[None]:
        """Return a context for one training step, in which `with_gradients` may reuse a forward pass made by `groups`.

        The model's weights must not change inside it.

        Args:
            images: The very tensor [N, C, H, W] that is passed to `groups` and `with_gradients` inside the block.
        """
        with self._engine.training_step(images):
            yield

    @contextmanager
    def requiring_purity(self, images: torch.Tensor) -> Iterator[None]:
        """Check, before and after a block, that the model's logits for an image depend on that image alone.

        Args:
            images: Model inputs [N, C, H, W] to check with.

        Raises:
            InputError: If the model draws random numbers, keeps state, or mixes the images of a batch.
        """

        def first_logits() -> torch.Tensor:
            with float32_inference(self.device):
                return self._engine.plain_logits(upload(images[:1], self.device), no_boxes(1)).float().clone()

        self.prepare(images)
        with self._purity.required(first_logits):
            yield

    def refresh(self, images: torch.Tensor | None = None) -> None:
        """Bring the optimised copy of the model up to date after the model's weights have changed.

        Args:
            images: Pass any images if the model's layers or attributes may have changed too. If they have, the
                optimisations are chosen again at the next call.
        """
        with device_lock(self.device):
            if images is not None and structure_of(self.model) != self._prepared_structure:
                self._forget_preparation()
            self._engine.refresh_weights()

    def prepare(self, images: torch.Tensor) -> None:
        """Choose the optimisations for images of this size, and test that they give the logits of the unmodified model.

        Nothing is done if they are already chosen for this size. The methods that compute logits call this by
        themselves, so call it directly only to choose the images that the tests use.

        Args:
            images: Model inputs [N, C, H, W], of which the first four are used.

        Raises:
            InputError: If the model does not return one tensor of logits.
        """
        with device_lock(self.device):
            if images.shape[1:] != self._prepared_shape:
                self._forget_preparation()
                self._choose_fast_paths(images)
                # Set last, so that after an error no call can go on with a model that was never checked.
                self._prepared_shape = images.shape[1:]

    def _forget_preparation(self) -> None:
        self._prepared_shape = None
        self._engine.discard_twin()
        self._reuse.reset()

    def _choose_fast_paths(self, images: torch.Tensor) -> None:
        """Switch on the optimisations that give the unmodified model's logits on a few of the images.

        A model gets none if it has hooks, or if its logits for an image depend on anything but that image.
        """
        engine = self._engine
        engine.take_sample(images)
        self.audit.restart()
        with float32_inference(self.device):
            views, boxes = engine.sample.two_views()
            expected = engine.plain_logits(views, boxes)
            self._purity.examine(views[:1], self.batch_size)
            self.audit.enabled = self._purity.is_pure
            self.audit.spread = self._purity.spread
            if self._purity.is_pure and not is_observed(self.model):
                views = views.contiguous(memory_format=torch.channels_last)
                engine.choose_twin(views, boxes, expected)
                if self.techniques.reuse is not False and not self.mixed:
                    self._reuse.analyse_twin(views[:1].clone())
            self._prepared_structure = structure_of(self.model)
            if self.guard:
                engine.calibrate_guard()

    def _audited_group(self, members: slice, score: Compute, images: torch.Tensor, boxes: np.ndarray) -> Group:
        """Return a `Group` of images whose forward passes take the device's lock, and are counted and spot-checked."""

        def audited_score(image_index: np.ndarray, *masks: np.ndarray) -> torch.Tensor:
            with device_lock(self.device):
                self.prepare(images)  # another caller may have brought images of another size
                self.passes += len(image_index)
                logits = score(image_index, *masks)
                self._offer_to_audit(logits, images[members], image_index, boxes_of_views(boxes, *masks))
            return with_two_classes(logits)

        return Group(members, audited_score, self._views_at_once)

    def _views_at_once(self) -> int:
        """Return how many masked images' logits may be held in memory together, in whole batches."""
        batches = MOST_LOGITS // (self.classes * self.batch_size) if self.classes else 1
        return max(batches, 1) * self.batch_size

    def _offer_to_audit(
        self, logits: torch.Tensor, images: torch.Tensor, image_index: np.ndarray, boxes: np.ndarray
    ) -> None:
        """Keep a sample of these logits, and compare it with the unmodified model's once it is large enough."""
        with torch.inference_mode():
            self.audit.collect(logits, boxes, lambda rows: self._views.build(images, image_index[rows], boxes[rows]))
        if self.audit.is_due:
            self._run_audit()

    def _run_audit(self) -> None:
        with float32_inference(self.device):
            self.audit.check(self._engine.plain_logits_in_batches)
