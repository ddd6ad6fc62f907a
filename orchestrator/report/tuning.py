"""Builds the report's tables and figures about hyperparameter tuning.

Tuning scores its candidates on the holdout, so these scores are kept apart from the test results in the other tables.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from orchestrator.report.charts import Trace, line_chart
from orchestrator.report.configurations import Setting, settings_of
from orchestrator.report.estimates import grouped
from orchestrator.report.plots import Plot, split_panels
from orchestrator.report.table import Table, TableEntry, name_entries
from orchestrator.report.wording import format_value, label_with_unit, upper_first
from orchestrator.results.conditions import conditions_of
from orchestrator.store import layout
from orchestrator.store.states import DONE, STOPPED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.tuning.summary import StudySummary
from tasks.core.values import Curve
from tasks.evaluations.phrases import evaluation_name, phrase

_DRAWN_OUTCOMES = ("winner", "finished", STOPPED)
_STUDY_HEADINGS = ("Dataset", "Model", "Strategy", "Scored by")


def _outcome(candidate: CellState) -> str:
    """Return how a tuning candidate ended: "winner", "finished", or else the status of its cell."""
    if candidate.record.selected:
        return "winner"
    return "finished" if candidate.status == DONE else candidate.status


def _detailed_outcome(candidate: CellState) -> str:
    """Return how a tuning candidate ended, distinguishing those that diverged or are barred from winning."""
    record = candidate.record
    if record.candidate and record.candidate.is_barred:
        return "cannot win"
    if record.stop and record.stop.diverged:
        return "diverged"
    return _outcome(candidate)


def _settings_in_words(study: StudySummary, candidate: CellState) -> str:
    """Return a candidate's values of the tuned settings, such as "learning rate 0.01, epochs 3"."""
    settings = {} if candidate.record.pending else settings_of(candidate.record)
    return ", ".join(str(Setting.of(key, settings[key])) for key in study.record.settings if key in settings)


def _study_columns(sweep: SweepMap, study: StudySummary) -> dict[str, str]:
    names = study.candidates[0].record.names
    by = study.candidates[0].record.evaluations[0]
    words = [evaluation_name(by.kind, sweep.declarations[by.kind]), *map(phrase, by.parts)]
    return {
        "dataset": names["dataset"],
        "model": names["model"],
        "strategy": names["strategy"],
        "by": f"{label_with_unit(study.metric)}, {', '.join(words)}",
    }


def _conditions(sweep: SweepMap, candidates: list[CellState]) -> list[str]:
    """Return the caveats on how these tuning candidates were scored, without repeats."""
    notes = (note for state in candidates for note in conditions_of(sweep, state, state.record.evaluations[0]))
    return list(dict.fromkeys(notes))


def _score_entry(study: StudySummary, candidate: CellState | None) -> TableEntry:
    score = study.score(candidate) if candidate else None
    return TableEntry("" if score is None else format_value(score, study.metric))


def _empty_table(name: str, caption: str, headings: list[str]) -> Table:
    return Table(name, caption, [(heading,) for heading in (*_STUDY_HEADINGS, *headings)])


def _winners_table(sweep: SweepMap, studies: list[StudySummary]) -> Table:
    caption = "The winning hyperparameters of each tuning study, with their score on the holdout."
    table = _empty_table("search-winners", caption, ["Winner", "Holdout score", "Candidates", "Stopped", "Epochs"])
    table.note = (
        "The best of many holdout scores is an optimistic estimate; the other tables give the winners' results on the "
        "test split. Epochs: the masked epochs that were trained, out of those needed to finish every candidate."
    )
    for study in studies:
        winner = study.winner
        if winner:
            settings = study.settings(winner)
        elif study.failure:
            settings = "none"
        else:
            settings = "not chosen yet"
        texts = _study_columns(sweep, study) | {"winner": settings}
        counts = {"candidates": len(study.candidates), "stopped": study.stopped, "epochs": study.epochs_spent}
        numbers = [_score_entry(study, winner), *(TableEntry(str(value)) for value in counts.values())]
        shown = texts | {"winner": _settings_in_words(study, winner) if winner else settings}
        table.rows.append(name_entries(*shown.values()) + numbers)
        table.records.append(texts | {"holdout": study.score(winner) if winner else None} | counts)
    table.conditions = [upper_first(study.failure) for study in studies if study.failure]
    table.conditions += _conditions(sweep, [study.winner for study in studies if study.winner])
    return table


