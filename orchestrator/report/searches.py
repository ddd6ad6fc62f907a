"""The report's account of the searches. All its scores are on the holdout, and so are kept out of the other tables."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from orchestrator.report.figures import Trace, chart
from orchestrator.report.plots import Plot, pages
from orchestrator.report.table import Table, TableEntry, capital, in_digits, names, titled
from orchestrator.results.searches import SearchResult
from orchestrator.store import layout
from orchestrator.store.states import DONE, STOPPED, CellState
from orchestrator.store.steps import Store
from tasks.core.values import Curve

_OUTCOMES = ("winner", "finished", STOPPED)


def _outcome(state: CellState) -> str:
    return "winner" if state.record.selected else "finished" if state.status == DONE else state.status


def _names(state: CellState) -> dict[str, str]:
    cell = state.record.names
    return {"dataset": cell["dataset"], "model": cell["model"], "strategy": cell["strategy"]}


def _score(search: SearchResult, state: CellState | None) -> TableEntry:
    score = search.score(state) if state else None
    return TableEntry("" if score is None else in_digits(score, search.metric))


def _table(name: str, caption: str, headings: list[str]) -> Table:
    return Table(name, caption, [(heading,) for heading in ("Dataset", "Model", "Strategy", *headings)])


def _winners(searches: list[SearchResult]) -> Table:
    caption = f"Each search's winner, by {titled(searches[0].metric)} on the holdout."
    table = _table("search-winners", caption, ["Winner", "Holdout", "Candidates", "Stopped", "Epochs"])
    table.note = (
        "The best of many scores is too high as an estimate, and the winners' own tables are on the test split. "
        "Epochs: the masked ones that were trained, out of all the candidates' own."
    )
    for search in searches:
        won = search.winner
        texts = _names(search.candidates[0]) | {"winner": search.settings(won) if won else "not chosen yet"}
        counts = {"candidates": len(search.candidates), "stopped": search.stopped, "epochs": search.epochs_spent}
        numbers = [_score(search, won), *(TableEntry(str(value)) for value in counts.values())]
        table.rows.append(names(*texts.values()) + numbers)
        table.records.append(texts | {"holdout": won and search.score(won)} | counts)
    return table


def _candidates(searches: list[SearchResult]) -> Table:
    caption = f"Every candidate, with its {titled(searches[0].metric)} on the holdout."
    table = _table("search-candidates", caption, ["Settings", "Outcome", "Epochs", "Holdout"])
    for search in searches:
        for state in search.candidates:
            outcome = "diverged" if state.record.stop and state.record.stop.diverged else _outcome(state)
            texts = _names(state) | {"settings": search.settings(state), "outcome": outcome}
            entries = names(*texts.values())
            entries[-1] = replace(entries[-1], mark="best" if outcome == "winner" else "")
            table.rows.append([*entries, TableEntry(f"{search.epochs(state):g}"), _score(search, state)])
            table.records.append(texts | {"epochs": search.epochs(state), "holdout": search.score(state)})
    return table


def search_tables(searches: list[SearchResult]) -> list[Table]:
    tables = [_winners(searches), replace(_candidates(searches), folded=True)]
    for table in tables:
        table.state_repeated_once("Dataset", "Model", "Strategy")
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
    panels = {}
    for search in searches:
        traces = [_trace(store, search, state) for state in search.candidates if _outcome(state) in _OUTCOMES]
        if drawn := [trace for trace in traces if trace.x]:
            panels[search.record.label] = sorted(drawn, key=lambda trace: -_OUTCOMES.index(trace.name))
    label = titled(searches[0].metric)
    caption = f"Each candidate's {searches[0].metric.label} on a part of the holdout, after each masked epoch."
    for page in pages(panels):
        yield Plot("search", caption, partial(chart, page, "Masked epoch", capital(label)))
