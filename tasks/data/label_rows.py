"""Parsing a labels file (CSV or JSON Lines) into rows, and finding which columns hold the image, label and split."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from tasks.core.errors import InputError
from tasks.core.text import read_text
from tasks.data.file_listing import IMAGE_ENDINGS
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES

# Headers that mark the label column, in tiers from the most usual. The first tier to match exactly one column decides.
_LABEL_HEADERS = (
    ("label", "labels", "class", "classname", "category", "target", "synset", "wnid", "predictionstring"),
    ("label",),
    ("labelname", "categoryname", "finelabel", "breed", "species", "diagnosis", "dx"),
    ("classid", "classindex", "classidx", "labelid", "labelindex", "labelidx", "categoryid"),
)
_SPLIT_HEADERS = ("split", "subset", "partition")


def tidied(text: str) -> str:
    """Return a field's text with its white space and accents normalised, but with its letter case kept."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def folded(text: str) -> str:
    """Return a field's text in a form for comparison, which ignores letter case, spacing and the kind of slash."""
    return tidied(unicodedata.normalize("NFKC", text)).casefold().replace("\\", "/").removeprefix("./")


class Row:
    """One row of a labels file. Indexing gives a field normalised for comparison, or "" beyond the end of the row."""

    def __init__(self, line: int, fields: list[str]) -> None:
        self.line = line
        self.fields = [folded(text) for text in fields]
        self._written = fields

    def __getitem__(self, column: int) -> str:
        return self.fields[column] if column < len(self.fields) else ""

    def as_written(self, column: int) -> str:
        """Return a field with the letter case that it has in the file."""
        return tidied(self._written[column]) if column < len(self.fields) else ""


def _csv_rows(path: Path, text: str, separator: str) -> list[Row]:
    """Parse a labels file's text with one separator, and return the rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, fields) for fields in reader]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}. Check the quotes on this line.") from error
    return [row for row in rows if any(row.fields)]


def _json_rows(path: Path, text: str) -> list[Row]:
    """Parse a JSON Lines file into rows, with a header row of the objects' keys as line 0."""
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records[number] = {**json.loads(line.strip() or "{}")}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}:{number}: this line is not a JSON object. Write one on each line.") from error
    keys = list(dict.fromkeys(key for record in records.values() for key in record))

    def fields(record: dict[str, object]) -> list[str]:
        return [str(value) if isinstance(value, str | int | float) else "" for value in map(record.get, keys)]

    return [Row(0, keys), *(Row(number, fields(record)) for number, record in records.items() if record)]


def _images_per_column(rows: list[Row], names: Container[str]) -> Counter[int]:
    """Count, for each column, how many different image names from `names` appear in it."""
    found = {
        (column, text) for row in rows if len(row.fields) > 1 for column, text in enumerate(row.fields) if text in names
    }
    return Counter(column for column, _ in found)


def _image_column(path: Path, rows: list[Row], tied: list[int]) -> int:
    """Return the column of a labels file that holds the images' names, choosing among the `tied` columns.

    Those columns all match the same number of images. That happens when the files are called 0.png, 1.png and so on,
    because row numbers and labels then look like names. A column whose values have file endings is preferred, and then
    one with a header such as `image` or `path`. Raises `InputError` if neither settles it.
    """
    texts = {column: [row[column] for row in rows if len(row.fields) > column] for column in sorted(tied)}
    with_endings = [column for column in texts if re.search(r"\.[a-z]+$", texts[column][-1])]
    headed = [column for column in texts if any(re.match("image|file|path|img", text) for text in texts[column][:3])]
    if with_endings:
        exactly = [column for column in with_endings if {"image", "file_name", "filename"} & set(texts[column][:3])]
        return (exactly or with_endings)[0]
    for columns in (tied, headed):
        if len(columns) == 1:
            return columns[0]
    raise InputError(f"{path}:{rows[0].line}: cannot tell which column names the images. Head one column 'image'.")


