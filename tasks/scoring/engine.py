"""`ViewEngine`, which runs masked images through a model in batches that shrink when memory runs out."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import nn

from tasks.core.boxes import blank, boxes_of_views
from tasks.core.devices import half_precision, upload
from tasks.core.errors import InputError
from tasks.core.memory import BatchSize
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.models.modes import evaluating
from tasks.scoring import fast_paths
from tasks.scoring.compiled_twin import CompiledTwin
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.group import Compute
from tasks.scoring.path_log import FastPathLog
from tasks.scoring.precision import PrecisionGuard, ViewFunction, float32_inference
from tasks.scoring.twin_selection import fastest_twin
from tasks.scoring.twins import fast_paths_in, refresh_twin
from tasks.scoring.view_builder import CheckSample, ViewBuilder


class ViewEngine:
    """Runs views (images with boxes blanked) through a model or its optimised copy, one batch at a time.

    This class masks an image by painting over its pixels. Subclasses also remove a transformer's masked tokens or
    windows. The caller must hold the device's lock while this class computes.
    """

    sample: CheckSample
    """The views that checks use, set by `take_sample`."""

    def __init__(
        self, model: nn.Module, views: ViewBuilder, techniques: Techniques, guard: PrecisionGuard, paths: FastPathLog
    ) -> None:
        self.model = model
        self.views = views
        self.device = views.device
        self.techniques = techniques
        self.guard = guard
        self.paths = paths
        self.batch = BatchSize(1)
        self.classes = 0
        self.twin: nn.Module | None = None
        """The optimised copy of the model. None means that the model itself runs."""
        self._compiled: CompiledTwin | None = None

    # What a subclass may override

    def unit(self, image: Size) -> MaskUnit:
        """Return what masks must be made of (pixels, tokens or windows), for images of (height, width)."""
        return PIXELS

    def call(
        self, model: Callable[[torch.Tensor], torch.Tensor], views: torch.Tensor, boxes: np.ndarray
    ) -> torch.Tensor:
        """Run the model, or a copy of it, on one batch of images whose boxes [V, K, 4] are already blanked."""
        return model(views)

    def find_twin(self, views: torch.Tensor, boxes: np.ndarray, expected: torch.Tensor) -> nn.Module | None:
        """Return the fastest copy of the model that gives the `expected` logits for these masked images, or None."""
        return fastest_twin(self.model, views, expected, self.techniques)

    def logits_in_batches(
        self, images: torch.Tensor, image_index: np.ndarray, boxes: np.ndarray, half: bool, may_compile: bool = False
    ) -> torch.Tensor:
        """Return logits [V, classes] for `images[image_index]` under boxes [V, K, 4], masking one batch at a time."""
        index_on_device = upload(image_index, self.device)
        boxes_on_device = upload(boxes, self.device)

        def score_batch(part: slice) -> torch.Tensor:
            return self._forward(
                blank(images[index_on_device[part]], boxes_on_device[part], self.views.fill),
                boxes[part],
                half,
                may_compile,
            )

        return torch.cat(list(self.batch.over(len(image_index), score_batch)))

    def group_slices(self, start: int, stop: int) -> list[slice]:
        """Split the image indices from `start` to `stop` into groups to score together: by default, just one."""
        return [slice(start, stop)] if start < stop else []

    def group_views(self, images: torch.Tensor, members: slice) -> ViewFunction:
        """Return a function that computes the logits of the images `images[members]` under any given masks."""
        return self.whole_views(images[members])

    def with_gradients(self, images: torch.Tensor, image_index: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        """Return differentiable logits for `images[image_index]` under boxes [V, K, 4], from the model itself."""
        return self.call(self.model, self.views.build(images, image_index, boxes).contiguous(), boxes)

    def training_step(self, images: torch.Tensor) -> AbstractContextManager[None]:
        """Return a context for one training step on these images. By default it does nothing.

        The weights must not change inside it, so a subclass may keep a forward pass and reuse it for the gradients.
        """
        return nullcontext()

    # Set-up

    def take_sample(self, images: torch.Tensor) -> None:
        """Keep the first few images for checking optimisations, and choose the batch size for their resolution."""
        self.sample = CheckSample(self.views, images)
        self.batch = BatchSize(self.techniques.batch_size or fast_paths.batch_size_for(self.sample.images))

    def choose_twin(self, views: torch.Tensor, boxes: np.ndarray, expected: torch.Tensor) -> None:
        """Switch to the fastest copy of the model that gives the `expected` logits for these masked images."""
        self.twin = self.find_twin(views, boxes, expected)
        if self.twin is not None and self.techniques.compile is not False:
            must_be_faster = self.techniques.compile is None
            self._compiled = CompiledTwin(self.twin, must_be_faster, self.guard, self.paths)

    def discard_twin(self) -> None:
        """Drop the optimised copy of the model, and go back to running the model itself."""
        self.twin = None
        self._compiled = None

    def refresh_weights(self) -> None:
        """Bring the optimised copy of the model up to date after the model's weights have changed."""
        if self.twin is not None:
            refresh_twin(self.twin)

    def built_in_paths(self) -> set[str]:
        """Return the names of the optimisations that are built into the model's optimised copy."""
        return set() if self.twin is None else fast_paths_in(self.twin)

    def calibrate_guard(self) -> None:
        """Measure how far half-precision logits are from float32 ones on sample images, and tell the `PrecisionGuard`.

        It uses that error to decide which predictions are too close to call, and must be computed again in float32.
        """
        sample = self.sample
        in_half = self.logits_in_batches(sample.images, sample.image_index, sample.boxes, half=True)
        exact = self.logits_in_batches(sample.images, sample.image_index, sample.boxes, half=False)
        self.guard.widen_margin(in_half, exact)

    # Scoring

    def whole_views(self, images: torch.Tensor) -> ViewFunction:
        """Return a function that computes these images' logits under given masks, by a full forward pass for each."""

        def compute(image_index: np.ndarray, boxes: np.ndarray, half: bool) -> torch.Tensor:
            # The twin is compiled in one precision, so the guard's float32 repeats run uncompiled.
            return self.logits_in_batches(images, image_index, boxes, half, may_compile=half == self.guard.mixed)

        return compute

    def under_masks(self, compute: ViewFunction, boxes: np.ndarray) -> Compute:
        """Wrap a function that computes masked images' logits, so that it takes masks as indices into boxes [M, 4].

        The wrapper runs it through the `PrecisionGuard`, which repeats in float32 any half-precision result that
        overflowed or is nearly a tie between two classes.
        """

        def score(image_index: np.ndarray, *masks: np.ndarray) -> torch.Tensor:
            with float32_inference(self.device):
                return self.guard.logits(compute, image_index, boxes_of_views(boxes, *masks))

        return score

    def plain_logits(self, views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
        """Return the unmodified model's logits for one batch of masked images: the reference for every check."""
        with evaluating(self.model):
            copy = views.clone(memory_format=torch.contiguous_format)  # the model may write to its input
            logits = self.call(self.model, copy, boxes)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            raise InputError("the model must return one tensor of logits, [images, classes]. Wrap it so that it does.")
        self.classes = max(logits.shape[1], 2)
        return logits

    def plain_logits_in_batches(self, views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
        """Return the unmodified model's logits, as float32, for any number of masked images."""
        batches = self.batch.over(len(views), lambda part: self.plain_logits(views[part], boxes[part]).float())
        return torch.cat(list(batches))

    def _forward(self, views: torch.Tensor, boxes: np.ndarray, half: bool, may_compile: bool) -> torch.Tensor:
        """Score one batch of masked images with the fastest form of the model: compiled, optimised or unmodified."""
        count = len(views)
        compiled = None
        if self._compiled is not None and may_compile and 2 * count > self.batch.size:
            compiled = self._compiled.for_batch_size(self.batch.size, self._full_check_batch)
        with half_precision(self.device, half):
            if self.twin is None:
                return self.plain_logits(views, boxes).float()
            # Kernels are built for each new shape, so a short batch is padded to one of a few sizes.
            multiple = max(self.batch.size // 16, 1) if compiled is None else self.batch.size
            padding = -count % multiple
            if padding:
                views = torch.cat([views, views[-1:].expand(padding, -1, -1, -1)])
                boxes = np.concatenate([boxes, boxes[-1:].repeat(padding, axis=0)])
            model = self.twin if compiled is None else compiled
            return self.call(model, views.contiguous(memory_format=torch.channels_last), boxes)[:count].float()

    def _full_check_batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a full batch of masked sample images, repeated if too few, and the unmodified model's logits."""
        views, boxes = self.sample.first_views(self.batch.size)
        cycle = torch.arange(self.batch.size, device=self.device) % len(views)
        batch = views[cycle].contiguous(memory_format=torch.channels_last)
        return batch, self.plain_logits(views, boxes)[cycle]
