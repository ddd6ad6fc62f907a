"""A CSV that gives each image's class. Its image column is the one whose cells name files in the folder."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Container
from pathlib import Path

from tasks.core.errors import InputError, some
from tasks.core.text import read_text

_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "synset", "wnid", "predictionstring")
Row = tuple[int, list[str]]


def _tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\u200b", "").split()).casefold()


def _spellings(keys_by_split: dict[str, list[str]]) -> dict[str, tuple[str, str] | None]:
    """Each way to name an image, mapped to (split, key), or to None if it could mean several."""
    names: dict[str, tuple[str, str] | None] = {}
    for split, keys in keys_by_split.items():
        for key in keys:
            paths = {key, key.rpartition("/")[2], f"{split}/{key}"}
            for name in {_tidy(form) for path in paths for form in (path, path.rpartition(".")[0])}:
                names[name] = None if name in names else (split, key)
    return names


def _rows(path: Path, text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [_tidy(cell).replace("\\", "/").removeprefix("./") for cell in row]) for row in reader
        ]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}. Check the quotes on this line.") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _hits(rows: list[Row], names: Container[str]) -> Counter[int]:
    """For each column, how many different images it names."""
    found = {(column, cell) for _, row in rows if len(row) > 1 for column, cell in enumerate(row) if cell in names}
    return Counter(column for column, _ in found)


def _image_column(path: Path, rows: list[Row], tied: list[int]) -> int:
    """Row numbers or labels can pass for the names of files that are called 0.png, 1.png and so on."""
    cells = {column: [row[column] for _, row in rows if len(row) > column] for column in sorted(tied)}
    with_endings = [column for column in cells if re.search(r"\.[a-z]+$", cells[column][-1])]
    headed = [column for column in cells if any(re.match("image|file|path|img", cell) for cell in cells[column][:3])]
    if with_endings:
        return with_endings[0]
    for columns in (tied, headed):
        if len(columns) == 1:
            return columns[0]
    raise InputError(f"{path}:{rows[0][0]}: cannot tell which column names the images. Head one column 'image'.")


def _label_column(path: Path, above: list[Row], body: list[Row], image_column: int) -> int:
    filled = {column for _, cells in body for column, cell in enumerate(cells) if cell} - {image_column}
    for _, cells in reversed(above):
        named = [column for column, cell in enumerate(cells) if re.sub(r"[\W_]", "", cell) in _LABEL_HEADERS]
        if len(named) == 1 and named[0] in filled:
            return named[0]
    if len(filled) != 1:
        raise InputError(f"{path}:{body[0][0]}: cannot tell which column holds the labels. Head one column 'label'.")
    return filled.pop()


def read_labels(path: Path, keys_by_split: dict[str, list[str]]) -> dict[str, dict[str, str]]:
    """The class name, in lower case, of every image in each split that the file speaks of."""
    text, names = read_text(path), _spellings(keys_by_split)
    rows = max(
        (_rows(path, text, separator) for separator in ",;\t| "),
        key=lambda rows: max(_hits(rows, names).values(), default=0),
    )
    if not (hits := _hits(rows, names)):
        example = next((key for keys in keys_by_split.values() for key in keys), "cat.jpg")
        raise InputError(f"{path}: no row names an image of the dataset. Write rows like '{example},LABEL'.")
    image_column = _image_column(path, rows, [column for column in hits if hits[column] == max(hits.values())])
    body = [(line, cells) for line, cells in rows if len(cells) > image_column and cells[image_column] in names]
    label_column = _label_column(path, [row for row in rows if row[0] < body[0][0]], body, image_column)

    found: dict[str, dict[str, str]] = {}
    spelled: dict[str, str] = {}
    for line, cells in body:
        if (image := names[cells[image_column]]) is None:
            raise InputError(f"{path}:{line}: '{cells[image_column]}' fits several images. Give its whole path.")
        label = cells[label_column] if len(cells) > label_column else ""
        if match := re.fullmatch(r"(n\d{8})(?: \d+ .*)?|0*(\d+)(?:[.,]0*)?", label):  # Kaggle's boxes; 3.0 for 3
            label = match[1] or match[2]
        if label in ("", "-1", "n/a", "#n/a", "nan", "null", "-"):
            raise InputError(f"{path}:{line}: {image[1]} has no label. Add one, or take the image out of the folder.")
        if (
            other := spelled.setdefault(re.sub(r"[ _.,;-]", "", label) if label[0].isalpha() else label, label)
        ) != label:
            raise InputError(f"{path}:{line}: '{label}' and '{other}' look like one class. Spell them alike.")
        if found.setdefault(image[0], {}).setdefault(image[1], label) != label:
            raise InputError(f"{path}:{line}: {image[1]} is given two different labels. Keep one.")
    for split, labels in found.items():
        if missing := [key for key in keys_by_split[split] if key not in labels]:
            raise InputError(f"{path} has no row for {some(missing)}. Add rows, or take the images out of the folder.")
    return found
