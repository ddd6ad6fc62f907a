"""Converts Arrow tables to and from the bytes of a Parquet file."""

import pyarrow as pa
import pyarrow.parquet as pq


def parquet_bytes(table: pa.Table) -> bytes:
    """Serialise a table as the content of a Parquet file."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def parquet_table(data: bytes) -> pa.Table:
    """Read a table from the content of a Parquet file."""
    return pq.read_table(pa.BufferReader(data), use_threads=False)
