"""The interface of a training strategy, which chooses masks, and of the batch that it chooses them for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import torch

from tasks.core.errors import InputError
from tasks.core.registry import STRATEGIES, Component
from tasks.core.sizes import MaskUnit, Size
from tasks.data.preprocess import Preprocess
from tasks.defences.mask_sets import MaskSet, covering_set
from tasks.defences.view_lists import MaskUnions
from tasks.models.anatomy import Anatomy
from tasks.scoring.scorer import ViewScorer
from tasks.training.losses import Outputs
from tasks.training.search import Losses, search


@cache
def set_for_pairs(image: Size, patch: Size, masks_a_side: int, unit: MaskUnit) -> MaskSet:
    """Return the covering mask set with this many masks per side, for a strategy that applies two masks at once.

    Raise `NothingRemains` if two masks could hide all the tokens or windows of a model that needs at least one.
    """
    masks = covering_set(image, patch, masks_a_side, unit)
    MaskUnions(masks.boxes, 2).check_something_remains(image, unit)
    return masks


@dataclass
class Batch:
    """A batch of N training images, handed to `Strategy.choose` with the means to pick masks for them.

    A mask is a box of four integers, (top, left, bottom, right), with the last two exclusive. When several replicas
    share a training, each gets a `Batch` with its own part of the images.
    """

    images: torch.Tensor
    """The unmasked images [N, C, H, W], normalised as the model takes them."""
    labels: np.ndarray
    """Each image's true class [N], as an index into the model's outputs."""
    patch: Size
    """The (height, width) in pixels of the adversarial patch that the masks are meant to cover."""
    scorer: ViewScorer
    """Runs the model on masked images in evaluation mode, as in `scorer.logits(images, boxes)`."""
    rngs: Sequence[np.random.Generator]
    """One random generator per image. In a sweep its draws depend only on the seed, the epoch and the image."""
    memory: np.ndarray
    """Integers [N, Strategy.memory_size] that are kept for each image from one epoch to the next.

    They are -1 when an image is first seen. Write to the array in place.
    """
    preprocess: Preprocess | None = None
    """The model's preprocessing, whose `normalise` turns pixels into its input. It is None in `masksweep.Masker`."""

    @property
    def size(self) -> Size:
        """The images' (height, width) in pixels."""
        return self.images.shape[2], self.images.shape[3]

    @property
    def unit(self) -> MaskUnit:
        """What masks are made of: single pixels, or the tokens or windows that the model drops."""
        return self.scorer.unit(self.size)

    def mask_set(self, masks_a_side: int) -> MaskSet:
        """Return a grid of masks of which at least one covers the patch, wherever the patch lies.

        Args:
            masks_a_side: The number of masks along each axis, such as 3 or 6. A small image may get fewer.

        Returns:
            The mask set, whose `boxes` are [M, 4]. If the model drops tokens or windows, masks consist of whole ones.

        Raises:
            InputError: If the patch does not fit, or two masks could hide all that the model needs to see.
        """
        return set_for_pairs(self.size, self.patch, masks_a_side, self.unit)

    def draw(self, high: int, *shape: int) -> np.ndarray:
        """Draw random integers for each image from its own generator, so that batching does not change them.

        Args:
            high: The exclusive upper bound. The lowest value is 0.
            *shape: The shape of the draw for one image.

        Returns:
            Integers [N, *shape].
        """
        return np.array([rng.integers(high, size=shape) for rng in self.rngs])

    def search(self, boxes: np.ndarray, pick: Callable[[Losses], np.ndarray]) -> np.ndarray:
        """Choose masks for each image by the losses that they cause.

        Args:
            boxes: The M masks to choose from, as boxes [M, 4].
            pick: A function from the `Losses` of a group of G images to indices [G, ...] into `boxes`. It may be called
                several times, since the batch is split into groups that fit in memory.

        Returns:
            The chosen boxes [N, ..., 4].

        Raises:
            InputError: If the model gives NaN or infinite logits.
        """
        return boxes[search(self.scorer, self.images, self.labels, boxes, pick)]


