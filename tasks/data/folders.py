"""Image folders: one folder a class, or images with a labels file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from tasks.core.errors import InputError, some
from tasks.core.hashing import file_digests
from tasks.data.classes import ClassOrder, are_indices, in_order
from tasks.data.containers import refuse_containers
from tasks.data.excluding import Exclusion
from tasks.data.label_rows import folded
from tasks.data.labels import Labels, folders_of_indices, names_of_images, read_labels
from tasks.data.leftovers import count_leftovers, refuse_masks
from tasks.data.listing import IMAGE_ENDINGS, composed, entries, files_under
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, Index, Source

KAGGLE_LABELS = "LOC_val_solution.csv"
LABEL_FILES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "val_annotations.txt")
"""Found by themselves in a split's folder: Hugging Face's, Roboflow's and Tiny ImageNet's."""


class FolderSource(Source):
    """Classes are those of all splits together, so that one missing from a split shifts no label."""

    def __init__(
        self, root: Path, labels: Path | None = None, class_order: ClassOrder = None, exclusion: Exclusion | None = None
    ) -> None:
        super().__init__()
        self.root, self._labels, self._class_order = root, labels, class_order
        self._exclusion = exclusion or Exclusion()

    @cached_property
    def _split_folders(self) -> list[str]:
        names = self._folders_in(WHOLE)
        return sorted(names) if any(name.lower() in TRAIN_NAMES + EVAL_NAMES for name in names) else [WHOLE]

    @cached_property
    def _known_splits(self) -> list[str]:
        return [split for split in self._split_folders if split.lower() in (*TRAIN_NAMES, *EVAL_NAMES, WHOLE)]

    def _home(self, split: str) -> str:
        """A split that only a labels file makes has no folder of its own."""
        return WHOLE if self._split_folders == [WHOLE] else split

    def splits(self) -> list[str]:
        if self._split_folders == [WHOLE] and self._listed.split_of:
            return sorted(set(self._listed.split_of.values()))
        return self._split_folders

    def _class_folders(self, split: str) -> list[str]:
        return list(map(composed, self._folders_in(split)))

    def _folders_in(self, split: str) -> list[str]:
        names = (entry.name for entry in entries(self.root / split) if entry.is_dir())
        return [name for name in names if not self._exclusion.matches(split, name)]

    def _files(self, split: str, others: bool = False) -> Iterator[str]:
        """The images under a split's folder, excluded or not, and with `others` all its other files too."""
        return files_under(self.root / split, IMAGE_ENDINGS, (os.path.realpath(self.root),) if split else (), others)

    def _keys(self, split: str) -> list[str]:
        return sorted((key for key in self._files(split) if not self._exclusion.matches(split, key)), key=composed)

    def keys(self, split: str) -> Iterable[str]:
        return self._files(split) if self._home(split) == split else self.index(split).keys

    def _checked_keys(self, split: str) -> list[str]:
        """The same as `_keys`, with notes on the files that are left out. Refuses any that look like images."""
        files = list(self._files(split, others=True))
        kept = [name for name in files if not self._exclusion.matches(split, name)]
        place = f" of split '{split}'" if split else ""
        if self._exclusion.patterns:
            self.notes.append(f"exclude leaves out {len(files) - len(kept):,} files{place}")
        label_files = (*LABEL_FILES, KAGGLE_LABELS, self._labels and self._labels.name)
        others = [name for name in kept if not name.lower().endswith(IMAGE_ENDINGS) and name not in label_files]
        if counted := count_leftovers(self.root / split, others):
            self.notes.append(f"files{place} that are not images are left out: {counted}")
        return sorted((name for name in kept if name.lower().endswith(IMAGE_ENDINGS)), key=composed)

    @cached_property
    def _trained_folders(self) -> list[str]:
        return [name for s in self._known_splits if s.lower() in TRAIN_NAMES for name in self._class_folders(s)]

    def _is_foreign(self, split: str) -> bool:
        """Its folders, such as val/images or test/unknown, are none of the training split's classes."""
        trained, own = (
            {name.casefold() for name in names} for names in (self._trained_folders, self._class_folders(split))
        )
        return bool(trained and own) and trained.isdisjoint(own)

    @cached_property
    def _listed(self) -> Labels:
        """From the file that is given, and for the splits that it leaves, from those that are found."""
        flat = [split for split in self._known_splits if not self._class_folders(split) or self._is_foreign(split)]
        listed = Labels()
        if self._labels is not None:
            beside = [
                split for split in self._known_splits if (self.root / split).resolve() == self._labels.resolve().parent
            ]
            splits = beside if beside and self._labels.name in LABEL_FILES else flat or self._known_splits
            listed.add(read_labels(self._labels, {split: self._keys(split) for split in splits}, self._trained_folders))
        for split in self._known_splits:
            if split not in listed.of and (file := self._label_file(split, split in flat)):
                listed.add(self._found_labels(file, split, split in flat))
        for (folder, key), split in listed.split_of.items():
            if folder and _contradicts(split, folder.lower()):
                raise InputError(
                    f"the labels' split column puts {key} in '{split}', but it lies in {self.root / folder}. Correct "
                    "one of the two, or point path: at that folder to go by the column."
                )
        self._refuse_absent_images(listed.absent)
        return listed

    def _refuse_absent_images(self, absent: dict[str, str]) -> None:
        """Refuse rows whose image is in no split's folder, as after a download that was cut short."""
        if not absent:
            return
        present = names_of_images({split: list(self._files(split)) for split in self._split_folders})
        if missing := [name for name in absent if name not in present and not self._exclusion.matches(name)]:
            for split in self._known_splits:
                self._checked_keys(split)  # they may be there, in a format that is not read
            raise InputError(
                f"{absent[missing[0]]}: {len(missing):,} rows name images that are not under {self.root} "
                f"({some(missing, 3)}). Fetch them or, to use a part on purpose, remove their rows or name them in "
                "exclude:."
            )

    def _found_labels(self, file: Path, split: str, is_flat: bool) -> Labels:
        """Empty if the file is about something else, or says only what the folders do."""
        keys = {split: self._keys(split)}
        optional = not is_flat or file.name.startswith("metadata")
        found = read_labels(file, keys, self._trained_folders, optional)
        if not found.of or (not is_flat and not found.split_of and _follows_the_folders(found.of[split])):
            return Labels()
        self.notes.append(
            f"labels come from {Path(split, file.name) if file.parent == self.root / split else file.name}"
        )
        is_whole = len(found.of[split]) == len(keys[split])
        return found if is_whole else read_labels(file, keys, self._trained_folders)  # which names those left out

    def _label_file(self, split: str, is_flat: bool) -> Path | None:
        places = [self.root / split / name for name in LABEL_FILES]
        if is_flat and split.lower() in ("val", WHOLE) and self._labels is None:
            places += [folder / KAGGLE_LABELS for folder in (self.root, *self.root.absolute().parents[:4])]
        return next((place for place in places if place.is_file()), None)

    @cached_property
    def _folders(self) -> list[str]:
        """The class folders of the splits that have no labels file."""
        splits = [split for split in self._known_splits if split not in self._listed.of and not self._is_foreign(split)]
        folders = {name for split in splits for name in self._class_folders(split)}
        if len({name.casefold() for name in folders}) < len(folders):
            twins = sorted(a for a in folders if any(a != b and a.casefold() == b.casefold() for b in folders))
            if not any(set(twins) <= set(self._class_folders(split)) for split in splits):
                raise InputError(f"{self.root}: the splits spell classes differently ({some(twins)}). Rename them.")
        return sorted(folders)

    @cached_property
    def _class_of_label(self) -> dict[str, str]:
        labels, folders = self._listed.spellings.keys(), {folded(name): name for name in self._folders}
        if not folders:
            return {label: self._listed.spelling(label) for label in labels}
        if not (strangers := labels - folders.keys()):
            return {label: folders[label] for label in labels}
        vouched, numbers_for_names = self._class_order == "alphabetical", not any(map(str.isdecimal, folders))
        if numbers_for_names and (counted := folders_of_indices(labels, self._folders, vouched)):
            self.notes.append(f"the labels' numbers are taken to count {counted[1]}")
            return counted[0]
        or_vouch = ", or set class_order: alphabetical if the numbers count the sorted folders"
        raise InputError(
            f"the labels file names classes that have no folder under {self.root}: {some(sorted(strangers))}. "
            f"Use the folders' names ({some(self._folders, 3)}){or_vouch * (are_indices(labels) and not vouched)}."
        )

    @cached_property
    def _classes(self) -> list[str]:
        listed = list(self._class_of_label.values())
        if not self._folders and are_indices(listed):
            return in_order(listed)
        names = sorted(self._folders or listed)
        if names and all(name.isdecimal() for name in names) and self._class_order != "alphabetical":
            if self._class_order == "numeric" and max(map(len, names)) < 7:
                return [str(number) for number in range(max(map(int, names)) + 1)]
            self.numbered_folders = self._class_order is None and names != sorted(names, key=int)
            names.sort(key=int)
        return names

    def classes(self) -> list[str]:
        return self._classes

    def classes_in_fingerprint(self) -> list[str]:
        return self._classes if self._folders else list(map(folded, self._classes))

    def index(self, split: str) -> Index:
        home, numbers = self._home(split), {name: number for number, name in enumerate(self._classes)}
        if (labels := self._listed.of.get(home)) is not None:
            keys = self._checked_keys(home)
            keys = [key for key in keys if home == split or self._listed.split_of[home, key] == split]
            names = [self._class_of_label[labels[key]] for key in keys]
        else:
            keys = self._keys_in_class_folders(split)
            names = [composed(key.partition("/")[0]) for key in keys]
        if self._class_order == "numeric":
            names = [name if name in numbers or not name.isdecimal() else str(int(name)) for name in names]
        if strangers := set(names) - numbers.keys():
            raise InputError(
                f"the folders in {self.root / split} ({some(sorted(strangers))}) are not the training split's classes. "
                f"Sort its images into class folders, or give labels: a CSV of image,label rows.{self._holdout(split)}"
            )
        return Index(keys, np.array([numbers[name] for name in names], np.int64))

    def _holdout(self, split: str) -> str:
        can_hold_out = split.lower() in EVAL_NAMES and any(s.lower() in TRAIN_NAMES for s in self._known_splits)
        return " If it has no labels, set holdout: 10% to evaluate on a part of the training split." * can_hold_out

    def _keys_in_class_folders(self, split: str) -> list[str]:
        keys = self._checked_keys(split)
        loose = [key for key in keys if "/" not in key]
        if keys and len(loose) == len(keys):
            if file := self._label_file(split, is_flat=False):
                raise InputError(
                    f"{file} has no column headed 'label' beside its images' names. Add one, or name the file with "
                    "labels: if another column holds the classes."
                )
            raise InputError(
                f"{self.root / split} holds images but no class folders. Put each class in a folder of its own, "
                f"or give labels: a CSV of image,label rows (Kaggle's {KAGGLE_LABELS} beside it is found by itself)."
                f"{self._holdout(split)}"
            )
        numbered = self._class_order == "numeric" and all(map(str.isdecimal, self._class_folders(split)))
        vouched = self._class_order == "alphabetical" or isinstance(self._class_order, tuple)
        if not vouched and not numbered and not self._is_foreign(split):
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
        return file_digests(self.root / self._home(split), keys)

    def files_of(self, split: str, key: str) -> list[Path]:
        return [self.open(split, key)]

    def open(self, split: str, key: str) -> Path:
        return self.root / self._home(split) / key

    def where(self, split: str, key: str) -> str:
        return str(self.open(split, key))


def _contradicts(split: str, folder: str) -> bool:
    """Whether a split column's value names another split than the folder does. A fold's number names none."""
    names_a_split = any(name in split for name in ("train", "val", "test"))
    return names_a_split and split[:3] != folder[:3]


def _follows_the_folders(labels: dict[str, str]) -> bool:
    """Each folder has one label and each label one folder, so the file says nothing new."""
    pairs = {(key.partition("/")[0], label) for key, label in labels.items()}
    return all("/" in key for key in labels) and len(pairs) == len(dict(pairs)) == len(set(labels.values()))
