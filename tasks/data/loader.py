"""Loading a data set's images as batches of pixels, decoded ahead of the model and never all at once."""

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
from tasks.data.augmentation import Augmentation
from tasks.data.dataset import Dataset
from tasks.data.prefetch import Workers, prefetch
from tasks.data.preprocess import Preprocess
from tasks.data.source import CorruptImage, Source, changed

KEEP_BYTES = 256 << 20  # a training set whose pixels fit in this is decoded only once
MIN_IMAGES_FOR_PROCESSES = 256  # threads decode fewer images than this in less time than processes take to start
Drawn = dict[Hashable, np.ndarray]
"""Random draws by name, such as occlusion patterns, each with one row per image."""


@dataclass(frozen=True)
class Decoded:
    """A batch of decoded images with their indices, names (`keys`) and labels. Unreadable images are left out.

    `pixels` [N, 3, H, W] are uint8, and have already been resized and cropped.
    """

    indices: np.ndarray
    keys: list[str]
    labels: np.ndarray
    pixels: torch.Tensor
    drawn: Drawn = field(default_factory=dict)
    """Random draws that the workers made while decoding, each with one row per image."""

    def only(self, rows: np.ndarray) -> "Decoded":
        """Return a smaller batch that holds only these rows. Its `drawn` field is left empty."""
        return Decoded(self.indices[rows], [self.keys[row] for row in rows], self.labels[rows], self.pixels[rows])


def fits_in_pixel_cache(images: int, size: Size) -> bool:
    """Return whether this many decoded images of this size are small enough to keep in memory between epochs."""
    return images * 3 * size[0] * size[1] <= KEEP_BYTES


class Images:
    """A reader of selected images, which decodes, resizes and crops them for one model.

    `index` is a table with each image's name and label, from a `Selection`. `outputs`, if given, maps each of the data
    set's classes to the model's output for it, and is applied to the labels. With `keep`, a small set of images is
    decoded once and kept in memory.
    """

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
        self.dataset = dataset
        self.source = source
        self.split = split
        self.preprocess = preprocess
        self.size = size
        self.keys = index["image"].combine_chunks()
        self._digests = index["digest"].combine_chunks() if "digest" in index.column_names else None
        self.labels = index["label"].to_numpy()
        if outputs is not None:
            self.labels = np.array(outputs)[self.labels]
        self._decoding = dataset.decoding()
        self._transform = preprocess.transform(size)
        self._kept: dict[int, torch.Tensor | None] | None = (
            {} if keep and fits_in_pixel_cache(len(self), size) else None
        )
        self.workers = workers or Workers()
        # Kept pixels rule out processes, because each process would keep its own copy.
        worth_forking = self._kept is None and len(self) >= MIN_IMAGES_FOR_PROCESSES
        if self.workers.processes and not (worth_forking and source.ready_to_fork(split)):
            self.workers = Workers(self.workers.count, processes=False)

    def __len__(self) -> int:
        return len(self.labels)

    def _pixels_of(self, visit: int, augment: Augmentation | None) -> torch.Tensor | None:
        """Return one image's pixels [3, H, W], or None if it is corrupt and may be skipped.

        `visit` encodes the image's index and the epoch, which `augment` needs, as `epoch * len(self) + index`.
        """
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
        """Raise `InputError` if an image's files no longer have the digest that they had when the sweep was planned."""
        if self._digests is None:
            return
        files = self.source.files_of(self.split, self.keys[index].as_py())
        with suppress(OSError):
            if b"".join(map(read_digest, files)) == self._digests[index].as_py():
                return
        raise changed(" or ".join(map(str, files)))

    def _fill(self, indices: np.ndarray, pixels: np.ndarray, augment: Augmentation | None = None) -> np.ndarray:
        """Decode the images at `indices` into `pixels` [N, 3, H, W], and return flags [N] for the readable ones."""
        readable = np.zeros(len(indices), bool)
        for row, index in enumerate(indices.tolist()):
            image = self._pixels_of(index, augment)
            if image is not None:
                pixels[row] = image.numpy()
                readable[row] = True
        return readable

    def _decoded(self, indices: np.ndarray, pixels: np.ndarray, readable: np.ndarray, drawn: Drawn) -> Decoded:
        """Return a `Decoded` batch of the images in `pixels` that `readable` flags, with a copy of their pixels."""
        mark_activity()
        indices = indices[readable] % len(self)
        keys = self.keys.take(indices).to_pylist()
        return Decoded(indices, keys, self.labels[indices], torch.from_numpy(pixels[readable]), drawn)

    def decode(self, indices: np.ndarray) -> Decoded:
        """Decode the images at these indices in the calling thread, and return the readable ones as a batch."""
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
        """Decode batches of images in background workers, and yield each batch in order as a `Decoded`.

        `batches` gives each batch's image indices, at most `largest` of them, and the workers run `ahead` batches in
        advance. With `augment`, pass `epoch * len(self) + i` for image i, so that its augmentation differs from epoch
        to epoch.

        `draw` lets the workers also prepare random data per image, such as occlusion patterns. It is called with the
        images' names, and its result becomes `Decoded.drawn`.
        """

        def fill(indices: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, Drawn]:
            readable = self._fill(indices, pixels, augment)
            return readable, draw([self.keys[index].as_py() for index in (indices[readable] % len(self)).tolist()])

        for indices, pixels, pieces in prefetch(fill, batches, (largest, 3, *self.size), self.workers, ahead):
            flags, draws = zip(*pieces, strict=True)
            drawn = {key: np.concatenate([piece[key] for piece in draws]) for key in draws[0]}
            yield self._decoded(indices, pixels, np.concatenate(flags), drawn)

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Return the images' indices in a random order for one epoch.

        If random access to the data is slow, images that are stored together stay close together in that order.
        """
        order = rng.permutation(len(self))
        near = self.source.neighbourhoods(self.split, self.keys.to_numpy(zero_copy_only=False), rng)
        return order if near is None else order[np.argsort(near[order], kind="stable")]

    def segmentation(self, key: str) -> np.ndarray | None:
        """Return an image's true class per pixel [H, W], resized and cropped like the image, or None if it has none."""
        truth: Image.Image | None = self.source.segmentation(self.split, key)
        if truth is None:
            return None
        self._check_unchanged(self.keys.index(key).as_py())
        nearest = self.preprocess.model_copy(update={"interpolation": "nearest"})
        return nearest.transform(self.size)(truth)[0].numpy()


def decoding_seconds_per_image(images: Images, most_seconds: float = 2.0) -> float:
    """Measure the seconds per image that decoding takes, by streaming a few shuffled batches.

    The first batch starts the workers, so it is not timed.
    """
    size = min(8 * images.workers.count, len(images))
    batches = np.resize(images.shuffled(np.random.default_rng(0)), (17, size))
    stream = images.stream(batches, size, ahead=0)
    next(stream)
    done = 0
    start = time.perf_counter()
    for _ in stream:
        done += size
        elapsed = time.perf_counter() - start
        if elapsed > most_seconds:
            break
    return elapsed / done
