"""Reading each image's class, and perhaps its split, from a labels file, and refusing anything ambiguous."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from tasks.core.errors import InputError, some
from tasks.data.classes import are_indices, imagenet_indices
from tasks.data.label_rows import LabelRows, Row, folded

Keys = dict[str, list[str]]
"""The paths of the images under each split's folder, by that folder's name."""
ImageNames = dict[str, tuple[str, str] | None]
"""The (split, key) of the image that each name refers to, or None for a name that fits several."""
_ONE = r"1(\.0*)?|true"
_ZERO_OR_ONE = r"[01](\.0*)?|true|false"
_NO_LABEL = ("", "-1", "n/a", "#n/a", "nan", "null", "-")


@dataclass
class Labels:
    """The labels that were read from one or more labels files. Class names are case-folded, so Dog and dog are one."""

    by_folder: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each image's class, by the split's folder and then by the image's key."""
    split_of: dict[tuple[str, str], str] = field(default_factory=dict)
    """Each image's split, by (split's folder, key), if the file has a split column."""
    spellings: dict[str, Counter[str]] = field(default_factory=dict)
    """For each class, how often each spelling of it occurs."""
    absent: dict[str, str] = field(default_factory=dict)
    """The images that have a row but were not found, each with the file and line that names it."""

    def add(self, other: "Labels") -> None:
        """Merge the labels from another file into these."""
        self.by_folder |= other.by_folder
        self.split_of |= other.split_of
        self.absent |= other.absent
        for name, counts in other.spellings.items():
            self.spellings.setdefault(name, Counter()).update(counts)

    def spelling(self, name: str) -> str:
        """Return the commonest way in which the files spell a class's name."""
        return max(self.spellings[name].items(), key=lambda item: (item[1], item[0]))[0]


def names_of_images(keys_by_split: Keys) -> ImageNames:
    """Map every name by which a labels file may refer to an image to that image's (split, path within the split).

    A name may be written with or without the image's folders and its file ending. A name that fits several images is
    mapped to None.
    """
    names: ImageNames = {}
    for split, keys in keys_by_split.items():
        for key in keys:
            paths = {key, key.rpartition("/")[2], f"{split}/{key}"}
            for name in {folded(form) for path in paths for form in (path, path.rpartition(".")[0])}:
                names[name] = None if name in names else (split, key)
    return names


def _one_hot_reader(path: Path, header: Row, columns: list[int]) -> Callable[[Row], str]:
    """Return a function that reads a row's label from one-hot `columns`, as the header of the column that holds 1."""

    def label(row: Row) -> str:
        hot = [column for column in columns if re.fullmatch(_ONE, row[column])]
        if len(hot) != 1:
            raise InputError(f"{path}:{row.line}: its one-hot columns give this image {len(hot)} classes. Give it one.")
        return header.as_written(hot[0])

    return label


def _label_reader(path: Path, rows: LabelRows, columns: set[int], known: Collection[str]) -> Callable[[Row], str]:
    """Work out which of `columns` holds a labels file's labels, and return a function that reads a row's label.

    If there are several columns, exactly one must consist of ImageNet synset ids or of `known` class names, or else
    together they must be a one-hot encoding. Otherwise this raises `InputError`.
    """
    pattern = "|".join([r"n\d{8}", *(re.escape(folded(name)) for name in known if not name.isdecimal())])
    for candidates in (columns, {column for column in columns if rows.all_match(column, pattern)}):
        if len(candidates) == 1:
            return lambda row: row.as_written(min(candidates))
    if rows.above and len(columns) > 1 and all(rows.all_match(n, _ZERO_OR_ONE) and rows.above[-1][n] for n in columns):
        return _one_hot_reader(path, rows.above[-1], sorted(columns))
    raise InputError(f"{path}:{rows.body[0].line}: cannot tell which column holds the labels. Head one column 'label'.")


def _bare_label(label: str) -> str:
    """Normalise a label: "3.0" and "03" become "3", and an ImageNet synset id loses any bounding boxes after it.

    Kaggle's ImageNet labels have such boxes. Any other label is returned unchanged.
    """
    match = re.fullmatch(r"(n\d{8})(?: \d+ .*)?|0*(\d+)(?:[.,]0*)?", folded(label))
    if match is None:
        return label
    return match[1] or match[2]


