"""Reading images and segmentation masks in the PASCAL VOC layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tasks.core.errors import InputError
from tasks.core.hashing import file_digests
from tasks.core.text import read_text
from tasks.data.file_listing import files_under
from tasks.data.source import WHOLE, Index, Source


class VocSource(Source):
    """A reader for the PASCAL VOC layout: images in JPEGImages/ and their masks in SegmentationClass/.

    The images have no single label, so only the `segment` evaluation can use them.
    """

    labelled = False

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._lists = root / "ImageSets" / "Segmentation"

    @staticmethod
    def holds(root: Path) -> bool:
        """Return whether a folder is in the PASCAL VOC layout."""
        return (root / "JPEGImages").is_dir() and (root / "SegmentationClass").is_dir()

    def splits(self) -> list[str]:
        return sorted(path.stem for path in self._lists.glob("[!.]*.txt")) or [WHOLE]

    def classes(self) -> list[str]:
        return []

    def index(self, split: str) -> Index:
        if split == WHOLE:
            stems = [name[:-4] for name in files_under(self.root / "SegmentationClass", (".png",))]
        else:
            stems = read_text(self._lists / f"{split}.txt").split()
        return Index(sorted(f"{stem}.jpg" for stem in stems), np.full(len(stems), -1))

    def _names(self, key: str) -> tuple[str, str]:
        """Return the paths, under the data set's folder, of an image and of its segmentation mask."""
        return f"JPEGImages/{key}", f"SegmentationClass/{key[:-4]}.png"

    def image_digests(self, split: str, keys: Sequence[str]) -> list[bytes]:
        digests = file_digests(self.root, [name for key in keys for name in self._names(key)])
        return [image + mask for image, mask in zip(digests[::2], digests[1::2], strict=True)]

    def files_of(self, split: str, key: str) -> list[Path]:
        return [self.root / name for name in self._names(key)]

    def open(self, split: str, key: str) -> Path:
        return self.root / "JPEGImages" / key

    def where(self, split: str, key: str) -> str:
        return str(self.open(split, key))

    def segmentation(self, split: str, key: str) -> Image.Image:
        path = self.root / "SegmentationClass" / f"{key[:-4]}.png"
        with Image.open(path) as image:
            if image.mode not in ("P", "L"):
                raise InputError(f"{path} is a colour picture. VOC masks hold class numbers: save it as a palette PNG.")
            return Image.fromarray(np.asarray(image))
