"""Opening a single Parquet or Arrow file, and finding which of its columns hold the images and the labels."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.errors import InputError, some

_IMAGE_COLUMNS = ("image", "img", "images", "image_bytes", "jpg", "jpeg", "png", "webp")


class ParquetFile:
    """An open Parquet file, which can be read one column or one row group at a time."""

    form = "Parquet"

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)
        self.schema: pa.Schema = self._file.schema_arrow

    def column(self, name: str) -> pa.ChunkedArray:
        return self._file.read([name])[name]

    def groups(self) -> list[tuple[int, int]]:
        """Return the number of rows and of bytes in each row group."""
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]

    def group(self, number: int, column: str) -> pa.ChunkedArray:
        """Read one column of one row group."""
        return self._file.read_row_group(number, [column])[column]


class ArrowFile(ParquetFile):
    """A memory-mapped Arrow file, with the same interface as a Parquet file.

    It counts as a single row group of no size, because any row is as cheap to read as any other.
    """

    form = "Arrow"

    def __init__(self, path: Path) -> None:
        mapped = pa.memory_map(str(path))
        open_ipc = pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
        self._table = open_ipc(mapped).read_all()
        self.schema = self._table.schema

    def column(self, name: str) -> pa.ChunkedArray:
        return self._table[name]

    def groups(self) -> list[tuple[int, int]]:
        return [(len(self._table), 0)]

    def group(self, number: int, column: str) -> pa.ChunkedArray:
        return self._table[column]


def image_bytes(entry: pa.Scalar, file: Path) -> bytes:
    """Return the encoded image in one entry of an image column, which holds either bytes or {bytes, path} records."""
    value = entry.as_py()
    if not isinstance(value, dict):
        return value or b""
    if value["bytes"] is None and value.get("path"):
        raise InputError(
            f"{file} holds the paths of its images ({value['path']}), not the images. Embed them, as the datasets "
            "library's save_to_disk does, or point path: at a folder of the images, with a labels: file."
        )
    return value["bytes"] or b""


def byte_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns that hold bytes, and so could hold encoded images."""

    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    return [field.name for field in schema if holds_bytes(field.type)]


def choose_image_column(path: Path, candidates: list[str]) -> str:
    """Choose the image column among the columns of bytes: the only one, or else the one that is named like an image."""
    called_image = [name for name in candidates if name.lower() == "image"]
    for names in (candidates, called_image, [name for name in candidates if name.lower() in _IMAGE_COLUMNS]):
        if len(names) == 1:
            return names[0]
    raise InputError(f"cannot tell which column of {path} holds the images: {some(candidates)}. Name it 'image'.")


def choose_label_column(path: Path, file: ParquetFile, candidates: list[str]) -> str:
    """Return the name of a Parquet or Arrow file's label column, given the `candidates` that are named like one.

    The first candidate is taken if it is called `label` or `fine_label`, or if all the candidates divide the images
    into the same classes. Otherwise this raises `InputError`.
    """
    if len(candidates) > 1 and candidates[0].lower() not in ("label", "fine_label"):
        columns = [list(map(str, file.column(name).to_pylist())) for name in candidates]
        if {len(set(column)) for column in columns} != {len(set(zip(*columns, strict=True)))}:
            raise InputError(
                f"cannot tell which column of {path} holds the labels: {some(candidates)}. Name it 'label'."
            )
    return candidates[0]
