"""What `run` prints when it ends."""

import os
import shlex
from pathlib import Path

from orchestrator.console.redaction import redact
from orchestrator.console.terminal import Terminal, count
from orchestrator.store import layout
from orchestrator.store.states import DONE, FAILED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.sweep.document import Document
from tasks.core.errors import some
from tasks.core.values import MetricValue
from tasks.evaluations.declarations import PERCENT, Declarations

MOST_ROWS = 60


def _in_words(metrics: list[MetricValue], declared: Declarations) -> dict[str, str]:
    words = {}
    for measured in metrics:
        metric, value = declared.metric(measured["metric"]), measured["value"]
        words[metric.short_label] = f"{value:6.1%}" if metric.unit == PERCENT else f"{value:.4g} {metric.unit}".strip()
    return words


def show_results(terminal: Terminal, sweep: SweepMap, states: list[CellState]) -> None:
    """One table for each kind of evaluation."""
    tables: dict[str, list[tuple[str, str, dict[str, str]]]] = {}
    skipped, any_holdout = set(), any(state.record.facts.get("split") == "holdout" for state in states)
    for state in states:
        for step in state.record.evaluations:
            manifest = state.manifests.get(step.id or "")
            values = {"": state.status_of(step)}
            if manifest:
                metrics = manifest.result["metrics"]
                values = _in_words(metrics, (sweep.declarations or {})[step.kind])
                values["images"] = str(max((m["n"] for m in metrics), default=0))
            values |= {"split": state.record.facts.get("split") or ""} if any_holdout else {}
            tables.setdefault(step.kind, []).append((state.record.label, step.shown, values))
        skipped |= {
            (state.record.names["dataset"], m.result["skipped"])
            for m in state.manifests.values()
            if m.result["skipped"]
        }
    for rows in tables.values():
        names = sorted(dict.fromkeys(name for _, _, values in rows for name in values), key=lambda name: not name)
        terminal.say()
        terminal.table(
            ["cell", "evaluation", *names],
            [[*row[:2], *(row[2].get(n, "") for n in names)] for row in rows[:MOST_ROWS]],
        )
        if len(rows) > MOST_ROWS:
            terminal.say(f"... and {count(len(rows) - MOST_ROWS, 'more row')} in results.parquet")
    for dataset, images in sorted(skipped):
        terminal.warn(f"{dataset}: skipped {count(images, 'unreadable image')} in one split.")
    for state in [state for state in states if state.status == FAILED][:MOST_ROWS]:
        terminal.error(f"{state.record.label} failed: {state.cause}")


def command(verb: str, document: Document, store: Store, with_overrides: bool = False) -> str:
    """A command that the user can paste."""
    file = document.filename if Path(document.filename).is_file() else Path(document.filename).stem
    overrides = [text for text in document.overrides if with_overrides or text.startswith("name=")]
    location = [] if store.files.location == os.path.abspath("results") else ["--store", redact(store.files.location)]
    return shlex.join(["masksweep", verb, file, *overrides, *location])


def show_next(
    terminal: Terminal, document: Document, store: Store, states: list[CellState], interrupted: bool, unsaved: list[str]
) -> None:
    terminal.say(f"\nResults: {store}/{layout.results_file(document.name)}")
    if all(state.status == DONE for state in states):
        terminal.say(f"Next: {command('report', document, store)}")
        terminal.say(f"  or: {command('ui', document, store)}")
    else:
        action = "Stopped, with the work so far saved. To resume" if interrupted else "To retry what failed"
        if interrupted and unsaved:
            action = f"Stopped. The work since the last checkpoint is lost for {some(unsaved)}. To resume"
        terminal.say(f"{action}, run the same command again. Next: {command('status', document, store)}")
