"""`Views`, through which a plug-in defence gets the model's logits for masked images."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from tasks.core.boxes import NO_MASK
from tasks.core.errors import InputError
from tasks.core.sizes import MAX_MASKS_PER_SIDE, MaskUnit, Size
from tasks.defences.mask_sets import MaskSet, covering_set
from tasks.defences.view_lists import MOST_VIEWS

Box = tuple[int, ...]
View = tuple[Box, ...]
"""The boxes that one view hides, sorted and without repeats or empty boxes, so that equal views compare equal."""
Request = tuple[int, View]
"""An image's index in its batch, and a view of it."""
Score = Callable[[list[Request], list[MaskSet]], torch.Tensor]
"""Computes the logits [V, classes] of V requests. It is also given the mask sets that their boxes may come from."""


def padded_boxes(views: list[View]) -> np.ndarray:
    """Return the boxes [V, K, 4] of some views, padded with empty boxes to at least two per view."""
    boxes = np.zeros((len(views), max([2, *map(len, views)]), 4), int)
    for row, view in enumerate(views):
        if view:
            boxes[row, : len(view)] = view
    return boxes


def mask_indices(views: list[View], table: list[Box]) -> np.ndarray:
    """Return the indices [V, K] into `table` of each view's boxes. The last is repeated, up to at least two."""
    index_of = {box: index for index, box in enumerate(table)}
    width = max([2, *map(len, views)])
    rows = ([index_of[box] for box in view] or [NO_MASK] for view in views)
    return np.array([row + row[-1:] * (width - len(row)) for row in rows])


class Views:
    """A batch of N images, which a defence can see only through the model's logits under masks. `len()` gives N.

    Each view of an image is scored once, however often it is asked for, and counts as one of that image's `passes`.
    `views[rows]` selects some of the images, by their indices or by flags [N], so that a rule can go on with only
    those that are still undecided.

    Attributes:
        size: The height and width of the model's input.
        patch: The height and width of the patch to defend against, in pixels.
        classes: The number of classes that the model scores.
    """

    def __init__(self, score: Score, images: int, size: Size, patch: Size, unit: MaskUnit, classes: int) -> None:
        self.size = size
        self.patch = patch
        self.classes = classes
        self._score = score
        self._unit = unit
        self._images = np.arange(images)
        # A selection of the images shares these with the batch that it came from.
        self._mask_sets: list[MaskSet] = []
        self._logits: list[dict[View, torch.Tensor]] = [{} for _ in range(images)]

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: Any) -> Self:
        selected = copy.copy(self)
        selected._images = np.atleast_1d(self._images[rows.cpu().numpy() if torch.is_tensor(rows) else rows])
        return selected

    def mask_set(self, side: int) -> MaskSet:
        """Return a grid of at most `side` x `side` masks, of which some mask hides the whole patch wherever it is.

        If the model drops masked tokens or windows, the masks are made of whole ones.
        """
        if not 1 <= side <= MAX_MASKS_PER_SIDE:
            raise InputError(f"views.mask_set needs from 1 to {MAX_MASKS_PER_SIDE} masks per side, not {side}.")
        masks = covering_set(self.size, self.patch, side, self._unit)
        if masks not in self._mask_sets:
            self._mask_sets.append(masks)
        return masks

    def logits(self, boxes: Any = None) -> torch.Tensor:
        """Return the model's logits for each image under each of V views.

        Args:
            boxes: The K masks that each view hides, as whole numbers (top, left, bottom, right) with the last two
                exclusive. Give [V, K, 4] for the same views of every image, or [N, V, K, 4] for each image's own. An
                empty box hides nothing. None gives one view, of the unmasked image.

        Returns:
            Float32 logits [N, V, classes] on the model's device.

        Raises:
            InputError: The boxes are invalid or too many, or the model gave NaN or infinite logits.
        """
        given = self._checked(np.zeros((1, 1, 4), int) if boxes is None else boxes)
        by_image = [_views_of(given)] * len(self) if given.ndim == 3 else list(map(_views_of, given))
        requests = [(int(image), view) for image, views in zip(self._images, by_image, strict=True) for view in views]
        missing = [(image, view) for image, view in dict.fromkeys(requests) if view not in self._logits[image]]
        if missing:
            for (image, view), logits in zip(missing, self._score(missing, self._mask_sets), strict=True):
                self._logits[image][view] = logits
        if not requests:
            return torch.zeros(len(self), given.shape[-3], self.classes)
        return torch.stack([self._logits[image][view] for image, view in requests]).unflatten(0, (len(self), -1))

    def asked(self) -> list[list[View]]:
        """List the views that have been asked for so far, for each image. A view is a tuple of the boxes it hides."""
        return [list(self._logits[image]) for image in self._images]

    def _checked(self, given: Any) -> np.ndarray:
        """Return a defence's boxes as whole numbers that are clipped to the image, or raise `InputError`."""
        boxes = given.cpu().numpy() if torch.is_tensor(given) else np.asarray(given)
        if boxes.ndim not in (3, 4) or boxes.shape[-1] != 4 or boxes.shape[:-3] not in ((), (len(self),)):
            raise InputError(
                f"views.logits needs boxes [views, masks, 4] or [{len(self)} images, views, masks, 4], not "
                f"{list(boxes.shape)}. For one mask per view, pass boxes[:, None]."
            )
        if boxes.size and boxes.dtype.kind not in "iu":
            raise InputError(f"views.logits needs boxes in whole pixels, not {boxes.dtype}. Round them to integers.")
        if boxes.shape[-3] > MOST_VIEWS:
            raise InputError(
                f"{boxes.shape[-3]:,} views of each image are over the limit of {MOST_VIEWS:,}. Use fewer."
            )
        return boxes.astype(int).clip(0, self.size * 2)


def _views_of(boxes: np.ndarray) -> list[View]:
    """Turn boxes [V, K, 4] into a list of V views."""
    return [
        tuple(
            sorted({(top, left, bottom, right) for top, left, bottom, right in view if top < bottom and left < right})
        )
        for view in boxes.tolist()
    ]
