"""Writes per-image results to a Parquet or CSV file, for `masksweep export`."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from tasks.core.atomic_files import replacing
from tasks.core.errors import InputError

KEY_COLUMNS = 5  # dataset, model, strategy, seed and evaluation


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if re.match(r"\s*[=+@-]|[\t\r]", text) else text


def _for_csv(table: pa.Table) -> pa.Table:
    """Prepare a table for CSV: lists become JSON, and text is made safe to open in a spreadsheet."""
    for number, field in enumerate(table.schema):
        if pa.types.is_string(field.type) or pa.types.is_list(field.type):
            convert = spreadsheet_text if pa.types.is_string(field.type) else json.dumps
            texts = [None if value is None else convert(value) for value in table[number].to_pylist()]
            table = table.set_column(number, field.name, pa.array(texts, pa.string()))
    return table


def _is_an_export(path: Path, columns: list[str]) -> bool:
    """Return whether a file looks like an earlier export, and so may be overwritten.

    `columns` are the column names of the new export. The file must have the same first five columns and the same last
    one, which protects a file to which the user has appended a column.
    """
    try:
        schema = csv.open_csv(path).schema if path.suffix.lower() == ".csv" else pq.read_schema(path)
        found = schema.names
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return False
    return found[:KEY_COLUMNS] == columns[:KEY_COLUMNS] and found[-1] == columns[-1]


def export_rows(tables: Iterator[pa.Table], path: Path) -> int:
    """Write tables of per-image rows to one Parquet or CSV file, by its extension, and return the number of rows.

    Only one table is in memory at a time. An existing file is replaced only if it is empty or an earlier export.
    """
    extension = path.suffix.lower()
    if extension not in (".parquet", ".csv"):
        raise InputError(f"cannot tell the format of {path}. End its name in .parquet or .csv.")
    writer_class = pq.ParquetWriter
    if extension == ".csv":
        writer_class = csv.CSVWriter
        tables = map(_for_csv, tables)
    first = next(tables)
    rows = 0
    try:
        if path.is_file() and path.stat().st_size and not _is_an_export(path, first.column_names):
            raise InputError(
                f"{path} exists, and is not an earlier output of this command. Move or delete it, or choose "
                "another name with -o."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, writer_class(str(temporary), first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                rows += len(table)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}. Choose another place.") from error
    return rows
