"""Each image's class, and perhaps its split, from a labels file."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from tasks.core.errors import InputError, some
from tasks.data.classes import are_indices, imagenet_indices
from tasks.data.label_rows import LabelRows, Row, folded

Keys = dict[str, list[str]]
"""The images under each split's folder."""
_ONE, _ZERO_OR_ONE = r"1(\.0*)?|true", r"[01](\.0*)?|true|false"


@dataclass
class Labels:
    """Its classes are `folded`, so that Dog and dog are one."""

    of: dict[str, dict[str, str]] = field(default_factory=dict)
    """By split's folder and image."""
    split_of: dict[tuple[str, str], str] = field(default_factory=dict)
    """By the same two, if the file has a column of splits."""
    spellings: dict[str, Counter[str]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    """The images that have a row but were not found, each with the file and line that names it."""

    def add(self, other: "Labels") -> None:
        self.of |= other.of
        self.split_of |= other.split_of
        self.absent |= other.absent
        for name, counts in other.spellings.items():
            self.spellings.setdefault(name, Counter()).update(counts)

    def spelling(self, name: str) -> str:
        """The commonest."""
        return max(self.spellings[name].items(), key=lambda item: (item[1], item[0]))[0]


def names_of_images(keys_by_split: Keys) -> dict[str, tuple[str, str] | None]:
    """Each way to name an image, mapped to (split, key), or to None if it could mean several."""
    names: dict[str, tuple[str, str] | None] = {}
    for split, keys in keys_by_split.items():
        for key in keys:
            paths = {key, key.rpartition("/")[2], f"{split}/{key}"}
            for name in {folded(form) for path in paths for form in (path, path.rpartition(".")[0])}:
                names[name] = None if name in names else (split, key)
    return names


def _one_hot(path: Path, header: Row, columns: list[int]) -> Callable[[Row], str]:
    def label(row: Row) -> str:
        if len(hot := [column for column in columns if re.fullmatch(_ONE, row[column])]) != 1:
            raise InputError(f"{path}:{row.line}: its one-hot columns give this image {len(hot)} classes. Give it one.")
        return header.spelled(hot[0])

    return label


def _label_reader(path: Path, rows: LabelRows, columns: set[int], known: Collection[str]) -> Callable[[Row], str]:
    """For a file with no label header: the one column that is left, the one that holds classes, or one-hot columns."""
    pattern = "|".join([r"n\d{8}", *(re.escape(folded(name)) for name in known if not name.isdecimal())])
    for candidates in (columns, {column for column in columns if rows.all_match(column, pattern)}):
        if len(candidates) == 1:
            return lambda row: row.spelled(min(candidates))
    if rows.above and len(columns) > 1 and all(rows.all_match(n, _ZERO_OR_ONE) and rows.above[-1][n] for n in columns):
        return _one_hot(path, rows.above[-1], sorted(columns))
    raise InputError(f"{path}:{rows.body[0].line}: cannot tell which column holds the labels. Head one column 'label'.")


def _plain(label: str) -> str:
    """Without Kaggle's boxes, and 3 for 3.0."""
    match = re.fullmatch(r"(n\d{8})(?: \d+ .*)?|0*(\d+)(?:[.,]0*)?", folded(label))
    return match[1] or match[2] if match else label


def read_labels(path: Path, keys_by_split: Keys, known: Collection[str] = (), optional: bool = False) -> Labels:
    """Of every image in each split that the file speaks of. `known` is the class folders' names, if there are any.

    An `optional` file may be about something else, such as captions. It counts only if it has a label header, and
    may leave images out.
    """
    names, found = names_of_images(keys_by_split), Labels()
    rows = LabelRows.read(path, names)
    headed = rows.headed_label_column() if rows else None
    if optional and headed is None:
        return found
    if rows is None:
        example = next((key for keys in keys_by_split.values() for key in keys), "cat.jpg")
        raise InputError(f"{path}: no row names an image of the dataset. Write rows like '{example},LABEL'.")
    split_column = rows.split_column(headed)
    if headed is None and (rows.filled() <= {split_column} or rows.has_an_empty_label_column()):
        raise InputError(f"{path}:{rows.body[0].line}: it gives the images no labels. Fill in a column headed 'label'.")
    columns = {column for column in rows.filled() if column != split_column} if headed is None else {headed}
    label_in, alike = _label_reader(path, rows, columns, known), dict[str, str]()
    if len(columns) > 1 and rows.above and all(rows.all_match(column, _ZERO_OR_ONE) for column in columns):
        heads = [_plain(rows.above[-1].spelled(column)) for column in columns]
        found.spellings = {folded(name): Counter([name]) for name in heads}  # a class without images shifts no other
    for row in rows.body:
        where = f"{path}:{row.line}"
        if (image := names[row[rows.image_column]]) is None:
            raise InputError(f"{where}: '{row[rows.image_column]}' fits several images. Give its whole path.")
        label = folded(written := _plain(label_in(row)))
        if label in ("", "-1", "n/a", "#n/a", "nan", "null", "-"):
            raise InputError(f"{where}: {image[1]} has no label. Add one, or take the image out of the folder.")
        if (other := alike.setdefault(re.sub(r"[ _.,;-]", "", label) if label[0].isalpha() else label, label)) != label:
            raise InputError(f"{where}: '{label}' and '{other}' look like one class. Spell them alike.")
        if found.of.setdefault(image[0], {}).setdefault(image[1], label) != label:
            raise InputError(f"{where}: {image[1]} is given two different labels. Keep one.")
        found.spellings.setdefault(label, Counter())[written] += 1
        split = "" if split_column is None else row[split_column].strip(".")
        if split_column is not None and found.split_of.setdefault(image, split) != (split or None):
            raise InputError(f"{where}: {image[1]} must be in exactly one split. Correct the split column.")
    for split, labels in found.of.items():
        if not optional and (missing := [key for key in keys_by_split[split] if key not in labels]):
            raise InputError(f"{path} has no row for {some(missing)}. Add rows, or leave the images out with exclude:.")
    splits_here = set(found.split_of.values())
    for row in rows.of_absent_images():
        if split_column is None or row[split_column].strip(".") in splits_here:
            found.absent[row[rows.image_column]] = f"{path}:{row.line}"
    return found


def folders_of_indices(labels: Collection[str], folders: list[str], vouched: bool) -> tuple[dict[str, str], str] | None:
    """For a file that numbers the classes which the folders name: each number's folder, and how they were counted.

    None unless exactly one way of counting fits. That the numbers follow the sorted folders must be `vouched` for,
    except for synsets from 0. From 1 they may be the ImageNet devkit's, which are in another order.
    """
    if not are_indices(labels):
        return None
    numbers, count = set(map(int, labels)), len(folders)
    ways = {}
    if max(numbers) < count:
        ways["the sorted folders from 0"] = dict(enumerate(folders))
    if min(numbers) > 0 and max(numbers) <= count:
        ways["the sorted folders from 1"] = dict(enumerate(folders, 1))
    if numbers <= (synsets := {imagenet_indices().get(name, -1): name for name in folders}).keys():
        ways["ImageNet's classes"] = synsets
    readings = {how: {label: way[int(label)] for label in labels} for how, way in ways.items()}
    how = next(iter(readings), "")
    if not readings or any(other != readings[how] for other in readings.values()):
        return None
    usual = all(name in imagenet_indices() for name in folders) and list(readings) != ["the sorted folders from 1"]
    return (readings[how], how) if vouched or usual else None
