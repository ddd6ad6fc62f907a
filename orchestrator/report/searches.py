"""The report's account of the searches. All its scores are on the holdout, and so are kept out of the other tables."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from orchestrator.report.estimates import grouped
from orchestrator.report.figures import Trace, chart
from orchestrator.report.plots import Plot, pages
from orchestrator.report.table import Table, TableEntry, capital, in_digits, names, titled
from orchestrator.results.conditions import conditions_of
from orchestrator.results.searches import SearchResult
from orchestrator.store import layout
from orchestrator.store.states import DONE, STOPPED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from tasks.core.values import Curve

_OUTCOMES = ("winner", "finished", STOPPED)


def _outcome(state: CellState) -> str:
    return "winner" if state.record.selected else "finished" if state.status == DONE else state.status


def _names(search: SearchResult) -> dict[str, str]:
    cell, by = search.candidates[0].record.names, f"{titled(search.metric)} of {search.scored_by}"
    return {"dataset": cell["dataset"], "model": cell["model"], "strategy": cell["strategy"], "by": by}


def _conditions(sweep: SweepMap, states: list[CellState]) -> list[str]:
    notes = (conditions_of(sweep, state, state.record.evaluations[0]) for state in states)
    return list(dict.fromkeys(note for own in notes for note in own))


def _score(search: SearchResult, state: CellState | None) -> TableEntry:
    score = search.score(state) if state else None
    return TableEntry("" if score is None else in_digits(score, search.metric))


def _table(name: str, caption: str, headings: list[str]) -> Table:
    return Table(name, caption, [(heading,) for heading in ("Dataset", "Model", "Strategy", "Scored by", *headings)])


def _winners(sweep: SweepMap, searches: list[SearchResult]) -> Table:
    caption = "Each search's winner, with its score on the holdout."
    table = _table("search-winners", caption, ["Winner", "Holdout", "Candidates", "Stopped", "Epochs"])
    table.note = (
        "The best of many scores is too high as an estimate, and the winners' own tables are on the test split. "
        "Epochs: the masked ones that were trained, out of all the candidates' own."
    )
    for search in searches:
        won = search.winner
        lacking = "none" if search.failure else "not chosen yet"
        texts = _names(search) | {"winner": search.settings(won) if won else lacking}
        counts = {"candidates": len(search.candidates), "stopped": search.stopped, "epochs": search.epochs_spent}
        numbers = [_score(search, won), *(TableEntry(str(value)) for value in counts.values())]
        table.rows.append(names(*texts.values()) + numbers)
        table.records.append(texts | {"holdout": won and search.score(won)} | counts)
    table.conditions = [capital(search.failure) for search in searches if search.failure]
    table.conditions += _conditions(sweep, [search.winner for search in searches if search.winner])
    return table


def _candidates(sweep: SweepMap, searches: list[SearchResult]) -> Table:
    caption = "Every candidate, with its score on the holdout."
    table = _table("search-candidates", caption, ["Settings", "Outcome", "Epochs", "Holdout"])
    for search in searches:
        for state in search.candidates:
            outcome = "diverged" if state.record.stop and state.record.stop.diverged else _outcome(state)
            if state.record.candidate and state.record.candidate.is_barred:
                outcome = "cannot win"
            texts = _names(search) | {"settings": search.settings(state), "outcome": outcome}
            entries = names(*texts.values())
            entries[-1] = replace(entries[-1], mark="best" if outcome == "winner" else "")
            table.rows.append([*entries, TableEntry(f"{search.epochs(state):g}"), _score(search, state)])
            numbers = {"epochs": search.epochs(state), "holdout": search.score(state)}
            table.records.append(texts | numbers | {"note": " ".join(_conditions(sweep, [state]))})
    table.conditions = _conditions(sweep, [state for search in searches for state in search.candidates])
    return table


def search_tables(sweep: SweepMap, searches: list[SearchResult]) -> list[Table]:
    tables = [_winners(sweep, searches), replace(_candidates(sweep, searches), folded=True)]
    for table in tables:
        table.state_repeated_once("Dataset", "Model", "Strategy", "Scored by")
    return tables


def _trace(store: Store, search: SearchResult, state: CellState) -> Trace:
    curve: Curve = state.record.stop.curve if state.record.stop else []
    if state.training:
        curve = store.table(state.training, layout.CURVES).to_pylist()
    # A training that another sweep made has no such scores.
    scored_by = f"{state.record.evaluations[0].title}/{search.record.metric}"
    masked = [point for point in curve if point["phase"] == "masked" and point["epoch"] % 1 == 0]
    points = {epoch: point["score"] for epoch, point in enumerate(masked, 1) if point.get("scored_by") == scored_by}
    return Trace(
        _outcome(state),
        _OUTCOMES.index(_outcome(state)),
        list(points),
        [search.metric.scale * score for score in points.values()],
    )


def search_plots(store: Store, searches: list[SearchResult]) -> Iterator[Plot]:
    for same_metric in grouped(searches, lambda search: search.metric).values():
        yield from _plots_of_one_metric(store, same_metric)


def _plots_of_one_metric(store: Store, searches: list[SearchResult]) -> Iterator[Plot]:
    panels = {}
    for search in searches:
        traces = [_trace(store, search, state) for state in search.candidates if _outcome(state) in _OUTCOMES]
        if drawn := [trace for trace in traces if trace.x]:
            panels[search.record.label] = sorted(drawn, key=lambda trace: -_OUTCOMES.index(trace.name))
    label = titled(searches[0].metric)
    caption = f"Each candidate's {searches[0].metric.label} on a part of the holdout, after each masked epoch."
    for page in pages(panels):
        yield Plot("search", caption, partial(chart, page, "Masked epoch", capital(label)))
