"""Turns a defence's per-image verdicts into columns of a results table, and those into metrics."""

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa

from tasks.defences.certifier import ALERT, Verdict

_ARROW_TYPES = {int: pa.int64(), bool: pa.bool_(), float: pa.float64(), list: pa.list_(pa.int32())}


def verdict_columns(verdicts: Sequence[Verdict | None], types: dict[str, type]) -> dict[str, pa.Array]:
    """Turn the named attributes of a defence's per-image results into Arrow columns, with nulls where one is absent."""
    return {
        name: pa.array([getattr(verdict, name, None) for verdict in verdicts], _ARROW_TYPES[python_type])
        for name, python_type in types.items()
    }


def verdict_metrics(rows: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the undefended, defended and certified accuracy of each row. A row without the column has no value."""
    metrics = {}
    if "undefended" in rows:
        metrics["undefended_accuracy"] = (rows["undefended"] == rows["label"]).where(rows["undefended"].notna())
    # A detector's rows have the unmasked label and an alert instead of a defended label.
    defended = rows["defended"] if "defended" in rows else rows["undefended"].mask(rows["alert"], ALERT)
    return metrics | {"defended_accuracy": defended == rows["label"], "certified_accuracy": rows["certified"]}
