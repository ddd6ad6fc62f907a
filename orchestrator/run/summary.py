"""Prints the end of a run: tables of the results, notes on them, the failures, and what to do next."""

import itertools
import os
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from orchestrator.console.redaction import redact
from orchestrator.console.terminal import Terminal, count
from orchestrator.results.conditions import drawbacks_of, skipped_images
from orchestrator.store import layout
from orchestrator.store.states import FAILED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from orchestrator.sweep.document import Document
from orchestrator.tuning.summary import StudySummary, study_summaries
from tasks.core.errors import some
from tasks.evaluations.declarations import PERCENT, Declarations, Metric

MOST_ROWS = 24  # of results, over all tables. A sweep with more gets a digest instead
MOST_LINES = 12  # of a digest, of studies, of notes and of failures


def show_results(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """Print a sweep's tuning outcome, its results, the caveats that they should be read with, and its failures."""
    studies = study_summaries(sweep, states)
    if studies:
        _show_studies(terminal, studies)
    tested = [state for state in states if not state.record.candidate and not state.record.pending]
    if sum(len(state.record.evaluations) for state in tested) > MOST_ROWS:
        _show_digest(terminal, sweep, tested)
    else:
        _show_every_result(terminal, sweep, tested)
    _show_conditions(terminal, sweep, states)

    failed = [state for state in states if state.status == FAILED]
    for state in failed[:MOST_LINES]:
        terminal.error(f"{state.record.label} failed: {state.cause}")
    if len(failed) > MOST_LINES:
        terminal.error(f"{count(len(failed) - MOST_LINES, 'more cell')} failed. masksweep status gives the causes.")
    for study in studies:
        if study.failure:
            terminal.error(study.failure)


def show_next(
    terminal: Terminal,
    document: Document,
    store: Store,
    sweep: SweepMap,
    states: list[CellState],
    interrupted: bool,
    unsaved: list[str],
) -> None:
    """Print where the results are, and the command to run next. `unsaved` names the cells that lost recent work."""
    terminal.say(f"\nResults: {store}/{layout.results_file(document.name)}")
    if all(state.is_over for state in states):
        terminal.say(f"Next: {_command('report', document, store)}")
        terminal.say(f"  or: {_command('ui', document, store)}")
        return
    if interrupted and unsaved:
        action = f"Stopped. The work since the last checkpoint is lost for {some(unsaved)}. To resume"
    elif interrupted:
        action = "Stopped, with the work so far saved. To resume"
    elif any(study.failure for study in study_summaries(sweep, states)):
        terminal.say(f"The report shows every candidate. Next: {_command('report', document, store)}")
        return
    else:
        action = "To retry what failed"
    terminal.say(f"{action}, run the same command again. Next: {_command('status', document, store)}")


def _command(verb: str, document: Document, store: Store) -> str:
    """Return a masksweep command for this sweep and store, quoted so that the user can paste it into a shell."""
    path = Path(document.filename)
    words = ["masksweep", verb, document.filename if path.is_file() else path.stem]
    words += [override for override in document.overrides if override.startswith("name=")]
    if store.files.location != os.path.abspath("results"):
        words += ["--store", redact(store.files.location)]
    return shlex.join(words)


def _number(value: float, metric: Metric) -> str:
    return f"{value:6.1%}" if metric.unit == PERCENT else f"{value:.4g} {metric.unit}".strip()


def _short_table(terminal: Terminal, header: list[str], rows: list[list[str]], noun: str) -> None:
    terminal.say()
    terminal.table(header, rows[:MOST_LINES])
    if len(rows) > MOST_LINES:
        terminal.say(f"... and {count(len(rows) - MOST_LINES, f'more {noun}')} in the report")


def _show_studies(terminal: Terminal, studies: list[StudySummary]) -> None:
    rows = []
    for study in studies:
        score = study.score(study.winner) if study.winner else None
        outcome = ["none", ""]
        if study.winner and score is not None:
            outcome = [study.settings(study.winner), _number(score, study.metric)]
        counts = [str(len(study.candidates)), str(study.stopped), study.epochs_spent]
        rows.append([study.record.label, f"{study.scored_by}, {study.metric.short_label}", *outcome, *counts])
    header = ["study", "scored by", "winner", "holdout score", "candidates", "stopped", "epochs"]
    _short_table(terminal, header, rows, "row")


class _Row(NamedTuple):
    cell: str
    evaluation: str
    values: dict[str, str]


def _show_every_result(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """Print a table for each kind of evaluation, with a row for each cell and a column for each metric.

    Rows whose numbers have a special meaning get a table of their own, under a line that says so.
    """
    tables: dict[tuple[str, str], list[_Row]] = {}
    shows_split = sweep.studies or any(state.record.facts.get("split") == "holdout" for state in states)
    for state in states:
        for step in state.record.evaluations:
            values = _values_in_words(state, step, sweep.declarations[step.kind])
            if shows_split:
                values["split"] = state.record.split_of(step) or ""
            key = step.kind, step.row.meaning if step.row else ""
            tables.setdefault(key, []).append(_Row(state.record.label, step.shown, values))
    for (_, meaning), rows in tables.items():
        fullest_first = sorted(rows, key=lambda row: -len(row.values))
        columns = list(dict.fromkeys(name for row in fullest_first for name in row.values))
        columns.sort(key=lambda name: (name == "", name in ("images", "split")))  # the metrics first, the status last
        terminal.say()
        if meaning:
            terminal.say(f"Counting a {meaning}:")
        terminal.table(
            ["cell", "evaluation", *columns],
            [[row.cell, row.evaluation, *(row.values.get(name, "") for name in columns)] for row in rows],
        )


def _values_in_words(state: CellState, step: EvaluationRecord, declared: Declarations) -> dict[str, str]:
    """Return an evaluation's entries for the results table: each metric and the image count, as text by column heading.

    For an unfinished evaluation, the only entry is its status, under the key "".
    """
    manifest = state.manifest_of(step)
    if manifest is None:
        return {"": state.status_of(step)}
    values = {}
    for name, measured in manifest.metrics.items():
        metric = declared.metric(name)
        if measured["value"] or not metric.is_exception:
            values[metric.short_label] = _number(measured["value"], metric)
    values["images"] = str(max((measured["n"] for measured in manifest.metrics.values()), default=0))
    return values


def _show_digest(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """Print, for each data set and evaluation, the lowest and the highest value of its main metric over the cells."""
    found: dict[tuple[str, str, Metric], list[tuple[float, str]]] = {}
    for state in states:
        for step in state.record.evaluations:
            dataset = state.record.names["dataset"]
            if state.record.split_of(step) == "holdout":
                dataset += " (holdout)"
            manifest = state.manifest_of(step)
            if manifest is None:
                continue
            declared = sweep.declarations[step.kind]
            values = {name: measured["value"] for name, measured in manifest.metrics.items()}
            for name in declared.in_order(values)[:1]:
                cell = state.record.label + _drawbacks(values, declared, name)
                found.setdefault((dataset, step.shown, declared.metric(name)), []).append((values[name], cell))
    rows = []
    for (dataset, evaluation, metric), results in found.items():
        lowest, _ = min(results)
        highest, cell = max(results)
        rows.append([dataset, evaluation, metric.label, _number(lowest, metric), _number(highest, metric), cell])
    if rows:
        header = ["dataset", "evaluation", "metric", "lowest", "highest", "highest in"]
        _short_table(terminal, header, rows, "evaluation")
    totals = Counter(state.status for state in states)
    terminal.say(f"{count(len(states), 'cell')}: {', '.join(f'{n:,} {status}' for status, n in totals.items())}.")


def _drawbacks(values: dict[str, float], declared: Declarations, headline: str) -> str:
    """Return text to print after the main metric `headline`, with the metrics that show a defence's downside.

    A detector's alert rate is one such metric. The text is empty if the evaluation has none.
    """
    metrics = {name: declared.metric(name) for name in drawbacks_of(declared, [headline]) if name in values}
    return "".join(f" ({metric.label} {_number(values[name], metric).strip()})" for name, metric in metrics.items())


def _show_conditions(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """Print the caveats on the results: notes about each cell's data and model, and counts of unreadable images."""
    finished = [state for state in states if state.manifests]
    tested = [state for state in finished if not state.record.candidate]
    on_cells = [note for state in tested for note in sweep.notes_on(state.record)]
    on_steps = [note for state in tested for step in state.record.evaluations for note in step.notes]
    notes = list(dict.fromkeys(on_cells + on_steps))
    for note in notes[:MOST_LINES]:
        terminal.say(f"Note: {note}")
    if len(notes) > MOST_LINES:
        terminal.say(f"... and {count(len(notes) - MOST_LINES, 'more note')} in the report")
    skipped = (skipped_images(state, step) for state in finished for step in state.record.evaluations)
    for note in dict.fromkeys(itertools.chain.from_iterable(skipped)):
        terminal.warn(note)
