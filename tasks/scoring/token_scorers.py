"""Scorers whose masks remove a vision transformer's tokens, or whole windows of tokens, instead of painting them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from tasks.core.boxes import remaining_units
from tasks.core.devices import half_precision
from tasks.core.errors import InputError, NotApplicable
from tasks.core.memory import BatchSize
from tasks.core.sizes import MaskUnit, Size, image_size
from tasks.models.tokens import logits_of_kept_tokens, rows_of
from tasks.models.windows import WindowedViT, dropped_unit
from tasks.scoring.admission import is_stock
from tasks.scoring.engine import ViewEngine
from tasks.scoring.fast_paths import Techniques, agrees
from tasks.scoring.precision import ViewFunction
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.tape import Tape, can_be_taped
from tasks.scoring.twins import twin, with_fast_layers

SHARED_WINDOWS = "shared windows"
IMAGES_PER_GROUP = 128
MEANS_PER_BATCH = 1024  # if all blocks are local, a view is only a mean of its windows' logits


class TokenEngine(ViewEngine):
    """Runs a vision transformer on only those tokens of each image that its masks leave visible.

    Pixels are still blanked before anything reads them, so what a mask hides cannot reach the logits.
    """

    def unit(self, image: Size) -> MaskUnit:
        try:
            return dropped_unit(self.model, image)
        except NotApplicable as cause:
            raise InputError(f"masks cannot drop this model's tokens: {cause}. Fill them instead.") from None

    def remaining(self, images: torch.Tensor, boxes: np.ndarray) -> tuple[np.ndarray, bool]:
        """Find the tokens or windows that stay at least partly visible in each image under boxes [V, K, 4].

        Return flags [V, tokens or windows] for them, and whether every flagged one is free of masked pixels.
        """
        size = image_size(images)
        return remaining_units(boxes, size, self.unit(size))

    def call(self, model: Any, views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
        kept, _ = self.remaining(views, boxes)
        return logits_of_kept_tokens(model, views, kept)

    def find_twin(self, views: torch.Tensor, boxes: np.ndarray, expected: torch.Tensor) -> nn.Module | None:
        """Return a copy of the transformer with faster layers, if it gives the `expected` logits for these images.

        The copy is never a traced graph, because dropping tokens calls the model's stages one by one.
        """
        if not is_stock(self.model):
            return None
        allowed = self.techniques
        candidate = with_fast_layers(self.model, allowed.class_token) if allowed.fuse else twin(self.model)
        return candidate if agrees("an optimised copy", partial(self.call, candidate, views, boxes), expected) else None

    def logits_in_batches(
        self, images: torch.Tensor, image_index: np.ndarray, boxes: np.ndarray, half: bool, may_compile: bool = False
    ) -> torch.Tensor:
        kept, _ = self.remaining(images, boxes)
        order = _order_by_length(kept)
        return rows_of(super().logits_in_batches(images, image_index[order], boxes[order], half), np.argsort(order))


class WindowEngine(TokenEngine):
    """Runs a windowed transformer's per-window blocks once per image, and shares the result among its masked copies.

    Those blocks then see the unmasked image. So windows are shared only if masks remove whole windows, the model's
    layers are known to keep windows apart, and a direct test agrees. Otherwise each masked copy is blanked and run by
    itself.
    """

    model: WindowedViT

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._tape: Tape | None = None
        self._means_batch = BatchSize(MEANS_PER_BATCH)
        self._may_share = False

    def call(self, model: Any, views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
        kept, _ = self.remaining(views, boxes)
        return _logits_of_windows(model, views, np.arange(len(views)), kept)

    def find_twin(self, views: torch.Tensor, boxes: np.ndarray, expected: torch.Tensor) -> nn.Module | None:
        """Return a faster copy of the model, if any, and decide whether window features may be reused across masks."""
        candidate: Any = super().find_twin(views, boxes, expected)
        self._may_share = candidate is not None and self.model.keeps_windows_apart
        if self._may_share and _leaks_between_windows(candidate, views[:1], self.unit(image_size(views))):
            self.paths.drop(SHARED_WINDOWS, "the pixels of one window reach the features of another")
            self._may_share = False
        return candidate

    def group_slices(self, start: int, stop: int) -> list[slice]:
        return [slice(first, min(first + IMAGES_PER_GROUP, stop)) for first in range(start, stop, IMAGES_PER_GROUP)]

    def group_views(self, images: torch.Tensor, members: slice) -> ViewFunction:
        fast: Any = self.twin
        group_images = images[members]
        whole_views = self.whole_views(group_images)
        if fast is None or not self._may_share or self.techniques.reuse is False:
            return whole_views

        @cache
        def window_features(half: bool) -> torch.Tensor:
            recorded = None if self._tape is None else self._tape.features_of(images)
            if recorded is not None:
                return recorded.unflatten(0, (len(images), -1))[members].flatten(0, 1)
            with half_precision(self.device, half):
                batches = self.batch.over(len(group_images), lambda part: fast.local(fast.windows(group_images[part])))
                return torch.cat(list(batches))

        def from_shared_windows(image_index: np.ndarray, boxes: np.ndarray, half: bool) -> torch.Tensor:
            kept, only_whole_windows = self.remaining(group_images, boxes)
            if not only_whole_windows:
                return whole_views(image_index, boxes, half)
            self.paths.used.add(SHARED_WINDOWS)
            features = window_features(half)
            order = _order_by_length(kept)
            kept = kept[order]
            rows = _window_rows(image_index[order], kept.shape[1])
            batch = self._means_batch if fast.all_local else self.batch
            with half_precision(self.device, half):
                parts = list(batch.over(len(order), lambda part: fast.logits_of_kept(features, kept[part], rows[part])))
            return rows_of(torch.cat(parts).float(), np.argsort(order))

        return from_shared_windows

    def with_gradients(self, images: torch.Tensor, image_index: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        kept, only_whole_windows = self.remaining(images, boxes)
        if not only_whole_windows or not is_stock(self.model) or not self.model.keeps_windows_apart:
            return super().with_gradients(images, image_index, boxes)
        return _logits_of_windows(self.model, images, image_index, kept, self._tape)

    @contextmanager
    def training_step(self, images: torch.Tensor) -> Iterator[None]:
        """Record the mask search's forward pass over these images, where possible, so that gradients can reuse it."""
        may_record = not self.guard.mixed and self.techniques.reuse is not False
        if self._tape is None and may_record and can_be_taped(self.model):
            self._tape = Tape(self.model)
        with nullcontext() if self._tape is None else self._tape.loaded(images):
            yield


