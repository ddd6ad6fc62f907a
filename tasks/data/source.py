"""What every kind of data set offers: splits, an index of each, and one image at a time."""

import hashlib
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tasks.core.errors import InputError
from tasks.data.decoding import Decoding

MAX_PIXELS = 100_000_000
TRAIN_NAMES = ("train", "training")
EVAL_NAMES = ("val", "valid", "validation", "test", "testing")
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
WHOLE = ""  # the one split of a data set that has no splits


class CorruptImage(InputError):
    """An image that cannot be decoded."""


def changed(what: object) -> InputError:
    return InputError(
        f"{what} has changed since the sweep was planned, so nothing was computed from it. Run the command again."
    )


def short_hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def short_hashes(digests: Iterable[bytes]) -> np.ndarray:
    """The `short_hash` [N] of the contents that have these SHA-256s."""
    return np.frombuffer(b"".join(digest[:8] for digest in digests), ">i8").astype(np.int64)


@dataclass
class Index:
    """A split's images: each one's path under the split or row number, and its label."""

    keys: Sequence[str]
    labels: np.ndarray


class Source:
    """Making one is cheap: nothing is listed or loaded until it is asked for."""

    labelled = True
    numbered_folders = False
    """The class names are numbers whose alphabetical and numeric orders differ."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    def splits(self) -> list[str]:
        raise NotImplementedError

    def classes(self) -> list[str]:
        raise NotImplementedError

    def classes_in_fingerprint(self) -> list[str]:
        """A labels file's letter case stays out of it."""
        return self.classes()

    def index(self, split: str) -> Index:
        raise NotImplementedError

    def keys(self, split: str) -> Iterable[str]:
        """A split's images in any order, where that is quicker than `index` or needs no labels."""
        return self.index(split).keys

    def digest(self, split: str, keys: Sequence[str]) -> str:
        """A fingerprint of these images' content, for a source without `image_digests`."""
        raise NotImplementedError

    def image_digests(self, split: str, keys: Sequence[str]) -> list[bytes] | None:
        """Where each image has files of its own: their SHA-256s, joined, in the order of `files_of`."""
        return None

    def image_hashes(self, split: str, keys: Sequence[str]) -> np.ndarray | None:
        """For a source without `image_digests`: the `short_hash` of each image's file, if it remembers them."""
        return None

    def files_of(self, split: str, key: str) -> list[Path]:
        return []

    def open(self, split: str, key: str) -> Any:
        """An image as a file's path, a file's bytes, or an array of bytes [H, W] or [H, W, 3]."""
        raise NotImplementedError

    def ready_to_fork(self, split: str) -> bool:
        """Load what forked readers should share. False for a plug-in's class: its open files would share one offset."""
        return type(self).__module__.startswith("tasks.")

    def where(self, split: str, key: str) -> str:
        return f"image {key} of split '{split}'"

    def neighbourhoods(self, split: str, keys: Sequence[str], rng: np.random.Generator) -> np.ndarray | None:
        """If random access is dear: a number for each image, such that equal numbers are cheap to read together."""
        return None

    def segmentation(self, split: str, key: str) -> Image.Image | None:
        """The class of each pixel, where the data set has that."""
        return None

    def read(self, split: str, key: str, decoding: Decoding | None = None) -> Image.Image:
        """The image in 8-bit RGB, by the default rules unless `decoding` gives others."""
        item = self.open(split, key)
        try:
            return _decode(item, decoding or Decoding())
        except DECODING_ERRORS as error:
            cause = "it is empty or not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise CorruptImage(
                f"cannot read {self.where(split, key)}: {cause}. Replace it, or set on_corrupt: skip on the dataset."
            ) from error


def check_size(image: Image.Image) -> None:
    """Raise ValueError for an image that is too large to decode."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width}x{image.height} pixels, over the limit of {MAX_PIXELS:,}")


def _decode(item: Any, decoding: Decoding) -> Image.Image:
    if isinstance(item, np.ndarray):
        return Image.fromarray(item).convert("RGB")
    with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as opened:
        check_size(opened)
        return decoding.rgb(opened)


class ArraySource(Source):
    """Images held in memory. `splits` maps a name to a function that gives images and labels [N].

    Images are bytes, [N, H, W] or [N, H, W, 3].
    """

    def __init__(self, classes: Sequence[str], splits: Mapping[str, Callable[[], tuple[Any, Any]]]) -> None:
        super().__init__()
        self._classes, self._loaders = [str(name) for name in classes], splits
        self._loaded: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def _arrays(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        if split not in self._loaded:
            images, labels = (np.ascontiguousarray(array) for array in self._loaders[split]())
            if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in ((), (3,)):
                raise InputError(f"split '{split}': images must be uint8 [N, H, W] or [N, H, W, 3].")
            if labels.shape != (len(images),):
                raise InputError(f"split '{split}' has {len(images)} images but labels of shape {labels.shape}.")
            self._loaded[split] = images, labels.astype(np.int64)
        return self._loaded[split]

    def ready_to_fork(self, split: str) -> bool:
        self._arrays(split)
        return super().ready_to_fork(split)

    def splits(self) -> list[str]:
        return list(self._loaders)

    def classes(self) -> list[str]:
        return self._classes

    def index(self, split: str) -> Index:
        labels = self._arrays(split)[1]
        return Index([str(row) for row in range(len(labels))], labels)

    def digest(self, split: str, keys: Sequence[str]) -> str:
        images = self._arrays(split)[0]
        return f"{images.shape}{hashlib.sha256(images.data).hexdigest()}"

    def open(self, split: str, key: str) -> np.ndarray:
        return self._arrays(split)[0][int(key)]
