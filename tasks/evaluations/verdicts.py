"""Turns a defence's per-image verdicts into columns of a results table."""

from collections.abc import Sequence

import pyarrow as pa

from tasks.defences.base import Verdict

_TYPES = {
    **dict.fromkeys(("undefended", "defended", "passes"), pa.int64()),
    **dict.fromkeys(("certified", "certified_by_margin", "alert"), pa.bool_()),
    **dict.fromkeys(("one_mask", "failing_pair"), pa.list_(pa.int32())),
}


def verdict_columns(verdicts: Sequence[Verdict], names: Sequence[str]) -> dict[str, pa.Array]:
    """Turn the named attributes of a defence's per-image results into Arrow columns, with nulls where one is absent."""
    return {name: pa.array([getattr(verdict, name, None) for verdict in verdicts], _TYPES[name]) for name in names}
