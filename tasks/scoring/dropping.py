"""Scorers for masks that remove a ViT's tokens, or a windowed model's windows, instead of painting them."""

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
from tasks.scoring import admission, fast_paths, fusing
from tasks.scoring.scorer import Batches, ViewScorer
from tasks.scoring.tape import Tape, can_be_taped

SHARED_WINDOWS = "shared windows"
IMAGES_A_GROUP = 128
MEANS_AT_ONCE = 1024


class TokenScorer(ViewScorer):
    """Pixels are blanked before anything reads them, so what a mask hides cannot reach the logits.

    Nothing is compiled, since the number of tokens changes from batch to batch.
    """

    def __init__(self, model: nn.Module, fill: torch.Tensor | float = 0.0, **options: Any) -> None:
        super().__init__(model, fill, **options)
        self.techniques = replace(self.techniques, compile=False)

    def unit(self, image: Size) -> MaskUnit:
        try:
            return dropped_unit(self.model, image)
        except NotApplicable as cause:
            raise InputError(f"masks cannot drop this model's tokens: {cause}. Fill them instead.") from None

    def remaining(self, images: torch.Tensor, boxes: np.ndarray) -> tuple[np.ndarray, bool]:
        return remaining_units(boxes, image_size(images), self.unit(image_size(images)))

    def _call(self, model: Any, views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
        return logits_of_kept_tokens(model, views, self.remaining(views, boxes)[0])

    def _fastest_twin(self, views: torch.Tensor, boxes: np.ndarray, expected: torch.Tensor) -> nn.Module | None:
        if not admission.is_stock(self.model):
            return None
        allowed = self.techniques
        fast = fusing.with_fast_layers(self.model, allowed.class_token) if allowed.fuse else fusing.twin(self.model)
        return fast if fast_paths.agrees("a fast twin", partial(self._call, fast, views, boxes), expected) else None

    def _batches(
        self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray, half: bool, may_compile: bool = False
    ) -> torch.Tensor:
        order = _by_size(self.remaining(images, boxes)[0])
        return rows_of(super()._batches(images, image[order], boxes[order], half), np.argsort(order))


def _by_size(kept: np.ndarray) -> np.ndarray:
    """An order of the views in which most batches are of one length."""
    return np.argsort(kept.sum(axis=1), kind="stable")


class WindowScorer(TokenScorer):
    """Where masks remove whole windows, an image's local blocks run once, and each view reads its own windows.

    Those blocks then see the unmasked image. So windows are shared only if the model's layers are known to keep them
    apart, and a direct test agrees. Any other model has each view blanked and scored by itself.
    """

    model: WindowedViT

    def __init__(self, model: nn.Module, fill: torch.Tensor | float = 0.0, **options: Any) -> None:
        super().__init__(model, fill, **options)
        self.tape: Tape | None = None
        self._means = BatchSize(MEANS_AT_ONCE)
        self._may_share = False

    @contextmanager
    def training_step(self, images: torch.Tensor) -> Iterator[None]:
        if self.tape is None and not self.mixed and self.techniques.reuse is not False and can_be_taped(self.model):
            self.tape = Tape(self.model)
        with nullcontext() if self.tape is None else self.tape.loaded(images):
            yield

    def _with_gradients(self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        kept, untouched = self.remaining(images, boxes)
        if not untouched or not admission.is_stock(self.model) or not self.model.keeps_windows_apart:
            return super()._with_gradients(images, image, boxes)
        return _logits_of_windows(self.model, images, image, kept, self.tape)

    def _fastest_twin(self, views: torch.Tensor, boxes: np.ndarray, expected: torch.Tensor) -> nn.Module | None:
        fast: Any = super()._fastest_twin(views, boxes, expected)
        self._may_share = fast is not None and self.model.keeps_windows_apart
        if self._may_share and _leaks(fast, views[:1], self.unit(image_size(views))):
            self._drop(SHARED_WINDOWS, "the pixels of one window reach the features of another")
            self._may_share = False
        return fast

    def _call(self, model: Any, views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
        return _logits_of_windows(model, views, np.arange(len(views)), self.remaining(views, boxes)[0])

    def _slices(self, start: int, stop: int) -> list[slice]:
        return [slice(first, min(first + IMAGES_A_GROUP, stop)) for first in range(start, stop, IMAGES_A_GROUP)]

    def _batches_for(self, images: torch.Tensor, members: slice) -> Batches:
        fast: Any = self._fast
        own, whole_views = images[members], super()._batches_for(images, members)

        @cache
        def features(half: bool) -> torch.Tensor:
            if self.tape is not None and (recorded := self.tape.features_of(images)) is not None:
                return recorded.unflatten(0, (len(images), -1))[members].flatten(0, 1)
            with half_precision(self.device, half):
                return torch.cat(list(self._batch.over(len(own), lambda part: fast.local(fast.windows(own[part])))))

        def batches(image: np.ndarray, boxes: np.ndarray, half: bool) -> torch.Tensor:
            kept, untouched = self.remaining(own, boxes)
            if not untouched:
                return whole_views(image, boxes, half)
            self._used.add(SHARED_WINDOWS)
            order, shared = _by_size(kept), features(half)
            kept, rows = kept[order], _window_rows(image[order], kept.shape[1])
            size = self._means if fast.all_local else self._batch
            with half_precision(self.device, half):
                parts = list(size.over(len(image), lambda part: fast.logits_of_kept(shared, kept[part], rows[part])))
            return rows_of(torch.cat(parts).float(), np.argsort(order))

        return batches if fast is not None and self._may_share and self.techniques.reuse is not False else whole_views


def _leaks(model: WindowedViT, image: torch.Tensor, window: MaskUnit) -> bool:
    """Whether NaN in the middle window of an image [1, C, H, W] reaches any other window's features."""
    (height, width), poisoned = window.size, image.clone()
    rows, columns = image.shape[2] // height, image.shape[3] // width
    top, left = rows // 2 * height, columns // 2 * width
    poisoned[:, :, top : top + height, left : left + width] = torch.nan
    return int(model.local(model.windows(poisoned)).flatten(1).isnan().any(dim=1).sum()) > 1


def _window_rows(image: np.ndarray, windows: int) -> np.ndarray:
    return image[:, None] * windows + np.arange(windows)


def _logits_of_windows(
    model: WindowedViT, images: torch.Tensor, image: np.ndarray, kept: np.ndarray, tape: Tape | None = None
) -> torch.Tensor:
    """Only the windows that some view keeps go through the local blocks, each once."""
    used, rows = np.unique(image), _window_rows(image, kept.shape[1])
    needed, embedded = np.unique(rows[kept]), _window_rows(used, kept.shape[1]).ravel()
    windows = rows_of(model.windows(rows_of(images, used)), np.searchsorted(embedded, needed))
    features = tape.replay(windows, needed) if tape and tape.holds(images) else model.local(windows)
    return model.logits_of_kept(features, kept, np.searchsorted(needed, rows))


def scorer_for(model: nn.Module, fill: torch.Tensor | float = 0.0, drop: bool = False, **options: Any) -> ViewScorer:
    """A windowed model always drops. The `options` are `ViewScorer`'s."""
    cls = WindowScorer if isinstance(model, WindowedViT) else TokenScorer if drop else ViewScorer
    return cls(model, fill, **options)
