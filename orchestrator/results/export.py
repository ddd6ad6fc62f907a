"""Per-image rows as a Parquet or CSV file."""

import itertools
import json
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from tasks.core.errors import InputError

KEY_COLUMNS = 5  # dataset, model, strategy, seed and evaluation


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if re.match(r"\s*[=+@-]|[\t\r]", text) else text


def _for_csv(table: pa.Table) -> pa.Table:
    for number, field in enumerate(table.schema):
        if pa.types.is_string(field.type) or pa.types.is_list(field.type):
            convert = spreadsheet_text if pa.types.is_string(field.type) else json.dumps
            texts = [None if value is None else convert(value) for value in table[number].to_pylist()]
            table = table.set_column(number, field.name, pa.array(texts, pa.string()))
    return table


def _is_an_export(path: Path, columns: list[str]) -> bool:
    """Whether a file begins and ends with the same columns as these rows. One that a user has added to does not."""
    try:
        found = (csv.open_csv(path).schema if path.suffix.lower() == ".csv" else pq.read_schema(path)).names
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return False
    return found[:KEY_COLUMNS] == columns[:KEY_COLUMNS] and found[-1] == columns[-1]


def export_rows(tables: Iterator[pa.Table], path: Path) -> int:
    """Write Parquet or CSV by the file's ending, one evaluation in memory at a time. Returns the row count."""

    if (ending := path.suffix.lower()) not in (".parquet", ".csv"):
        raise InputError(f"cannot tell the format of {path}. End its name in .parquet or .csv.")
    first = next(tables)
    partial, writer, rows = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial"), None, 0
    try:
        if path.is_file() and path.stat().st_size and not _is_an_export(path, first.column_names):
            raise InputError(
                f"{path} exists, and is not a file of rows as export writes them. Move or delete it, or choose "
                "another name with -o."
            )
        tables = itertools.chain([first], tables)
        path.parent.mkdir(parents=True, exist_ok=True)
        for table in map(_for_csv, tables) if ending == ".csv" else tables:
            writer = writer or (csv.CSVWriter if ending == ".csv" else pq.ParquetWriter)(str(partial), table.schema)
            writer.write_table(table)
            rows += len(table)
        if writer:
            writer.close()
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        if partial.exists():
            partial.unlink()
    return rows
