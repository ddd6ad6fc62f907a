"""What `run` prints when it ends."""

import itertools
import os
import shlex
from collections import Counter
from pathlib import Path

from orchestrator.console.redaction import redact
from orchestrator.console.terminal import Terminal, count
from orchestrator.results.conditions import drawbacks_of, skipped_images
from orchestrator.results.searches import SearchResult, search_results
from orchestrator.store import layout
from orchestrator.store.states import FAILED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.sweep.document import Document
from tasks.core.errors import some
from tasks.core.values import MetricValue
from tasks.evaluations.declarations import PERCENT, Declarations, Metric

MOST_ROWS = 24  # of results, over all tables. A sweep with more gets a digest
MOST_LINES = 12  # of a digest, of searches and of failures


def _number(value: float, metric: Metric) -> str:
    return f"{value:6.1%}" if metric.unit == PERCENT else f"{value:.4g} {metric.unit}".strip()


def _in_words(metrics: list[MetricValue], declared: Declarations) -> dict[str, str]:
    about = [(declared.metric(measured["metric"]), measured["value"]) for measured in metrics]
    return {metric.short_label: _number(value, metric) for metric, value in about}


def _short_table(terminal: Terminal, header: list[str], rows: list[list[str]], what: str) -> None:
    terminal.say()
    terminal.table(header, rows[:MOST_LINES])
    if len(rows) > MOST_LINES:
        terminal.say(f"... and {count(len(rows) - MOST_LINES, f'more {what}')} in the report")


def _show_searches(terminal: Terminal, searches: list[SearchResult]) -> None:
    rows = []
    for search in searches:
        won, stopped = search.winner, search.stopped
        score = search.score(won) if won else None
        outcome = [search.settings(won), _number(score, search.metric)] if won and score is not None else ["none", ""]
        counts = [str(len(search.candidates)), str(stopped), search.epochs_spent]
        rows.append([search.record.label, f"{search.scored_by}, {search.metric.short_label}", *outcome, *counts])
    header = ["search", "by", "winner", "holdout", "candidates", "stopped", "epochs"]
    _short_table(terminal, header, rows, "row")


def _show_all(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """One table for each kind of evaluation."""
    tables: dict[str, list[tuple[str, str, dict[str, str]]]] = {}
    says_split = sweep.searches or any(state.record.facts.get("split") == "holdout" for state in states)
    for state in states:
        for step in state.record.evaluations:
            values = {"": state.status_of(step)}
            if manifest := state.manifests.get(step.id or ""):
                metrics = manifest.result["metrics"]
                values = _in_words(metrics, (sweep.declarations or {})[step.kind])
                values["images"] = str(max((m["n"] for m in metrics), default=0))
            values |= {"split": state.record.facts.get("split") or ""} if says_split else {}
            tables.setdefault(step.kind, []).append((state.record.label, step.shown, values))
    for rows in tables.values():
        names = sorted(dict.fromkeys(name for _, _, values in rows for name in values), key=lambda name: not name)
        terminal.say()
        terminal.table(
            ["cell", "evaluation", *names], [[*row[:2], *(row[2].get(n, "") for n in names)] for row in rows]
        )


def _drawbacks(values: dict[str, float], declared: Declarations, headline: str) -> str:
    """The metrics that a headline must not be read without, such as a detector's alert rate, in words."""
    metrics = {name: declared.metric(name) for name in drawbacks_of(declared, [headline]) if name in values}
    return "".join(f" ({about.label} {_number(values[name], about).strip()})" for name, about in metrics.items())


def _show_digest(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """For each data set and evaluation, how far its headline metric ranges over the cells."""
    found: dict[tuple[str, str, Metric], list[tuple[float, str]]] = {}
    for state in states:
        dataset = state.record.names["dataset"]
        if state.record.facts.get("split") == "holdout":
            dataset += " (holdout)"
        for step in state.record.evaluations:
            manifest, declared = state.manifests.get(step.id or ""), (sweep.declarations or {})[step.kind]
            values = {m["metric"]: m["value"] for m in manifest.result["metrics"]} if manifest else {}
            for name in declared.in_order(values)[:1]:
                where = state.record.label + _drawbacks(values, declared, name)
                found.setdefault((dataset, step.shown, declared.metric(name)), []).append((values[name], where))
    rows = [
        [dataset, shown, metric.label, _number(min(cells)[0], metric), _number(max(cells)[0], metric), max(cells)[1]]
        for (dataset, shown, metric), cells in found.items()
    ]
    if rows:
        _short_table(
            terminal, ["dataset", "evaluation", "metric", "lowest", "highest", "highest in"], rows, "evaluation"
        )
    totals = Counter(state.status for state in states)
    terminal.say(f"{count(len(states), 'cell')}: {', '.join(f'{n:,} {status}' for status, n in totals.items())}.")


def _show_conditions(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """The notes on the numbers above. Planning printed some of them too, but that may have been hours ago."""
    finished = [state for state in states if state.manifests]
    tested = [state for state in finished if not state.record.candidate]
    notes = list(dict.fromkeys(note for state in tested for note in sweep.notes_on(state.record)))
    for note in notes[:MOST_LINES]:
        terminal.say(f"Note: {note}")
    if len(notes) > MOST_LINES:
        terminal.say(f"... and {count(len(notes) - MOST_LINES, 'more note')} in the report")
    skipped = (skipped_images(state, step) for state in finished for step in state.record.evaluations)
    for note in dict.fromkeys(itertools.chain.from_iterable(skipped)):
        terminal.warn(note)


def show_results(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    if searches := search_results(sweep, states):
        _show_searches(terminal, searches)
    tested = [state for state in states if not state.record.candidate and not state.record.pending]
    is_long = sum(len(state.record.evaluations) for state in tested) > MOST_ROWS
    (_show_digest if is_long else _show_all)(terminal, sweep, tested)
    _show_conditions(terminal, sweep, states)
    failed = [state for state in states if state.status == FAILED]
    for state in failed[:MOST_LINES]:
        terminal.error(f"{state.record.label} failed: {state.cause}")
    if len(failed) > MOST_LINES:
        terminal.error(f"{count(len(failed) - MOST_LINES, 'more cell')} failed. masksweep status gives the causes.")
    for search in searches:
        if search.failure:
            terminal.error(search.failure)


def command(verb: str, document: Document, store: Store, with_overrides: bool = False) -> str:
    """A command that the user can paste."""
    file = document.filename if Path(document.filename).is_file() else Path(document.filename).stem
    overrides = [text for text in document.overrides if with_overrides or text.startswith("name=")]
    location = [] if store.files.location == os.path.abspath("results") else ["--store", redact(store.files.location)]
    return shlex.join(["masksweep", verb, file, *overrides, *location])


def show_next(
    terminal: Terminal,
    document: Document,
    store: Store,
    sweep: SweepMap,
    states: list[CellState],
    interrupted: bool,
    unsaved: list[str],
) -> None:
    terminal.say(f"\nResults: {store}/{layout.results_file(document.name)}")
    if all(state.is_over for state in states):
        terminal.say(f"Next: {command('report', document, store)}")
        terminal.say(f"  or: {command('ui', document, store)}")
    elif not interrupted and any(search.failure for search in search_results(sweep, states)):
        terminal.say(f"The report shows every candidate. Next: {command('report', document, store)}")
    else:
        action = "Stopped, with the work so far saved. To resume" if interrupted else "To retry what failed"
        if interrupted and unsaved:
            action = f"Stopped. The work since the last checkpoint is lost for {some(unsaved)}. To resume"
        terminal.say(f"{action}, run the same command again. Next: {command('status', document, store)}")
