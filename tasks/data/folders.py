"""Image folders: one folder a class, or a flat folder with a labels CSV; and the PASCAL VOC layout."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from tasks.core.errors import InputError, some
from tasks.core.hashing import file_digests
from tasks.core.text import read_text
from tasks.data.labels import read_labels
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, Index, Source

IMAGE_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
KAGGLE_LABELS = "LOC_val_solution.csv"


def composed(name: str) -> str:
    """One spelling for accents, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's content, without what editors and operating systems leave there."""
    try:
        with os.scandir(folder) as found:
            return [
                e for e in found if not e.name.startswith(".") and e.name not in ("__MACOSX", "__pycache__", "@eaDir")
            ]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def files_under(folder: Path | str, endings: tuple[str, ...], above: tuple[str, ...] = ()) -> Iterator[str]:
    """Paths relative to `folder`. Links are followed, except back into a folder on the way here."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in files_under(entry.path, endings, (*above, real)))
        elif entry.name.lower().endswith(endings):
            if not entry.path.isascii() and any("\ud800" <= letter <= "\udfff" for letter in entry.path):
                raise InputError(f"the name of {entry.path!a} is not UTF-8. Rename it.")
            yield entry.name
        elif entry.is_symlink() and not os.path.exists(entry.path):
            raise InputError(f"{entry.path} is a link to nothing. Mount what it points to, or remove it.")


class FolderSource(Source):
    """Classes are those of all splits together, so that one missing from a split shifts no label."""

    def __init__(self, root: Path, labels: Path | None = None, class_order: str | None = None) -> None:
        super().__init__()
        self.root, self._labels, self._class_order = root, labels, class_order

    def splits(self) -> list[str]:
        names = [e.name for e in entries(self.root) if e.is_dir()]
        return sorted(names) if any(name.lower() in TRAIN_NAMES + EVAL_NAMES for name in names) else [WHOLE]

    def _class_folders(self, split: str) -> list[str]:
        return [composed(entry.name) for entry in entries(self.root / split) if entry.is_dir()]

    def _keys(self, split: str) -> list[str]:
        keys = files_under(self.root / split, IMAGE_ENDINGS, (os.path.realpath(self.root),) if split else ())
        return sorted(keys, key=composed)

    @cached_property
    def _known_splits(self) -> list[str]:
        return [split for split in self.splits() if split.lower() in (*TRAIN_NAMES, *EVAL_NAMES, WHOLE)]

    @cached_property
    def _listed(self) -> dict[str, dict[str, str]]:
        """For each split that takes its labels from a CSV, the class of each image."""
        flat = [split for split in self._known_splits if not self._class_folders(split) or self._is_foreign(split)]
        if self._labels is not None:
            return read_labels(self._labels, {split: self._keys(split) for split in flat or self._known_splits})
        for folder in (self.root, *self.root.absolute().parents[:4]):
            validation = [split for split in flat if split.lower() in ("val", WHOLE)]
            if validation and (folder / KAGGLE_LABELS).is_file():
                self.notes.append(f"labels come from {folder / KAGGLE_LABELS}")
                return read_labels(folder / KAGGLE_LABELS, {validation[0]: self._keys(validation[0])})
        return {}

    def _is_foreign(self, split: str) -> bool:
        """Its folders, such as val/images or test/unknown, are none of the training split's classes."""
        trained = {n.casefold() for s in self._known_splits if s.lower() in TRAIN_NAMES for n in self._class_folders(s)}
        own = {name.casefold() for name in self._class_folders(split)}
        return bool(trained and own) and trained.isdisjoint(own)

    @cached_property
    def _classes(self) -> list[str]:
        splits = [split for split in self._known_splits if split not in self._listed and not self._is_foreign(split)]
        folders = {name for split in splits for name in self._class_folders(split)}
        listed = {name for labels in self._listed.values() for name in labels.values()}
        if len({name.casefold() for name in folders}) < len(folders):
            twins = sorted(a for a in folders if any(a != b and a.casefold() == b.casefold() for b in folders))
            if not any(set(twins) <= set(self._class_folders(split)) for split in splits):
                raise InputError(f"{self.root}: the splits spell classes differently ({some(twins)}). Rename them.")
        if folders and (strangers := listed - {name.casefold() for name in folders}):
            raise InputError(
                f"the labels file names classes that have no folder under {self.root}: {some(sorted(strangers))}. "
                f"Use the folders' names ({some(sorted(folders), 3)})."
            )
        if not folders and listed and all(name.isdecimal() and len(name) < 7 for name in listed):
            return [str(number) for number in range(max(map(int, listed)) + 1)]
        names = sorted(folders or listed)
        if names and all(name.isdecimal() for name in names) and self._class_order != "alphabetical":
            if self._class_order == "numeric" and max(map(len, names)) < 7:
                return [str(number) for number in range(max(map(int, names)) + 1)]
            self.numbered_folders = self._class_order is None and names != sorted(names, key=int)
            names.sort(key=int)
        return names

    def classes(self) -> list[str]:
        return self._classes

    def index(self, split: str) -> Index:
        keys, numbers = self._keys(split), {name: number for number, name in enumerate(self._classes)}
        if split in self._listed:
            numbers = {name.casefold(): number for name, number in numbers.items()}
            return Index(keys, np.array([numbers[self._listed[split][key]] for key in keys], np.int64))
        loose = [key for key in keys if "/" not in key]
        if keys and len(loose) == len(keys):
            raise InputError(
                f"{self.root / split} holds images but no class folders. Put each class in a folder of its own, "
                f"or give labels: a CSV of image,label rows (Kaggle's {KAGGLE_LABELS} beside it is found by itself)."
            )
        if loose:
            self.notes.append(f"{len(loose)} images outside any class folder are left out ({some(loose, 2)})")
            keys = [key for key in keys if "/" in key]
        names = [composed(key.partition("/")[0]) for key in keys]
        if self._class_order == "numeric":
            names = [name if name in numbers or not name.isdecimal() else str(int(name)) for name in names]
        if strangers := set(names) - numbers.keys():
            raise InputError(
                f"the folders in {self.root / split} ({some(sorted(strangers))}) are not the training split's classes. "
                "Sort its images into class folders, or give labels: a CSV of image,label rows."
            )
        return Index(keys, np.array([numbers[name] for name in names], np.int64))

    def image_digests(self, split: str, keys: Sequence[str]) -> list[bytes]:
        return file_digests(self.root / split, keys)

    def files_of(self, split: str, key: str) -> list[Path]:
        return [self.open(split, key)]

    def open(self, split: str, key: str) -> Path:
        return self.root / split / key

    def where(self, split: str, key: str) -> str:
        return str(self.open(split, key))


class VocSource(Source):
    """JPEGImages/ with SegmentationClass/. Its images have no single label, so they serve `segment` alone."""

    labelled = False

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root, self._lists = root, root / "ImageSets" / "Segmentation"

    @staticmethod
    def holds(root: Path) -> bool:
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