def _order_by_length(kept: np.ndarray) -> np.ndarray:
    """Return an order of masked images by how many tokens they keep, so that most batches have one sequence length."""
    return np.argsort(kept.sum(axis=1), kind="stable")


def _leaks_between_windows(model: WindowedViT, image: torch.Tensor, window: MaskUnit) -> bool:
    """Test whether NaN in the middle window of an image [1, C, H, W] reaches any other window's features."""
    height, width = window.size
    top = image.shape[2] // height // 2 * height
    left = image.shape[3] // width // 2 * width
    poisoned = image.clone()
    poisoned[:, :, top : top + height, left : left + width] = torch.nan
    return int(model.local(model.windows(poisoned)).flatten(1).isnan().any(dim=1).sum()) > 1


def _window_rows(image_index: np.ndarray, windows: int) -> np.ndarray:
    """Return the row numbers [V, windows] of V images' attention windows, in a tensor with one row per window."""
    return image_index[:, None] * windows + np.arange(windows)


def _logits_of_windows(
    model: WindowedViT, images: torch.Tensor, image_index: np.ndarray, kept: np.ndarray, tape: Tape | None = None
) -> torch.Tensor:
    """Return a windowed model's logits for masked images that keep the windows flagged in `kept` [V, windows].

    Only the windows that some masked image keeps go through the per-window blocks, each once.
    """
    used_images = np.unique(image_index)
    rows = _window_rows(image_index, kept.shape[1])
    needed_rows = np.unique(rows[kept])
    embedded_rows = _window_rows(used_images, kept.shape[1]).ravel()
    windows = rows_of(model.windows(rows_of(images, used_images)), np.searchsorted(embedded_rows, needed_rows))
    features = tape.replay(windows, needed_rows) if tape and tape.holds(images) else model.local(windows)
    return model.logits_of_kept(features, kept, np.searchsorted(needed_rows, rows))


class TokenScorer(ViewScorer):
    """Computes a vision transformer's logits for masked images, dropping the tokens that the masks hide.

    Nothing is compiled, since the number of tokens changes from batch to batch.
    """

    engine_class: type[TokenEngine] = TokenEngine

    def __init__(
        self,
        model: nn.Module,
        fill: torch.Tensor | float = 0.0,
        *,
        techniques: Techniques | None = None,
        **options: bool,
    ) -> None:
        super().__init__(model, fill, techniques=replace(techniques or Techniques(), compile=False), **options)

    def remaining(self, images: torch.Tensor, boxes: np.ndarray) -> tuple[np.ndarray, bool]:
        """Find the tokens or windows that stay at least partly visible in each image under boxes [V, K, 4].

        Return flags [V, tokens or windows] for them, and whether every flagged one is free of masked pixels.
        """
        size = image_size(images)
        return remaining_units(boxes, size, self.unit(size))


class WindowScorer(TokenScorer):
    """Computes a windowed vision transformer's logits for masked images, dropping the windows that the masks hide."""

    engine_class = WindowEngine


def scorer_for(model: nn.Module, fill: torch.Tensor | float = 0.0, drop: bool = False, **options: Any) -> ViewScorer:
    """Return a `ViewScorer` to run this model on masked images. Masks paint pixels or, with `drop`, remove tokens.

    A windowed model's masks always remove windows. The `options` are passed on to `ViewScorer`.
    """
    if isinstance(model, WindowedViT):
        return WindowScorer(model, fill, **options)
    if drop:
        return TokenScorer(model, fill, **options)
    return ViewScorer(model, fill, **options)
