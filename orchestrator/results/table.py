"""Builds a sweep's results table, with one row per metric, and its tables of per-image rows."""

import json
from collections.abc import Iterator

import pyarrow as pa

from orchestrator.results.conditions import conditions_of
from orchestrator.store import layout
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.states import NOT_APPLICABLE, STOPPED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellRecord, EvaluationRecord, SweepMap
from tasks.core.errors import InputError, suggest
from tasks.core.values import Columns

# The columns that are not settings, with Arrow's names for their types.
_KEYS = {
    "dataset": "string",
    "model": "string",
    "strategy": "string",
    "seed": "int64",
    "evaluation": "string",
    "split": "string",
}
_VALUES = {"metric": "string", "value": "double", "n": "int64", "ci_low": "double", "ci_high": "double"}
_NOTES = {
    "skipped": "int64",
    "search_passes": "double",
    "training_seconds": "double",
    "status": "string",
    "note": "string",
}
_STEP_ID = {"step_id": "string"}
_ORIGINS = {"training_id": "string", "title": "string", "selected": "bool"}


def _schema(types: dict[str, str]) -> pa.Schema:
    return pa.schema([(name, pa.type_for_alias(kind)) for name, kind in types.items()])


def _settings(sweep: SweepMap, cell: CellRecord, step: EvaluationRecord) -> Columns:
    """Return the settings of a cell and one of its evaluations. In a column of text, any other value becomes JSON."""
    settings = cell.columns | step.columns
    for name, value in settings.items():
        if sweep.column_types.get(name) == "string" and not isinstance(value, str | None):
            settings[name] = json.dumps(value)
    return settings


def _step_columns(sweep: SweepMap, cell: CellRecord, step: EvaluationRecord) -> Columns:
    """Return the values in a row of the results table that say which cell and evaluation the row belongs to.

    These include the names and settings of both, and the ids of the evaluation and of the cell's training.
    """
    return {
        **_settings(sweep, cell, step),
        "evaluation": step.kind,
        "step_id": step.id,
        "split": cell.split_of(step),
        "training_id": cell.training,
        "title": step.title,
        "selected": cell.selected,
    }


def result_rows(sweep: SweepMap, states: list[CellState]) -> Iterator[Columns]:
    """Yield the rows of the results table: one for each metric of each finished evaluation.

    An evaluation that does not apply, or whose tuning candidate was stopped, gets one row without a metric.
    """
    for state in states:
        training_cost: Columns = {}
        if state.training:
            training_cost = {
                "search_passes": state.training.result["search_passes"],
                "training_seconds": state.training.result["seconds"],
            }
        for step in state.record.evaluations:
            status = state.status_of(step)
            manifest = state.manifest_of(step)
            row = training_cost | _step_columns(sweep, state.record, step) | {"status": status}
            if status in (NOT_APPLICABLE, STOPPED):
                yield row | {"note": step.not_applicable or state.cause}
            elif manifest:
                row["skipped"] = manifest.result["skipped"]
                row["note"] = " ".join(conditions_of(sweep, state, step)) or None
                for metric in manifest.metrics.values():
                    yield {**row, **metric}


def results_table(sweep: SweepMap, states: list[CellState]) -> pa.Table:
    """Return the results of these cells as a table with one row per metric. docs/store.md lists its columns."""
    schema = _schema(_KEYS | _VALUES | sweep.column_types | _NOTES | _STEP_ID | _ORIGINS)
    return pa.Table.from_pylist(list(result_rows(sweep, states)), schema)


def write_results(store: Store, sweep: SweepMap, states: list[CellState]) -> None:
    """Write a sweep's results table to its results.parquet in the store."""
    store.files.write(layout.results_file(sweep.name), parquet_bytes(results_table(sweep, states)))


def _chosen_kind(states: list[CellState], asked: str | None) -> str:
    """Return the kind of evaluation, such as "certify", that the user named in `asked`, in its standard spelling.

    `asked` may be None if the cells have only one kind. A kind that they do not have raises `InputError`.
    """
    kinds = list(dict.fromkeys(step.kind for state in states for step in state.record.evaluations))
    if asked is None and len(kinds) == 1:
        return kinds[0]
    kind = (asked or "").lower().replace("-", "_")
    if kind not in kinds:
        problem = f"the sweep has no evaluation {asked!r}" if asked else "name an evaluation"
        raise InputError(f"{problem}. {suggest(asked, kinds)}")
    return kind


def image_rows(store: Store, sweep: SweepMap, states: list[CellState], kind: str | None) -> Iterator[pa.Table]:
    """Yield a table of per-image results for each finished evaluation of one kind, all with the same columns."""
    kind = _chosen_kind(states, kind)
    finished = [
        (state.record, step, manifest)
        for state in states
        for step, manifest in state.finished_evaluations()
        if step.kind == kind
    ]
    if not finished:
        raise InputError(f"no {kind} evaluation of '{sweep.name}' has finished. See masksweep status.")
    constants = _schema(_KEYS | _STEP_ID | sweep.column_types | _ORIGINS)
    # Some columns exist only with certain settings, so one table is read for each title to find them all.
    by_title = {step.title: manifest for _, step, manifest in finished}
    own = {field.name: field for manifest in by_title.values() for field in store.table(manifest, layout.ROWS).schema}
    for cell, step, manifest in finished:
        stored = store.table(manifest, layout.ROWS)
        padding = {name: pa.nulls(len(stored), field.type) for name, field in own.items()}
        rows = pa.table(padding | dict(zip(stored.column_names, stored.columns, strict=True)))
        values = _step_columns(sweep, cell, step)
        # An evaluation chooses the names of its own columns, so those take precedence over any that are added here.
        columns = {
            field.name: pa.repeat(pa.scalar(values.get(field.name), field.type), len(rows))
            for field in constants
            if field.name not in rows.column_names
        }
        columns.update(zip(rows.column_names, rows.columns, strict=True))
        class_names = map(sweep.class_names(cell).get, rows["label"].to_pylist())
        columns.setdefault("class_name", pa.array(class_names, pa.string()))
        yield pa.table(columns)
