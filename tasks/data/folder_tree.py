"""The folder structure of a data set of image files: its split folders, class folders and images."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from tasks.data.exclusion import Exclusion
from tasks.data.file_listing import IMAGE_ENDINGS, composed, files_under, visible_entries
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE


class FolderTree:
    """A listing of the split folders, class folders and image files under a data set's folder, made on demand."""

    def __init__(self, root: Path, exclusion: Exclusion) -> None:
        self.root = root
        self._exclusion = exclusion

    @cached_property
    def split_folders(self) -> list[str]:
        """The names of the folders that hold the data set's splits, or [""] if it has no such folders.

        All the top-level folders count as splits if any of them has a name such as train, val or test.
        """
        names = self._folders_in(WHOLE)
        return sorted(names) if any(name.lower() in TRAIN_NAMES + EVAL_NAMES for name in names) else [WHOLE]

    @cached_property
    def known_splits(self) -> list[str]:
        """The split folders that have a usual name, such as train, val or test."""
        return [split for split in self.split_folders if split.lower() in (*TRAIN_NAMES, *EVAL_NAMES, WHOLE)]

    def folder_of(self, split: str) -> str:
        """Return the name of the folder that holds a split's images, or "" if the data set has no folder per split."""
        return WHOLE if self.split_folders == [WHOLE] else split

    def class_folders(self, split: str) -> list[str]:
        """Return the names of the folders directly inside a split's folder, without the excluded ones."""
        return list(map(composed, self._folders_in(split)))

    def _folders_in(self, split: str) -> list[str]:
        names = (entry.name for entry in visible_entries(self.root / split) if entry.is_dir())
        return [name for name in names if not self._exclusion.matches(split, name)]

    def files(self, split: str, others: bool = False) -> Iterator[str]:
        """Yield the paths of the images under a split's folder, even those that the `exclude` setting leaves out.

        If `others` is true, files that are not images are yielded too.
        """
        above = (os.path.realpath(self.root),) if split else ()
        return files_under(self.root / split, IMAGE_ENDINGS, above, others)

    def keys(self, split: str) -> list[str]:
        """Return the sorted paths of the images under a split's folder, without the excluded ones."""
        kept = (key for key in self.files(split) if not self._exclusion.matches(split, key))
        return sorted(kept, key=composed)

    @cached_property
    def training_classes(self) -> list[str]:
        """The names of the class folders in the training split."""
        splits = [split for split in self.known_splits if split.lower() in TRAIN_NAMES]
        return [name for split in splits for name in self.class_folders(split)]

    def has_other_folders(self, split: str) -> bool:
        """Return whether a split has subfolders, such as val/images, but none named like a training class."""
        training = {name.casefold() for name in self.training_classes}
        folders = {name.casefold() for name in self.class_folders(split)}
        return bool(training and folders) and training.isdisjoint(folders)
