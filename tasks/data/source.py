"""The interface through which every kind of data set is read, and an implementation for images held in memory."""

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
WHOLE = ""  # the name of the only split, in a data set that is not divided into splits


class CorruptImage(InputError):
    """The error for an image that cannot be decoded."""


def changed(what: object) -> InputError:
    """Build the error for a data file that has changed since the sweep was planned."""
    return InputError(
        f"{what} has changed since the sweep was planned, so nothing was computed from it. Run the command again."
    )


def short_hash(content: bytes | memoryview) -> int:
    """Return the first 8 bytes of the content's SHA-256, as a signed 64-bit integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def short_hashes(digests: Iterable[bytes]) -> np.ndarray:
    """Shorten SHA-256 digests to an int64 array [N] of their first 8 bytes, as `short_hash` does."""
    return np.frombuffer(b"".join(digest[:8] for digest in digests), ">i8").astype(np.int64)


@dataclass
class Index:
    """The list of a split's images: a key for each (its path under the split, or its row number) and its label."""

    keys: Sequence[str]
    labels: np.ndarray


class Source:
    """The base class of data set readers, which list the splits and classes and read one image at a time.

    A subclass implements `splits`, `classes`, `index` and `open`, and either `digest` or both `image_digests` and
    `files_of`. An image is identified by its split and a key, such as its path or its row number.

    Every worker creates its own source, so that must be cheap: list and load nothing until it is asked for.

    Attributes:
        labelled: Whether each image has a class.
        notes: Remarks on how the data was read, which are shown with the results.
    """

    labelled = True
    numbered_folders = False
    """Whether the class names are numbers whose alphabetical and numeric orders differ, such as 2 and 10."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    def splits(self) -> list[str]:
        """Return the names of the splits, such as "train" and "test". Data without splits has one, named ""."""
        raise NotImplementedError

    def classes(self) -> list[str]:
        """Return the class names of all the splits together. A label is a position in this list."""
        raise NotImplementedError

    def classes_in_fingerprint(self) -> list[str]:
        """Return the class names in the form in which they are hashed into the data's fingerprint.

        By default that is `classes()`. A reader may normalise them here, for example so that the letter case in a
        labels file does not matter.
        """
        return self.classes()

    def index(self, split: str) -> Index:
        """Return the keys and labels of a split's images, in the same order every time."""
        raise NotImplementedError

    def keys(self, split: str) -> Iterable[str]:
        """Return the keys of a split's images in any order. Override this if it can be quicker than `index`."""
        return self.index(split).keys

    def digest(self, split: str, keys: Sequence[str]) -> str:
        """Return a string that changes whenever the content of any image in the split changes.

        This is called only if `image_digests` returns None. The string must cover the whole split even if `keys` is
        empty, because workers call it that way to check that the data has not changed since the sweep was planned.
        """
        raise NotImplementedError

    def image_digests(self, split: str, keys: Sequence[str]) -> list[bytes] | None:
        """Return a digest per image if each image has files of its own, and otherwise None.

        An image's digest is the SHA-256 digests of its files, joined in the order of `files_of`.
        """
        return None

    def image_hashes(self, split: str, keys: Sequence[str]) -> np.ndarray | None:
        """Return a 64-bit hash [N] of each image's encoded bytes, or None if this reader does not provide them.

        The hashes must be those of `short_hash`. This is called only if `image_digests` returns None.
        """
        return None

    def files_of(self, split: str, key: str) -> list[Path]:
        """Return the files that belong to one image, so that workers can check that they have not changed."""
        return []

    def open(self, split: str, key: str) -> Any:
        """Return one image without decoding it.

        Returns:
            The path of an image file, the bytes of one, or a uint8 array [H, W] or [H, W, 3].
        """
        raise NotImplementedError

    def ready_to_fork(self, split: str) -> bool:
        """Load whatever forked decoding processes should share, and return whether this source is safe to fork.

        The default is False for a plug-in's class, because any open files would share one offset among the processes.
        """
        return type(self).__module__.startswith("tasks.")

    def where(self, split: str, key: str) -> str:
        """Describe where an image is, for an error message."""
        return f"image {key} of split '{split}'"

    def neighbourhoods(self, split: str, keys: Sequence[str], rng: np.random.Generator) -> np.ndarray | None:
        """Group images that are cheap to read together, for a source in which random access is slow.

        Training reads the groups in the order of their numbers, and shuffles only within each group.

        Returns:
            A group number per image [N], drawn with `rng`, or None if any order is equally fast.
        """
        return None

    def segmentation(self, split: str, key: str) -> Image.Image | None:
        """Return an image whose pixel values are the true classes of this image's pixels, or None if there is none."""
        return None

    def read(self, split: str, key: str, decoding: Decoding | None = None) -> Image.Image:
        """Open and decode one image, and return it in 8-bit RGB.

        Args:
            split: The name of the split.
            key: The image's key, from `index`.
            decoding: The rules for rotation, bit depth and transparency, if not the default ones.

        Raises:
            InputError: If the image cannot be decoded. This is the subclass `CorruptImage`.
        """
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
    """A data set reader for images that are held in memory as NumPy arrays.

    Args:
        classes: The class names. A label is a position in this list.
        splits: For each split's name, a function that returns its images and its integer labels [N]. The images are
            uint8, [N, H, W] or [N, H, W, 3]. Each function is called once, when its split is first needed.

    Raises:
        InputError: When a split is first used, if its arrays have another type or shape.
    """

    def __init__(self, classes: Sequence[str], splits: Mapping[str, Callable[[], tuple[Any, Any]]]) -> None:
        super().__init__()
        self._classes = [str(name) for name in classes]
        self._loaders = splits
        self._loaded: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def _arrays(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a split's images and labels, loading and checking them on first use."""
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