def read_labels(path: Path, keys_by_split: Keys, known: Collection[str] = (), optional: bool = False) -> Labels:
    """Read a labels file, and check that it gives one label to every image of each split that it mentions.

    `keys_by_split` lists each split's image paths, and `known` holds the names of the class folders, if there are any.
    Set `optional` for a file that may hold something else, such as captions. The result is then empty unless a column
    has a header such as `label`, and images without a row are no error.
    """
    names = names_of_images(keys_by_split)
    rows = LabelRows.read(path, names)
    label_column = rows.headed_label_column() if rows else None
    if optional and label_column is None:
        return Labels()
    if rows is None:
        example = next((key for keys in keys_by_split.values() for key in keys), "cat.jpg")
        raise InputError(f"{path}: no row names an image of the dataset. Write rows like '{example},LABEL'.")

    split_column = rows.split_column(label_column)
    if label_column is not None:
        columns = {label_column}
    else:
        columns = {column for column in rows.filled_columns() if column != split_column}
        if not columns or rows.has_an_empty_label_column():
            raise InputError(
                f"{path}:{rows.body[0].line}: it gives the images no labels. Fill in a column headed 'label'."
            )
    found = _labels_in_rows(path, rows, names, _label_reader(path, rows, columns, known), split_column)
    if len(columns) > 1 and rows.above and all(rows.all_match(column, _ZERO_OR_ONE) for column in columns):
        # Every one-hot column is a class, even without images, so that it does not shift the other classes' labels.
        headers = [_bare_label(rows.above[-1].as_written(column)) for column in columns]
        found.add(Labels(spellings={folded(name): Counter([name]) for name in headers}))

    for split, labels in found.by_folder.items():
        missing = [key for key in keys_by_split[split] if key not in labels]
        if missing and not optional:
            raise InputError(f"{path} has no row for {some(missing)}. Add rows, or leave the images out with exclude:.")
    splits_here = set(found.split_of.values())
    for row in rows.of_absent_images():
        if split_column is None or row[split_column].strip(".") in splits_here:
            found.absent[row[rows.image_column]] = f"{path}:{row.line}"
    return found


def _labels_in_rows(
    path: Path, rows: LabelRows, names: ImageNames, label_in: Callable[[Row], str], split_column: int | None
) -> Labels:
    """Collect each row's label and split, and raise `InputError` at the first that is missing or contradictory."""
    found = Labels()
    by_letters: dict[str, str] = {}  # each label without its punctuation, to catch "dog." beside "dog"
    for row in rows.body:
        where = f"{path}:{row.line}"
        image = names[row[rows.image_column]]
        if image is None:
            raise InputError(f"{where}: '{row[rows.image_column]}' fits several images. Give its whole path.")
        folder, key = image

        written = _bare_label(label_in(row))
        label = folded(written)
        if label in _NO_LABEL:
            raise InputError(f"{where}: {key} has no label. Add one, or take the image out of the folder.")
        letters = re.sub(r"[ _.,;-]", "", label) if label[0].isalpha() else label
        similar = by_letters.setdefault(letters, label)
        if similar != label:
            raise InputError(f"{where}: '{label}' and '{similar}' look like one class. Spell them alike.")
        if found.by_folder.setdefault(folder, {}).setdefault(key, label) != label:
            raise InputError(f"{where}: {key} is given two different labels. Keep one.")
        found.spellings.setdefault(label, Counter())[written] += 1

        if split_column is not None:
            split = row[split_column].strip(".")
            if not split or found.split_of.setdefault(image, split) != split:
                raise InputError(f"{where}: {key} must be in exactly one split. Correct the split column.")
    return found


def folders_of_indices(labels: Collection[str], folders: list[str], vouched: bool) -> tuple[dict[str, str], str] | None:
    """Work out which class folder each class number in a labels file stands for, or return None if that is unclear.

    The numbers may count through the sorted folders from 0, count through them from 1, or be ImageNet's class indices.
    If several of these readings fit the numbers, they must agree. Returns a map from each number to its folder, and a
    phrase that names the reading.

    `vouched` says that the user has confirmed that the numbers follow the sorted folders. That is required unless the
    folders are ImageNet synset ids and the numbers can count from 0.
    """
    if not are_indices(labels):
        return None
    numbers = set(map(int, labels))
    ways = {}
    if max(numbers) < len(folders):
        ways["the sorted folders from 0"] = dict(enumerate(folders))
    if min(numbers) > 0 and max(numbers) <= len(folders):
        ways["the sorted folders from 1"] = dict(enumerate(folders, 1))
    synsets = {imagenet_indices().get(name, -1): name for name in folders}
    if numbers <= synsets.keys():
        ways["ImageNet's classes"] = synsets
    readings = {how: {label: way[int(label)] for label in labels} for how, way in ways.items()}
    how = next(iter(readings), "")
    if not readings or any(other != readings[how] for other in readings.values()):
        return None
    are_synsets = all(name in imagenet_indices() for name in folders)
    is_usual = are_synsets and list(readings) != ["the sorted folders from 1"]
    return (readings[how], how) if vouched or is_usual else None
