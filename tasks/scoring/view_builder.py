"""Construction of views (images with boxes blanked), including the sample on which optimisations are checked."""

import numpy as np
import torch

from tasks.core.boxes import blank, grid_boxes
from tasks.core.devices import upload
from tasks.core.sizes import cover_axis

SAMPLE_IMAGES = 4


def no_boxes(count: int) -> np.ndarray:
    """Return an empty array of mask boxes [count, 0, 4], for `count` images in which nothing is masked."""
    return np.zeros((count, 0, 4), int)


class ViewBuilder:
    """Makes masked copies of images on one device, by painting boxes with a fill value."""

    def __init__(self, fill: torch.Tensor | float, device: torch.device) -> None:
        self.device = device
        self.fill = upload(torch.as_tensor(fill, dtype=torch.float32), device).reshape(-1, 1, 1)

    def build(self, images: torch.Tensor, image_index: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        """Return copies [V, C, H, W] of `images[image_index]`, each with its own boxes [V, K, 4] blanked."""
        return blank(images[upload(image_index, self.device)], upload(boxes, self.device), self.fill)


class CheckSample:
    """A few images, each under nine pairs of masks, on which optimisations are compared with the unmodified model."""

    def __init__(self, builder: ViewBuilder, images: torch.Tensor) -> None:
        self._builder = builder
        self.images = upload(images[:SAMPLE_IMAGES], builder.device).detach().clone()
        (height, _, tops), (width, _, lefts) = (cover_axis(side, 1, 3) for side in self.images.shape[2:])
        masks = grid_boxes((height, width), tops, lefts)
        self.image_index, mask = np.divmod(np.arange(len(self.images) * len(masks)), len(masks))
        self.boxes = np.stack([masks[mask], masks[::-1][mask]], axis=1)

    def two_views(self) -> tuple[torch.Tensor, np.ndarray]:
        """Return the first and last sample images under one mask each, and those masks' boxes [2, 1, 4]."""
        boxes = self.boxes[[0, -1], :1]
        return self._builder.build(self.images, self.image_index[[0, -1]], boxes), boxes

    def first_views(self, most: int) -> tuple[torch.Tensor, np.ndarray]:
        """Return up to `most` copies of the sample images under two masks each, and those masks' boxes [V, 2, 4]."""
        boxes = self.boxes[:most]
        return self._builder.build(self.images, self.image_index[:most], boxes), boxes
