"""The tidy results table and the per-image rows, from the store alone."""

from collections.abc import Iterator

import pyarrow as pa

from orchestrator.results.conditions import conditions_of
from orchestrator.store import layout
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.states import DONE, NOT_APPLICABLE, STOPPED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import YIELDED, CellRecord, EvaluationRecord, SweepMap
from tasks.core.errors import InputError, suggest
from tasks.core.values import Columns

_KEYS = {"dataset": "string", "model": "string", "strategy": "string", "seed": "int64", "evaluation": "string"}
_VALUES = {"metric": "string", "value": "double", "n": "int64", "ci_low": "double", "ci_high": "double"}
_NOTES = {
    "skipped": "int64",
    "search_passes": "double",
    "training_seconds": "double",
    "status": "string",
    "note": "string",
}
_ORIGINS = {"training_id": "string", "title": "string", "selected": "bool"}


def _schema(types: dict[str, str]) -> pa.Schema:
    return pa.schema([(name, pa.type_for_alias(kind)) for name, kind in types.items()])


def _split_column(sweep: SweepMap) -> str:
    """A plug-in's setting keeps its name."""
    return "data_split" if "split" in sweep.column_types else "split"


def _yielding(sweep: SweepMap, columns: Columns) -> Columns:
    return {name + YIELDED * (name in sweep.column_types): value for name, value in columns.items()}


def _step_columns(sweep: SweepMap, record: CellRecord, step: EvaluationRecord) -> Columns:
    origins = {"training_id": record.training, "title": step.title, "selected": record.selected}
    own = {"evaluation": step.kind, "step_id": step.id, _split_column(sweep): record.facts.get("split")}
    return record.columns | step.columns | own | _yielding(sweep, origins)


def result_rows(sweep: SweepMap, states: list[CellState]) -> Iterator[Columns]:
    """A row for each metric, and one without a metric for each evaluation that does not apply or was stopped."""
    for state in states:
        cell: Columns = {}
        if state.training:
            cell |= {
                "search_passes": state.training.result["search_passes"],
                "training_seconds": state.training.result["seconds"],
            }
        for step in state.record.evaluations:
            status = state.status_of(step)
            row = cell | _step_columns(sweep, state.record, step) | {"status": status}
            if status == DONE:
                result = state.manifests[step.id or ""].result
                row |= {"skipped": result["skipped"], "note": " ".join(conditions_of(sweep, state, step)) or None}
                yield from ({**row, **metric} for metric in result["metrics"])
            elif status in (NOT_APPLICABLE, STOPPED):
                yield row | {"note": step.not_applicable or state.cause}


def results_table(sweep: SweepMap, states: list[CellState]) -> pa.Table:
    types = _KEYS | {_split_column(sweep): "string"} | _VALUES | sweep.column_types | _NOTES | {"step_id": "string"}
    schema = _schema(types | _yielding(sweep, _ORIGINS))
    return pa.Table.from_pylist(list(result_rows(sweep, states)), schema)


def write_results(store: Store, sweep: SweepMap, states: list[CellState]) -> None:
    store.files.write(layout.results_file(sweep.name), parquet_bytes(results_table(sweep, states)))


def image_rows(store: Store, sweep: SweepMap, states: list[CellState], kind: str | None) -> Iterator[pa.Table]:
    """One table for each finished evaluation of that kind, all with the same columns."""
    kinds = list(dict.fromkeys(step.kind for state in states for step in state.record.evaluations))
    wanted = kinds[0] if kind is None and len(kinds) == 1 else (kind or "").lower().replace("-", "_")
    if wanted not in kinds:
        raise InputError(
            f"{f'the sweep has no evaluation {kind!r}' if kind else 'name an evaluation'}. {suggest(kind, kinds)}"
        )
    done = [(s, e) for s in states for e in s.record.evaluations if e.kind == wanted and e.id and e.id in s.manifests]
    if not done:
        raise InputError(f"no {wanted} evaluation of '{sweep.name}' has finished. See masksweep status.")
    types = _KEYS | {_split_column(sweep): "string", "step_id": "string"} | sweep.column_types
    keys = _schema(types | _yielding(sweep, _ORIGINS))
    for state, step in done:
        rows = store.table(state.manifests[step.id or ""], layout.ROWS)
        values = _step_columns(sweep, state.record, step)
        fields = [field for field in keys if field.name not in rows.column_names]
        constants = [pa.repeat(pa.scalar(values.get(field.name), field.type), len(rows)) for field in fields]
        table = pa.table([*constants, *rows.columns], names=[*(field.name for field in fields), *rows.column_names])
        if "class_name" not in table.column_names:  # a plug-in's own keeps its name
            names = map(sweep.class_names(state.record).get, rows["label"].to_pylist())
            table = table.append_column("class_name", pa.array(names, pa.string()))
        yield table