class Strategy(Component):
    """A training strategy, which chooses the masks that each training image is seen under.

    To add one, subclass this class, set `kind` to its name in sweep files, write `choose`, and decorate the class with
    `masksweep.register`. It may also write `loss`. Annotated attributes become its settings. The class variables below
    describe the strategy to the training loop, and may be overridden without an annotation.
    """

    registry = STRATEGIES
    trains: ClassVar[bool] = True
    """Whether the model is trained at all. If not, its weights are evaluated as they are."""
    masks_images: ClassVar[bool] = True
    """Whether `choose` returns any masks. If not, `fill` has no effect, and `Batch.rngs` may be empty."""
    alters_images: ClassVar[bool] = False
    """Whether the views are made from the images that `alter` returns, instead of the training images themselves."""
    uses_patch: ClassVar[bool] = True
    """Whether the masks depend on the patch's size. If not, one training serves every patch size."""
    searches: ClassVar[bool] = True
    """Whether `choose` runs the model. Only then does `search: frozen` apply, which chooses masks just once."""
    searches_with_gradients: ClassVar[bool] = False
    """Whether each forward pass of `choose` has a backward pass, so that it counts as three in `train.passes`."""
    views: ClassVar[int] = 1
    """How many masked copies (views) of each image are trained on."""
    uses_unmasked: ClassVar[bool] = False
    """Whether `loss` reads `Outputs.unmasked`. That costs as much as one more view."""
    memory_size: ClassVar[int] = 0
    """How many integers are remembered for each image between epochs, in `Batch.memory`."""
    paints_black: ClassVar[bool] = False
    """Whether masked pixels are black, whatever colour the `fill` setting names."""

    def choose(self, batch: Batch) -> np.ndarray:
        """Choose the masks to train on, for each image of a batch.

        Args:
            batch: N images with their labels, random generators, and the means to score masks on the model.

        Returns:
            Integer boxes [N, views, masks, 4]. Each image gives `views` masked copies, each under `masks` masks at
            once. A box is (top, left, bottom, right) in pixels, with the last two exclusive.
        """
        raise NotImplementedError

    def loss(self, outputs: Outputs) -> torch.Tensor:
        """Compute the loss that the epochs with masks minimise. The default is the mean cross-entropy of the views.

        An image's loss must depend on its own row of `outputs` alone. The gradients are then the same however a batch
        is split over replicas and micro-batches.

        Args:
            outputs: The logits of N images' views, their labels and, with `uses_unmasked`, their unmasked logits.

        Returns:
            One loss for each image, [N].
        """
        return outputs.cross_entropy().mean(dim=1)

    def alter(self, batch: Batch) -> torch.Tensor:
        """Return the images [N, views, C, H, W] to train on. This is called only if `alters_images` is set."""
        raise NotImplementedError

    def passes(self, image: Size, patch: Size) -> int:
        """Return the most forward passes per image that `choose` needs.

        A budget of `train.passes` is charged this much, and a training under one stops if `choose` scores more views.

        Args:
            image: The (height, width) of the model's input in pixels.
            patch: The (height, width) of the adversarial patch in pixels.

        Raises:
            InputError: If the strategy cannot work with these sizes. The sweep is then refused before it starts.
        """
        return 0

    def views_searched(self, image: Size, patch: Size, unit: MaskUnit) -> int:
        """Return the most forward passes per image that `choose` needs, given what masks are made of.

        The default calls `passes`. Override this instead if the count changes when masks drop tokens or windows.

        Args:
            image: The (height, width) of the model's input in pixels.
            patch: The (height, width) of the adversarial patch in pixels.
            unit: What masks are made of: pixels, tokens or windows.

        Raises:
            InputError: If the strategy cannot work with these sizes.
        """
        return self.passes(image, patch)

    def check_anatomy(self, anatomy: Anatomy) -> None:
        """Check, while a sweep is planned, that this strategy can train a model. The default accepts any.

        Args:
            anatomy: Facts about the model's structure, such as whether it has attention heads or windows.

        Raises:
            NotApplicable: If the strategy does not suit the model. The message tells the user why.
        """

    def checked_alteration(self, batch: Batch) -> torch.Tensor:
        """Call `alter` on a batch, and return its images [N, views, C, H, W] after checking their shape."""
        images = self.alter(batch)
        shape = [len(batch.images), self.views, *batch.images.shape[1:]]
        if not torch.is_tensor(images) or list(images.shape) != shape:
            raise InputError(
                f"strategy {self.kind}: alter() must return a tensor {shape}, with an image for each view."
            )
        return images.detach()

    def checked_choice(self, batch: Batch) -> np.ndarray:
        """Call `choose` on a batch, and return its boxes [N, views, masks, 4] as int64 after checking their shape.

        Raises:
            InputError: If the boxes have another shape.
        """
        boxes = np.asarray(self.choose(batch))
        if boxes.ndim != 4 or (*boxes.shape[:2], boxes.shape[3]) != (len(batch.images), self.views, 4):
            raise InputError(
                f"strategy {self.kind}: choose() must return boxes [{len(batch.images)} images, {self.views} views, "
                f"masks, 4], not {list(boxes.shape)}. Set `views` on the class to train on more views."
            )
        return boxes.astype(np.int64)