@dataclass(frozen=True)
class LabelRows:
    """The rows of a labels file, divided into those that name an image of the data set and those that do not."""

    above: list[Row]
    """The rows before the first that names an image: a header, and perhaps a title."""
    body: list[Row]
    """The rows that name an image."""
    image_column: int
    others: list[Row]
    """All the rows that name no image: those above, comments, and rows for images that were not found."""

    @classmethod
    def read(cls, path: Path, names: Container[str]) -> "LabelRows | None":
        """Parse a labels file, or return None if none of its rows names one of the images in `names`.

        The field separator and the column of image names are detected, by taking those that match the most `names`.
        """
        text = read_text(path)
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            rows = _json_rows(path, text)
        else:
            readings = (_csv_rows(path, text, separator) for separator in ",;\t| ")
            rows = max(readings, key=lambda rows: max(_images_per_column(rows, names).values(), default=0))
        counts = _images_per_column(rows, names)
        if not counts:
            return None
        column = _image_column(path, rows, [column for column in counts if counts[column] == max(counts.values())])
        body = [row for row in rows if row[column] in names]
        above = [row for row in rows if row.line < body[0].line]
        # Rows that start with # are comments, except for a single header such as numpy.savetxt writes.
        if len(above) != 1 or len(above[0].fields) != len(body[0].fields):
            above = [row for row in above if not row[0].startswith("#")]
        return cls(above, body, column, [row for row in rows if row[column] not in names])

    def of_absent_images(self) -> list[Row]:
        """Return the rows that look like rows of data, but name an image that was not found on disk."""
        column = self.image_column
        rows = [row for row in self.others if row[column] and not row[0].startswith("#")]
        if all(row[column].endswith(IMAGE_ENDINGS) for row in self.body):
            return [row for row in rows if row[column].endswith(IMAGE_ENDINGS)]

        # The names have no endings. So a row counts if its name has the form of the others, such as img_#, or if it
        # shares a value, such as a label, with one of them.
        forms = {re.sub(r"\d+", "#", row[column]) for row in self.body}
        values = {(n, text) for row in self.body for n, text in enumerate(row.fields) if text and n != column}
        first = self.body[0]

        def looks_like_data(row: Row) -> bool:
            is_header = row is self.others[0] and row.line <= first.line
            if is_header or len(row.fields) != len(first.fields):
                return False
            return re.sub(r"\d+", "#", row[column]) in forms or not values.isdisjoint(enumerate(row.fields))

        return list(filter(looks_like_data, rows))

    def filled_columns(self) -> set[int]:
        """Return the columns, other than the image column, that have a value for at least one image."""
        return {column for row in self.body for column, text in enumerate(row.fields) if text} - {self.image_column}

    def _column_headed(self, headers: Container[str]) -> int | None:
        """Return the column whose header is one of `headers`, or None unless exactly one matches and it has values."""
        for row in reversed(self.above):
            named = [column for column, text in enumerate(row.fields) if re.sub(r"[\W_]", "", text) in headers]
            if len(named) == 1 and named[0] in self.filled_columns():
                return named[0]
        return None

    def all_match(self, column: int, pattern: str) -> bool:
        """Return whether a column's value matches a regular expression in the row of every image."""
        return all(re.fullmatch(pattern, row[column]) for row in self.body)

    def headed_label_column(self) -> int | None:
        """Return the column whose header marks it as the labels, such as `label` or `class`, or None.

        A file with one-hot labels gives None, because its headers are class names, and a class may be called "target".
        """
        columns = self.filled_columns()
        one_hot = ["0"] * (len(columns) - 1) + ["1"]
        if len(columns) > 2 and all(sorted(row[column] for column in columns) == one_hot for row in self.body):
            return None
        for headers in _LABEL_HEADERS:
            column = self._column_headed(headers)
            if column is not None:
                return column
        return None

    def has_an_empty_label_column(self) -> bool:
        """Return whether the header names a label column in which no image has a value."""
        header = self.above[-1].fields if self.above else []
        headed = {column for column, text in enumerate(header) if text in _LABEL_HEADERS[0]}
        return len(header) == len(self.body[0].fields) and bool(headed) and not headed & self.filled_columns()

    def split_column(self, label_column: int | None) -> int | None:
        """Return the column that gives each image's split, known by its header or by holding only splits' names."""
        headed = self._column_headed(_SPLIT_HEADERS)
        if headed is not None:
            return headed
        split_names = "|".join((*TRAIN_NAMES, *EVAL_NAMES))
        others = sorted(self.filled_columns() - {label_column})
        return next((column for column in others if self.all_match(column, split_names)), None)