def _candidates_table(sweep: SweepMap, studies: list[StudySummary]) -> Table:
    caption = "Every tuning candidate, with its score on the holdout."
    table = _empty_table("search-candidates", caption, ["Settings", "Outcome", "Epochs", "Holdout score"])
    table.folded = True
    for study in studies:
        for candidate in study.candidates:
            outcome = _detailed_outcome(candidate)
            texts = _study_columns(sweep, study) | {"settings": study.settings(candidate), "outcome": outcome}
            entries = name_entries(*(texts | {"settings": _settings_in_words(study, candidate)}).values())
            if outcome == "winner":
                entries[-1] = replace(entries[-1], mark="best")
            table.rows.append(
                [*entries, TableEntry(f"{round(study.epochs(candidate), 1):g}"), _score_entry(study, candidate)]
            )
            numbers = {"epochs": study.epochs(candidate), "holdout": study.score(candidate)}
            table.records.append(texts | numbers | {"note": " ".join(_conditions(sweep, [candidate]))})
    table.conditions = _conditions(sweep, [candidate for study in studies for candidate in study.candidates])
    return table


def tuning_tables(sweep: SweepMap, studies: list[StudySummary]) -> list[Table]:
    """Return a table of the winner of each hyperparameter study, and a table of every candidate."""
    tables = [_winners_table(sweep, studies), _candidates_table(sweep, studies)]
    for table in tables:
        table.move_constants_to_caption(*_STUDY_HEADINGS)
    return tables


def _score_trace(store: Store, study: StudySummary, candidate: CellState) -> Trace:
    """Return a tuning candidate's holdout score after each epoch with masks, as a curve coloured by how it ended."""
    curve: Curve = []
    if candidate.training:
        curve = store.table(candidate.training, layout.CURVES).to_pylist()
    elif candidate.record.stop:
        curve = candidate.record.stop.curve
    masked = [point for point in curve if point["phase"] == "masked"]
    epochs_before = math.ceil(masked[0]["epoch"]) - 1 if masked else 0
    # A training that was reused from another sweep has no scores by this criterion.
    criterion = f"{candidate.record.evaluations[0].title}/{study.record.metric}"
    scores = {
        point["epoch"] - epochs_before: study.metric.scale * point["score"]
        for point in masked
        if point.get("scored_by") == criterion
    }
    outcome = _outcome(candidate)
    return Trace(outcome, _DRAWN_OUTCOMES.index(outcome), list(scores), list(scores.values()))


def tuning_plots(store: Store, studies: list[StudySummary]) -> Iterator[Plot]:
    """Yield charts of every tuning candidate's holdout score by epoch, with a panel for each study."""
    for metric, same_metric in grouped(studies, lambda study: study.metric).items():
        panels = {}
        for study in same_metric:
            ended = [candidate for candidate in study.candidates if _outcome(candidate) in _DRAWN_OUTCOMES]
            traces = [_score_trace(store, study, candidate) for candidate in ended]
            traces = [trace for trace in traces if trace.x]
            if traces:  # the winner is drawn last, on top of the others
                panels[study.record.label] = sorted(traces, key=lambda trace: -_DRAWN_OUTCOMES.index(trace.name))
        caption = f"Each tuning candidate's {metric.label} on a part of the holdout, after each masked epoch."
        y_label = upper_first(label_with_unit(metric))
        for group in split_panels(panels):
            yield Plot("search", caption, partial(line_chart, group, "Masked epoch", y_label), "tuning")
