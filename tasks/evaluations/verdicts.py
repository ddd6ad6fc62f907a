"""A defence's verdicts as rows."""

from collections.abc import Sequence

import pyarrow as pa

from tasks.defences.base import Verdict

_TYPES = {
    **dict.fromkeys(("undefended", "defended", "passes"), pa.int64()),
    **dict.fromkeys(("certified", "certified_by_margin", "alert"), pa.bool_()),
    **dict.fromkeys(("one_mask", "failing_pair"), pa.list_(pa.int32())),
}


def verdict_columns(verdicts: Sequence[Verdict], names: Sequence[str]) -> dict[str, pa.Array]:
    """Null where a defence has no such thing."""
    return {name: pa.array([getattr(verdict, name, None) for verdict in verdicts], _TYPES[name]) for name in names}
