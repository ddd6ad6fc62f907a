"""Reading a data set of image files, whose classes come from their folders' names or from a labels file."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from tasks.core.errors import InputError, some
from tasks.core.hashing import file_digests
from tasks.data.classes import ClassOrder, are_indices, ordered_classes
from tasks.data.container_folders import refuse_containers
from tasks.data.exclusion import Exclusion
from tasks.data.file_listing import IMAGE_ENDINGS, composed
from tasks.data.folder_tree import FolderTree
from tasks.data.label_rows import folded
from tasks.data.labels import Labels, folders_of_indices, names_of_images, read_labels
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, Index, Source
from tasks.data.unread_files import count_unread_files, refuse_masks

KAGGLE_LABELS = "LOC_val_solution.csv"
LABEL_FILES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "val_annotations.txt")
"""The labels files that are found automatically in a split's folder: Hugging Face's, Roboflow's and Tiny ImageNet's."""


class FolderSource(Source):
    """A reader for image files that lie in a folder per class, or whose classes a labels file gives.

    The classes are those of all the splits together, so a class that is missing from one split does not shift any
    label.
    """

    def __init__(
        self, root: Path, labels: Path | None = None, class_order: ClassOrder = None, exclusion: Exclusion | None = None
    ) -> None:
        super().__init__()
        self.root = root
        self._labels_file = labels
        self._class_order = class_order
        self._exclusion = exclusion or Exclusion()
        self._tree = FolderTree(root, self._exclusion)

    def splits(self) -> list[str]:
        if self._tree.split_folders == [WHOLE] and self._file_labels.split_of:
            return sorted(set(self._file_labels.split_of.values()))
        return self._tree.split_folders

    def keys(self, split: str) -> Iterable[str]:
        return self._tree.files(split) if self._tree.folder_of(split) == split else self.index(split).keys

    def _checked_keys(self, split: str) -> list[str]:
        """Return the sorted paths of a split's images, and record for the user which files are left out.

        Raises `InputError` if one of those files looks like an image in an unsupported format.
        """
        files = list(self._tree.files(split, others=True))
        kept = [name for name in files if not self._exclusion.matches(split, name)]
        place = f" of split '{split}'" if split else ""
        if self._exclusion.patterns:
            self.notes.append(f"exclude leaves out {len(files) - len(kept):,} files{place}")
        label_files = (*LABEL_FILES, KAGGLE_LABELS, self._labels_file and self._labels_file.name)
        others = [name for name in kept if not name.lower().endswith(IMAGE_ENDINGS) and name not in label_files]
        counted = count_unread_files(self.root / split, others)
        if counted:
            self.notes.append(f"files{place} that are not images are left out: {counted}")
        return sorted((name for name in kept if name.lower().endswith(IMAGE_ENDINGS)), key=composed)

    @cached_property
    def _file_labels(self) -> Labels:
        """The labels from all of the data set's labels files, merged.

        The file that the `labels` setting names is read first. For each split that it does not cover, a file with a
        standard name, such as metadata.csv, is read if there is one.
        """
        # A flat split is one without class folders.
        flat = [
            split
            for split in self._tree.known_splits
            if not self._tree.class_folders(split) or self._tree.has_other_folders(split)
        ]
        listed = Labels()
        if self._labels_file is not None:
            keys = {split: self._tree.keys(split) for split in self._splits_labelled_by(self._labels_file, flat)}
            listed.add(read_labels(self._labels_file, keys, self._tree.training_classes))
        for split in self._tree.known_splits:
            if split not in listed.by_folder:
                file = self._find_labels_file(split, split in flat)
                if file is not None:
                    listed.add(self._read_found_labels(file, split, split in flat))
        for (folder, key), split in listed.split_of.items():
            if folder and _contradicts(split, folder.lower()):
                raise InputError(
                    f"the labels' split column puts {key} in '{split}', but it lies in {self.root / folder}. Correct "
                    "one of the two, or point path: at that folder to go by the column."
                )
        self._refuse_absent_images(listed.absent)
        return listed

    def _splits_labelled_by(self, file: Path, flat: list[str]) -> list[str]:
        """Return the splits to which `file`, the labels file that the user named, applies.

        A file with a standard name, such as metadata.csv, in a split's folder applies to that split alone. Any other
        file applies to the `flat` splits, which are those without class folders, or to all the splits if none is flat.
        """
        beside = [split for split in self._tree.known_splits if (self.root / split).resolve() == file.resolve().parent]
        if beside and file.name in LABEL_FILES:
            return beside
        return flat or self._tree.known_splits

    def _refuse_absent_images(self, absent: dict[str, str]) -> None:
        """Raise `InputError` if a labels file names images that are in no split's folder."""
        if not absent:
            return
        present = names_of_images({split: list(self._tree.files(split)) for split in self._tree.split_folders})
        missing = [name for name in absent if name not in present and not self._exclusion.matches(name)]
        if missing:
            for split in self._tree.known_splits:
                self._checked_keys(split)  # gives a better error if the images are there in an unsupported format
            raise InputError(
                f"{absent[missing[0]]}: {len(missing):,} rows name images that are not under {self.root} "
                f"({some(missing, 3)}). Fetch them or, to use a part on purpose, remove their rows or name them in "
                "exclude:."
            )

    def _read_found_labels(self, file: Path, split: str, is_flat: bool) -> Labels:
        """Read a labels file that was found automatically in or above a split's folder.

        The result is empty if the file is about something else, such as captions, or only repeats what the folders say.
        """
        keys = {split: self._tree.keys(split)}
        optional = not is_flat or file.name.startswith("metadata")
        found = read_labels(file, keys, self._tree.training_classes, optional)
        if not found.by_folder or (not is_flat and not found.split_of and _follows_the_folders(found.by_folder[split])):
            return Labels()
        shown = Path(split, file.name) if file.parent == self.root / split else file.name
        self.notes.append(f"labels come from {shown}")
        if len(found.by_folder[split]) == len(keys[split]):
            return found
        return read_labels(
            file, keys, self._tree.training_classes
        )  # no longer optional, so it names the unlabelled images

    def _find_labels_file(self, split: str, is_flat: bool) -> Path | None:
        """Return the labels file with a standard name that belongs to a split, or None if there is none."""
        places = [self.root / split / name for name in LABEL_FILES]
        if is_flat and split.lower() in ("val", WHOLE) and self._labels_file is None:
            places += [folder / KAGGLE_LABELS for folder in (self.root, *self.root.absolute().parents[:4])]
        return next((place for place in places if place.is_file()), None)

    @cached_property
    def _folder_classes(self) -> list[str]:
        """The sorted names of the class folders, in all the splits that have no labels file."""
        splits = [
            split
            for split in self._tree.known_splits
            if split not in self._file_labels.by_folder and not self._tree.has_other_folders(split)
        ]
        folders = {name for split in splits for name in self._tree.class_folders(split)}
        if len({name.casefold() for name in folders}) < len(folders):
            twins = sorted(a for a in folders if any(a != b and a.casefold() == b.casefold() for b in folders))
            if not any(set(twins) <= set(self._tree.class_folders(split)) for split in splits):
                raise InputError(f"{self.root}: the splits spell classes differently ({some(twins)}). Rename them.")
        return sorted(folders)

    @cached_property
    def _class_of_label(self) -> dict[str, str]:
        """A map from each label in the labels files to the name of its class.

        If the data set also has class folders, each label is mapped to a folder's name, and a label that matches no
        folder raises `InputError`.
        """
        labels = self._file_labels.spellings.keys()
        folders = {folded(name): name for name in self._folder_classes}
        if not folders:
            return {label: self._file_labels.spelling(label) for label in labels}
        unknown = labels - folders.keys()
        if not unknown:
            return {label: folders[label] for label in labels}

        vouched = self._class_order == "alphabetical"
        if not any(map(str.isdecimal, folders)):
            matched = folders_of_indices(labels, self._folder_classes, vouched)
            if matched:
                folder_of_number, how = matched
                self.notes.append(f"the labels' numbers are taken to count {how}")
                return folder_of_number
        remedy = f"Use the folders' names ({some(self._folder_classes, 3)})"
        if are_indices(labels) and not vouched:
            remedy += ", or set class_order: alphabetical if the numbers count the sorted folders"
        raise InputError(
            f"the labels file names classes that have no folder under {self.root}: {some(sorted(unknown))}. {remedy}."
        )

    @cached_property
    def _classes(self) -> list[str]:
        """The class names in the order of their labels: sorted by name, or by value if all of them are numbers."""
        listed = list(self._class_of_label.values())
        if not self._folder_classes and are_indices(listed):
            return ordered_classes(listed)
        names = sorted(self._folder_classes or listed)
        if names and all(name.isdecimal() for name in names) and self._class_order != "alphabetical":
            if self._class_order == "numeric" and max(map(len, names)) < 7:
                return [str(number) for number in range(max(map(int, names)) + 1)]
            self.numbered_folders = self._class_order is None and names != sorted(names, key=int)
            names.sort(key=int)
        return names

    def classes(self) -> list[str]:
        return self._classes

    def classes_in_fingerprint(self) -> list[str]:
        return self._classes if self._folder_classes else list(map(folded, self._classes))

    def index(self, split: str) -> Index:
        folder = self._tree.folder_of(split)
        numbers = {name: number for number, name in enumerate(self._classes)}
        labels = self._file_labels.by_folder.get(folder)
        if labels is not None:
            keys = self._checked_keys(folder)
            keys = [key for key in keys if folder == split or self._file_labels.split_of[folder, key] == split]
            names = [self._class_of_label[labels[key]] for key in keys]
        else:
            keys = self._keys_in_class_folders(split)
            names = [composed(key.partition("/")[0]) for key in keys]
        if self._class_order == "numeric":
            names = [name if name in numbers or not name.isdecimal() else str(int(name)) for name in names]
        unknown = set(names) - numbers.keys()
        if unknown:
            raise InputError(
                f"the folders in {self.root / split} ({some(sorted(unknown))}) are not the training split's classes. "
                "Sort its images into class folders, or give labels: a CSV of image,label rows."
                f"{self._holdout_hint(split)}"
            )
        return Index(keys, np.array([numbers[name] for name in names], np.int64))

    def _holdout_hint(self, split: str) -> str:
        """Return a sentence for an error message, which suggests the `holdout` setting if `split` has no labels.

        The result is "" unless `split` is a validation or test split and there is also a training split.
        """
        if split.lower() in EVAL_NAMES and any(other.lower() in TRAIN_NAMES for other in self._tree.known_splits):
            return " If it has no labels, set holdout: 10% to evaluate on a part of the training split."
        return ""

    def _keys_in_class_folders(self, split: str) -> list[str]:
        """Return the paths of a split's images, after checking that each one lies in a folder that names a class."""
        keys = self._checked_keys(split)
        loose = [key for key in keys if "/" not in key]
        if keys and len(loose) == len(keys):
            file = self._find_labels_file(split, is_flat=False)
            if file is not None:
                raise InputError(
                    f"{file} has no column headed 'label' beside its images' names. Add one, or name the file with "
                    "labels: if another column holds the classes."
                )
            raise InputError(
                f"{self.root / split} holds images but no class folders. Put each class in a folder of its own, "
                f"or give labels: a CSV of image,label rows (Kaggle's {KAGGLE_LABELS} beside it is found "
                f"automatically).{self._holdout_hint(split)}"
            )
        numbered = self._class_order == "numeric" and all(map(str.isdecimal, self._tree.class_folders(split)))
        vouched = self._class_order == "alphabetical" or isinstance(self._class_order, tuple)
        if not vouched and not numbered and not self._tree.has_other_folders(split):
            refuse_containers(self.root / split, [key for key in keys if "/" in key])
        if loose:
            pattern = Path("/", split, f"*{Path(loose[0]).suffix}").as_posix()
            raise InputError(
                f"{self.root / split} holds {len(loose):,} images outside any class folder ({some(loose, 2)}). "
                f"Move them into their classes' folders, or leave them out with exclude: '{pattern}' on the dataset."
            )
        refuse_masks(self.root / split, keys)
        return keys

    def image_digests(self, split: str, keys: Sequence[str]) -> list[bytes]:
        return file_digests(self.root / self._tree.folder_of(split), keys)

    def files_of(self, split: str, key: str) -> list[Path]:
        return [self.open(split, key)]

    def open(self, split: str, key: str) -> Path:
        return self.root / self._tree.folder_of(split) / key

    def where(self, split: str, key: str) -> str:
        return str(self.open(split, key))


def _contradicts(split: str, folder: str) -> bool:
    """Return whether the split that a labels file gives an image differs from the split whose folder it lies in.

    A value that does not mention train, val or test, such as a cross-validation fold's number, gives False.
    """
    names_a_split = any(name in split for name in ("train", "val", "test"))
    return names_a_split and split[:3] != folder[:3]


def _follows_the_folders(labels: dict[str, str]) -> bool:
    """Return whether `labels`, a label per image path, group the images exactly as their class folders already do."""
    pairs = {(key.partition("/")[0], label) for key, label in labels.items()}
    return all("/" in key for key in labels) and len(pairs) == len(dict(pairs)) == len(set(labels.values()))
