"""`ReuseEngine`, which decides when a CNN's activations are shared between the masked views of an image."""

from collections.abc import Iterator

import numpy as np
import torch

from tasks.core.boxes import NO_MASK, boxes_of_views
from tasks.core.locks import device_lock
from tasks.core.memory import BatchSize, is_out_of_memory
from tasks.scoring import fast_paths
from tasks.scoring.engine import ViewEngine
from tasks.scoring.fast_paths import ReuseSizes
from tasks.scoring.group import Compute
from tasks.scoring.path_log import REUSE
from tasks.scoring.precision import float32_inference
from tasks.scoring.reuse import ReusedViews, Reuser


class ReuseEngine:
    """Computes a CNN's logits for masked images by recomputing only the activations that the masks change.

    It is used for a set of masks only if it is correct, fits in memory and saves time. The images that it does not take
    are left to the `ViewEngine`, which runs full forward passes. The arithmetic itself is in reuse.py.
    """

    def __init__(self, engine: ViewEngine) -> None:
        self._engine = engine
        self._device = engine.device
        self.reuser: Reuser | None = None
        self._sizes_by_table: dict[bytes, ReuseSizes] = {}

    def reset(self) -> None:
        """Forget the analysis of the model, and whether reusing activations was found to suit each set of masks."""
        self.reuser = None
        self._sizes_by_table = {}

    def analyse_twin(self, image: torch.Tensor) -> None:
        """Find the layers of the optimised model whose activations can be reused, by running one image [1, C, H, W]."""
        self.reuser = fast_paths.reuser_for(self._engine.twin, image)

    def release_pools(self) -> None:
        """Free the buffers in which the CNN's activations are cached."""
        with device_lock(self._device):
            if self.reuser is not None:
                self.reuser.release()

    def groups(self, images: torch.Tensor, boxes: np.ndarray) -> Iterator[tuple[slice, Compute]]:
        """Return slices of the images, each with a function that gives masked logits by reusing activations.

        The iterator is empty if reuse is wrong, too large or too slow with the masks `boxes` [M, 4]. It may stop before
        the last image if memory runs out. Hold the device's lock for this call; iterating does not need it.
        """
        if self.reuser is None:
            return iter(())
        key = boxes.tobytes()
        if key not in self._sizes_by_table:
            self._sizes_by_table[key] = self._choose_sizes(self.reuser, images, boxes)
        return self._groups(self.reuser, self._sizes_by_table[key], images, boxes)

    def _groups(
        self, reuser: Reuser, sizes: ReuseSizes, images: torch.Tensor, boxes: np.ndarray
    ) -> Iterator[tuple[slice, Compute]]:
        done = 0
        while sizes.images and done < len(images):
            members = slice(done, min(done + sizes.images, len(images)))
            try:
                score = self._score_function(reuser, images[members], boxes, sizes.views)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                sizes.halve()
                self.release_pools()
                continue
            self._engine.paths.used.add(REUSE)
            yield members, score
            done = members.stop

    def _score_function(self, reuser: Reuser, images: torch.Tensor, boxes: np.ndarray, batch: BatchSize) -> Compute:
        """Return a function that computes these images' logits under given masks, by reusing cached activations."""
        engine = self._engine
        with float32_inference(self._device):
            views = ReusedViews(reuser, images, boxes, engine.views.fill, batch.size)

        def in_batches(image_index: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
            batches = batch.over(len(image_index), lambda part: views(image_index[part], first[part], second[part]))
            return torch.cat(list(batches))

        def score(image_index: np.ndarray, *masks: np.ndarray) -> torch.Tensor:
            if len(masks) > 2:  # reuse handles pairs of masks only
                return engine.under_masks(engine.whole_views(images), boxes)(image_index, *masks)
            with float32_inference(self._device):
                views.take_pools()
                missing = views.worth_keeping(image_index, *masks)
                if len(missing):
                    in_batches(missing[:, 0], missing[:, 1], missing[:, 1])  # computing one-mask views keeps them
                return in_batches(image_index, *masks)

        return score

    def _choose_sizes(self, reuser: Reuser, images: torch.Tensor, boxes: np.ndarray) -> ReuseSizes:
        """Choose how many images' activations to cache at once, and how many masked images to compute per batch.

        The number of images is 0 if reusing activations gives wrong logits, does not fit in memory, or saves no time.
        """
        forced = self._engine.techniques.reuse
        if not forced and not fast_paths.reuse_pays(reuser, boxes):
            return ReuseSizes(0, BatchSize(1))
        sizes = fast_paths.reuse_sizes(reuser, boxes, self._engine.batch.size)
        if not sizes.images:
            return sizes
        with float32_inference(self._device):
            usable = self._is_correct(reuser, images[:1], boxes, sizes.views)
            if usable and not forced and not images.is_cpu:
                usable = self._is_faster(reuser, images[:1], boxes, sizes.views)
        if not usable:
            sizes.images = 0
            self.release_pools()
        return sizes

    def _is_correct(self, reuser: Reuser, image: torch.Tensor, boxes: np.ndarray, batch: BatchSize) -> bool:
        """Check reused activations against the unmodified model on five maskings of one image, and warn if wrong."""
        middle = len(boxes) // 2
        last = len(boxes) - 1
        singles = np.array([[0, 0], [middle, middle]])
        pairs = np.array([[0, middle], [middle, last], [NO_MASK, NO_MASK]])
        view_boxes = boxes_of_views(boxes, *np.vstack([singles, pairs]).T)
        views = self._engine.views.build(image, np.zeros(len(view_boxes), int), view_boxes)
        expected = self._engine.plain_logits(views, view_boxes)
        cause = fast_paths.mismatch(lambda: self._score_afresh(reuser, image, boxes, batch, singles, pairs), expected)
        if cause is not None:
            self._engine.paths.drop(REUSE, cause)
        return cause is None

    def _is_faster(self, reuser: Reuser, image: torch.Tensor, boxes: np.ndarray, batch: BatchSize) -> bool:
        """Return whether reusing activations is faster than full forward passes, by timing both on one image.

        The image is run under each mask alone, and under four batches of mask pairs.
        """
        singles = np.repeat(np.arange(len(boxes))[:, None], 2, axis=1)
        pairs = np.transpose(np.triu_indices(len(boxes)))[: 4 * self._engine.batch.size]
        view_boxes = boxes_of_views(boxes, *np.vstack([singles, pairs]).T)
        return fast_paths.is_faster(
            lambda: self._score_afresh(reuser, image, boxes, batch, singles, pairs),
            lambda: self._engine.logits_in_batches(image, np.zeros(len(view_boxes), int), view_boxes, half=False),
            self._device,
        )

    def _score_afresh(
        self, reuser: Reuser, image: torch.Tensor, boxes: np.ndarray, batch: BatchSize, *requests: np.ndarray
    ) -> torch.Tensor:
        """Score one image under each array of mask pairs [V, 2] in turn, starting with no kept activations."""
        score = self._score_function(reuser, image, boxes, batch)
        return torch.cat([score(np.zeros(len(pairs), int), pairs[:, 0], pairs[:, 1]) for pairs in requests])
