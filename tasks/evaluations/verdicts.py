"""Turns a defence's per-image verdicts into columns of a results table."""

from collections.abc import Sequence

import pyarrow as pa

from tasks.defences.certifier import Verdict

_ARROW_TYPES = {int: pa.int64(), bool: pa.bool_(), float: pa.float64(), list: pa.list_(pa.int32())}


def verdict_columns(verdicts: Sequence[Verdict], types: dict[str, type]) -> dict[str, pa.Array]:
    """Turn the named attributes of a defence's per-image results into Arrow columns, with nulls where one is absent."""
    return {
        name: pa.array([getattr(verdict, name, None) for verdict in verdicts], _ARROW_TYPES[python_type])
        for name, python_type in types.items()
    }
