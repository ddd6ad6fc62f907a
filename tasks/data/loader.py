"""From an index to batches of pixels, decoded ahead of the model and never all at once."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from tasks.core.activity import mark_activity
from tasks.core.hashing import read_digest
from tasks.core.sizes import Size
from tasks.data.augment import Augmentation
from tasks.data.dataset import Dataset
from tasks.data.prefetch import Workers, prefetch
from tasks.data.preprocess import Preprocess
from tasks.data.source import CorruptImage, Source, changed

KEEP_BYTES = 256 << 20  # a training set whose pixels fit in this is decoded only once
LEAST_FOR_PROCESSES = 256  # fewer images are decoded before processes would have started
Drawn = dict[Hashable, np.ndarray]


@dataclass(frozen=True)
class Decoded:
    """The readable ones of the images asked for. `pixels` [N, 3, H, W] are bytes, resized and cropped."""

    indices: np.ndarray
    keys: list[str]
    labels: np.ndarray
    pixels: torch.Tensor
    drawn: Drawn = field(default_factory=dict)
    """Random draws that were made along with the decoding, each with a row an image."""

    def only(self, rows: np.ndarray) -> "Decoded":
        return Decoded(self.indices[rows], [self.keys[row] for row in rows], self.labels[rows], self.pixels[rows])


def is_kept(images: int, size: Size) -> bool:
    return images * 3 * size[0] * size[1] <= KEEP_BYTES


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
        workers: Workers | None = None,
        keep: bool = False,
    ) -> None:
        self.dataset, self.source, self.split, self.preprocess, self.size = dataset, source, split, preprocess, size
        self.keys = index["image"].combine_chunks()
        self._digests = index["digest"].combine_chunks() if "digest" in index.column_names else None
        self.labels = index["label"].to_numpy()
        if outputs is not None:
            self.labels = np.array(outputs)[self.labels]
        self._decoding, self._transform = dataset.decoding(), preprocess.transform(size)
        self._kept: dict[int, torch.Tensor | None] | None = {} if keep and is_kept(len(self), size) else None
        self.workers = workers or Workers()
        worth_it = self._kept is None and len(self) >= LEAST_FOR_PROCESSES  # each process would keep its own pixels
        if self.workers.processes and not (worth_it and source.ready_to_fork(split)):
            self.workers = Workers(self.workers.count, processes=False)

    def __len__(self) -> int:
        return len(self.labels)

    def _one(self, visit: int, augment: Augmentation | None) -> torch.Tensor | None:
        epoch, index = divmod(visit, len(self))
        kept = None if augment else self._kept
        if kept is not None and index in kept:
            return kept[index]
        try:
            image = self.source.read(self.split, self.keys[index].as_py(), self._decoding)
            image, is_input = augment(image, epoch, index) if augment else (image, False)
            pixels = pil_to_tensor(image) if is_input else self._transform(image)
        except CorruptImage:
            if self.dataset.on_corrupt == "error":
                raise
            pixels = None
        finally:
            self._check_unchanged(index)
        if kept is not None:
            kept[index] = pixels
        return pixels

    def _check_unchanged(self, index: int) -> None:
        if self._digests is None:
            return
        files = self.source.files_of(self.split, self.keys[index].as_py())
        with suppress(OSError):
            if b"".join(map(read_digest, files)) == self._digests[index].as_py():
                return
        raise changed(" or ".join(map(str, files)))

    def _fill(self, indices: np.ndarray, pixels: np.ndarray, augment: Augmentation | None = None) -> np.ndarray:
        """Write the images into pixels [N, 3, H, W], and say which [N] could be read."""
        readable = np.zeros(len(indices), bool)
        for row, index in enumerate(indices.tolist()):
            if (image := self._one(index, augment)) is not None:
                pixels[row], readable[row] = image.numpy(), True
        return readable

    def _decoded(self, indices: np.ndarray, pixels: np.ndarray, readable: np.ndarray, drawn: Drawn) -> Decoded:
        mark_activity()
        indices = indices[readable] % len(self)
        keys, labels = self.keys.take(indices).to_pylist(), self.labels[indices]
        return Decoded(indices, keys, labels, torch.from_numpy(pixels[readable]), drawn)

    def decode(self, indices: np.ndarray) -> Decoded:
        pixels = np.empty((len(indices), 3, *self.size), np.uint8)
        return self._decoded(indices, pixels, self._fill(indices, pixels), {})

    def stream(
        self,
        batches: Iterable[np.ndarray],
        largest: int,
        ahead: int = 1,
        draw: Callable[[list[str]], Drawn] = lambda keys: {},
        augment: Augmentation | None = None,
    ) -> Iterator[Decoded]:
        """Decode batches of at most `largest` indices, `ahead` of the caller. The workers call `draw` as well.

        For `augment`, image i's visit in a later epoch is asked for as `epoch * len(self) + i`.
        """

        def fill(indices: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, Drawn]:
            readable = self._fill(indices, pixels, augment)
            return readable, draw([self.keys[index].as_py() for index in (indices[readable] % len(self)).tolist()])

        for indices, pixels, pieces in prefetch(fill, batches, (largest, 3, *self.size), self.workers, ahead):
            flags, draws = zip(*pieces, strict=True)
            drawn = {key: np.concatenate([piece[key] for piece in draws]) for key in draws[0]}
            yield self._decoded(indices, pixels, np.concatenate(flags), drawn)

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
        self._check_unchanged(self.keys.index(key).as_py())
        nearest = self.preprocess.model_copy(update={"interpolation": "nearest"})
        return nearest.transform(self.size)(truth)[0].numpy()


def seconds_an_image(images: Images, most_seconds: float = 2.0) -> float:
    """A short timing of the stream, in an epoch's order. A first batch starts the workers, and is left out."""
    size = min(8 * images.workers.count, len(images))
    batches = np.resize(images.shuffled(np.random.default_rng(0)), (17, size))
    stream, done = images.stream(batches, size, ahead=0), 0
    next(stream)
    start = time.perf_counter()
    for _ in stream:
        done, elapsed = done + size, time.perf_counter() - start
        if elapsed > most_seconds:
            break
    return elapsed / done
