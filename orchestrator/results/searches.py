"""How each search of a sweep stands, for the summary and the report."""

from dataclasses import dataclass

from orchestrator.store.searches import SearchRecord
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import SweepMap
from tasks.evaluations.declarations import Metric


@dataclass(frozen=True)
class SearchResult:
    record: SearchRecord
    candidates: list[CellState]
    metric: Metric

    @property
    def winner(self) -> CellState | None:
        return next((state for state in self.candidates if state.record.selected), None)

    @property
    def stopped(self) -> int:
        return sum(state.record.stop is not None for state in self.candidates)

    @property
    def failure(self) -> str | None:
        """Why it has ended without a winner, and what to do about it."""
        entrants = [state.record.candidate for state in self.candidates if state.record.candidate]
        barred = [one for one in entrants if one.is_barred]
        if len(barred) + self.stopped < len(entrants):
            return None
        if not barred:
            return f"every candidate of {self.record.label} diverged, so nothing is tested. Try lower rates."
        return (
            f"no candidate of {self.record.label} can win, so nothing is tested. Each one diverged, has no score, or "
            f"nearly always answers one class under {self.scored_by} (candidate {barred[0].number} {barred[0].flaw}). "
            "Try other rates, more epochs or unmasked_epochs, or an easier tune.by; or exclude those cells."
        )

    @property
    def scored_by(self) -> str:
        """The evaluation that scores its candidates, in words."""
        return self.candidates[0].record.evaluations[0].shown

    def score(self, state: CellState) -> float | None:
        """On the whole holdout, for a candidate that has finished."""
        return state.metric(self.record.metric)

    def settings(self, state: CellState) -> str:
        train = state.record.train | {"patch": "{}x{}px".format(*map(state.record.train.get, ("patch_h", "patch_w")))}
        used = [key for key in self.record.settings if key.replace("patch", "patch_h") in state.record.train]
        return "" if state.record.pending else " ".join(f"{key}={train[key]}" for key in used)

    def epochs(self, state: CellState) -> float:
        """The masked epochs that it has had, once it has ended."""
        if state.record.stop:
            return state.record.stop.epochs
        return state.record.train["epochs"] if state.training else 0

    @property
    def epochs_spent(self) -> str:
        """Out of what the candidates would have had if none had been stopped."""
        whole = sum(state.record.train["epochs"] for state in self.candidates)
        return f"{sum(map(self.epochs, self.candidates)):g} of {whole:g}"


def search_results(sweep: SweepMap, states: list[CellState]) -> list[SearchResult]:
    members: dict[str, list[CellState]] = {}
    for state in states:
        if state.record.candidate:
            members.setdefault(state.record.candidate.search, []).append(state)
    declared = sweep.declarations or {}
    return [
        SearchResult(
            search := sweep.searches[key], own, declared[own[0].record.evaluations[0].kind].metric(search.metric)
        )
        for key, own in members.items()
    ]
