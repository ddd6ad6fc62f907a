"""From an index to batches of pixels, decoded ahead of the model and never all at once."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from tasks.data.dataset import Dataset
from tasks.data.source import CorruptImage, Source
from tasks.masks import Size
from tasks.models.preprocess import Preprocess

KEEP_BYTES = 256 << 20  # a training set whose pixels fit in this is decoded only once


@dataclass(frozen=True)
class Decoded:
    """The readable ones of the images asked for. `pixels` [N, 3, H, W] are bytes, resized and cropped."""

    indices: np.ndarray
    keys: list[str]
    labels: np.ndarray
    pixels: torch.Tensor

    def only(self, rows: np.ndarray) -> "Decoded":
        return Decoded(self.indices[rows], [self.keys[row] for row in rows], self.labels[rows], self.pixels[rows])


class Images:
    """The images of one index, as one model sees them. `outputs` maps each class to the model's output for it."""

    def __init__(
        self,
        dataset: Dataset,
        source: Source,
        split: str,
        index: pa.Table,
        preprocess: Preprocess,
        size: Size,
        outputs: list[int] | None = None,
        threads: int = 1,
        keep: bool = False,
    ) -> None:
        self.dataset, self.source, self.split, self.preprocess, self.size = dataset, source, split, preprocess, size
        self.keys = index["image"].combine_chunks()
        self.labels = index["label"].to_numpy()
        if outputs is not None:
            self.labels = np.array(outputs)[self.labels]
        self.threads = threads
        self._transform = preprocess.transform(size)
        fits = len(self) * 3 * size[0] * size[1] <= KEEP_BYTES
        self._kept: dict[int, torch.Tensor | None] | None = {} if keep and fits else None

    def __len__(self) -> int:
        return len(self.labels)

    def _one(self, index: int) -> torch.Tensor | None:
        if self._kept is not None and index in self._kept:
            return self._kept[index]
        try:
            pixels = self._transform(self.source.read(self.split, self.keys[index].as_py(), self.dataset.exif))
        except CorruptImage:
            if self.dataset.on_corrupt == "error":
                raise
            pixels = None
        if self._kept is not None:
            self._kept[index] = pixels
        return pixels

    def decode(self, indices: np.ndarray, pool: ThreadPoolExecutor | None = None) -> Decoded:
        results = list((pool.map if pool else map)(self._one, indices.tolist()))
        indices = indices[[pixels is not None for pixels in results]]
        good = [pixels for pixels in results if pixels is not None]
        stacked = torch.stack(good) if good else torch.empty(0, 3, *self.size, dtype=torch.uint8)
        return Decoded(indices, self.keys.take(indices).to_pylist(), self.labels[indices], stacked)

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Decoded]:
        """Decode each batch of indices while the caller works on the one before."""
        with ThreadPoolExecutor(self.threads) as workers, ThreadPoolExecutor(1) as ahead:
            pending: deque[Future[Decoded]] = deque()
            for indices in batches:
                pending.append(ahead.submit(self.decode, indices, workers if self.threads > 2 else None))
                if len(pending) > 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """An epoch's order."""
        order = rng.permutation(len(self))
        near = self.source.neighbourhoods(self.split, self.keys.to_numpy(zero_copy_only=False), rng)
        return order if near is None else order[np.argsort(near[order], kind="stable")]

    def segmentation(self, key: str) -> np.ndarray | None:
        """The class of each pixel [H, W], under the same resize and crop as the image."""
        truth: Image.Image | None = self.source.segmentation(self.split, key)
        if truth is None:
            return None
        nearest = self.preprocess.model_copy(update={"interpolation": "nearest"})
        return nearest.transform(self.size)(truth)[0].numpy()
