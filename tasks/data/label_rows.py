"""A labels file as rows, and which of its columns name the image, the label and the split."""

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
from tasks.data.listing import IMAGE_ENDINGS
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES

# The first tier that heads exactly one column decides.
_LABEL_HEADERS = (
    ("label", "labels", "class", "classname", "category", "target", "synset", "wnid", "predictionstring"),
    ("label",),
    ("labelname", "categoryname", "finelabel", "breed", "species", "diagnosis", "dx"),
    ("classid", "classindex", "classidx", "labelid", "labelindex", "labelidx", "categoryid"),
)
_SPLIT_HEADERS = ("split", "subset", "partition")


def spelled(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).replace("\u200b", "").split())


def folded(cell: str) -> str:
    """The same for all ways of typing it."""
    return spelled(unicodedata.normalize("NFKC", cell)).casefold().replace("\\", "/").removeprefix("./")


class Row:
    def __init__(self, line: int, cells: list[str]) -> None:
        self.line, self._written, self.cells = line, cells, [folded(cell) for cell in cells]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def spelled(self, column: int) -> str:
        return spelled(self._written[column]) if column < len(self.cells) else ""


def _csv_rows(path: Path, text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}. Check the quotes on this line.") from error
    return [row for row in rows if any(row.cells)]


def _json_rows(path: Path, text: str) -> list[Row]:
    """The keys become a header on line 0."""
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records[number] = {**json.loads(line.strip() or "{}")}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}:{number}: this line is not a JSON object. Write one on each line.") from error
    keys = list(dict.fromkeys(key for record in records.values() for key in record))

    def cells(record: dict[str, object]) -> list[str]:
        return [str(value) if isinstance(value := record.get(key), str | int | float) else "" for key in keys]

    return [Row(0, keys), *(Row(number, cells(record)) for number, record in records.items() if record)]


def _hits(rows: list[Row], names: Container[str]) -> Counter[int]:
    """For each column, how many different images it names."""
    found = {(n, cell) for row in rows if len(row.cells) > 1 for n, cell in enumerate(row.cells) if cell in names}
    return Counter(column for column, _ in found)


def _image_column(path: Path, rows: list[Row], tied: list[int]) -> int:
    """Row numbers or labels can pass for the names of files that are called 0.png, 1.png and so on."""
    cells = {column: [row[column] for row in rows if len(row.cells) > column] for column in sorted(tied)}
    with_endings = [column for column in cells if re.search(r"\.[a-z]+$", cells[column][-1])]
    headed = [column for column in cells if any(re.match("image|file|path|img", cell) for cell in cells[column][:3])]
    if with_endings:
        exactly = [column for column in with_endings if {"image", "file_name", "filename"} & set(cells[column][:3])]
        return (exactly or with_endings)[0]
    for columns in (tied, headed):
        if len(columns) == 1:
            return columns[0]
    raise InputError(f"{path}:{rows[0].line}: cannot tell which column names the images. Head one column 'image'.")


@dataclass(frozen=True)
class LabelRows:
    above: list[Row]
    """Those before the first that names an image: a header, and perhaps a title."""
    body: list[Row]
    image_column: int
    others: list[Row]
    """All that name no image: those above, remarks, and the rows of images that are not there."""

    @classmethod
    def read(cls, path: Path, names: Container[str]) -> "LabelRows | None":
        """The image column is the one whose cells are `names`. None if no row has any."""
        text = read_text(path)
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            rows = _json_rows(path, text)
        else:
            readings = (_csv_rows(path, text, separator) for separator in ",;\t| ")
            rows = max(readings, key=lambda rows: max(_hits(rows, names).values(), default=0))
        if not (hits := _hits(rows, names)):
            return None
        column = _image_column(path, rows, [column for column in hits if hits[column] == max(hits.values())])
        body = [row for row in rows if row[column] in names]
        above = [row for row in rows if row.line < body[0].line]
        if len(above) != 1 or len(above[0].cells) != len(body[0].cells):  # numpy.savetxt puts a # before its header
            above = [row for row in above if not row[0].startswith("#")]
        return cls(above, body, column, [row for row in rows if row[column] not in names])

    def of_absent_images(self) -> list[Row]:
        """The rows that look like the body's, but whose image is none of those that were found."""
        column, first = self.image_column, self.body[0]
        rows = [row for row in self.others if row[column] and not row[0].startswith("#")]
        if all(row[column].endswith(IMAGE_ENDINGS) for row in self.body):
            return [row for row in rows if row[column].endswith(IMAGE_ENDINGS)]
        # Without endings, a name has the form of the others, such as img_#, or its row has one of their labels.
        forms = {re.sub(r"\d+", "#", row[column]) for row in self.body}
        values = {(n, cell) for row in self.body for n, cell in enumerate(row.cells) if cell and n != column}
        return [
            row
            for row in rows
            if len(row.cells) == len(first.cells)
            and (row.line > first.line or row is not self.others[0])
            and (re.sub(r"\d+", "#", row[column]) in forms or values.intersection(enumerate(row.cells)))
        ]

    def filled(self) -> set[int]:
        return {column for row in self.body for column, cell in enumerate(row.cells) if cell} - {self.image_column}

    def _headed(self, headers: Container[str]) -> int | None:
        for row in reversed(self.above):
            named = [column for column, cell in enumerate(row.cells) if re.sub(r"[\W_]", "", cell) in headers]
            if len(named) == 1 and named[0] in self.filled():
                return named[0]
        return None

    def all_match(self, column: int, pattern: str) -> bool:
        return all(re.fullmatch(pattern, row[column]) for row in self.body)

    def headed_label_column(self) -> int | None:
        """None among one-hot columns, where a class may be called 'target'."""
        columns = self.filled()
        one_hot = ["0"] * (len(columns) - 1) + ["1"]
        if len(columns) > 2 and all(sorted(row[column] for column in columns) == one_hot for row in self.body):
            return None
        return next((column for headers in _LABEL_HEADERS if (column := self._headed(headers)) is not None), None)

    def has_an_empty_label_column(self) -> bool:
        header = self.above[-1].cells if self.above else []
        headed = {column for column, cell in enumerate(header) if cell in _LABEL_HEADERS[0]}
        return len(header) == len(self.body[0].cells) and bool(headed) and not headed & self.filled()

    def split_column(self, label_column: int | None) -> int | None:
        """By its header, or else by holding nothing but splits' names."""
        if (headed := self._headed(_SPLIT_HEADERS)) is not None:
            return headed
        others, names = self.filled() - {label_column}, "|".join((*TRAIN_NAMES, *EVAL_NAMES))
        return next((column for column in sorted(others) if self.all_match(column, names)), None)
