"""The tables that `run` and `status` print."""

import os
import shlex
from collections import Counter
from pathlib import Path

from orchestrator.redaction import redact
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep_map import DONE, FAILED, CellState
from orchestrator.terminal import Terminal, count
from tasks.errors import some

MOST_ROWS = 60


def show_results(terminal: Terminal, states: list[CellState]) -> None:
    """One table for each kind of evaluation, in percent."""
    tables: dict[str, list[tuple[str, str, dict[str, str]]]] = {}
    skipped, any_holdout = set(), any(state.record.facts.get("split") == "holdout" for state in states)
    for state in states:
        for step in state.record.evaluations:
            manifest = state.manifests.get(step.id or "")
            values = {"": state.status_of(step)}
            if manifest:
                metrics = manifest.result["metrics"]
                values = {m["metric"].removesuffix("_accuracy"): f"{m['value']:6.1%}" for m in metrics}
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
    terminal.say(f"\nResults: {store}/sweeps/{document.name}/results.parquet")
    if all(state.status == DONE for state in states):
        terminal.say(f"Next: {command('report', document, store)}")
        terminal.say(f"  or: {command('ui', document, store)}")
    else:
        action = "Stopped, with the work so far saved. To resume" if interrupted else "To retry what failed"
        if interrupted and unsaved:
            action = f"Stopped. The work since the last checkpoint is lost for {some(unsaved)}. To resume"
        terminal.say(f"{action}, run the same command again. Next: {command('status', document, store)}")


def show_status(terminal: Terminal, states: list[CellState]) -> None:
    rows = []
    for state in states:
        steps = f"{len(state.manifests)}/{len(state.record.step_ids)}"
        status, cause = ("stalled", state.stall) if state.stall else (state.status, state.cause)
        rows.append([state.record.label, status, steps, cause if status in (FAILED, "stalled") else ""])
    terminal.table(["cell", "status", "steps", "cause" if any(row[3] for row in rows) else ""], rows)
    totals = Counter(row[1] for row in rows)
    terminal.say(
        f"\n{count(len(states), 'cell')}: {', '.join(f'{number:,} {status}' for status, number in totals.items())}."
    )
