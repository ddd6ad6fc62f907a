"""Describes a sweep's hyperparameter studies for the terminal, the report and MLflow."""

from dataclasses import dataclass

from orchestrator.store.states import CellState
from orchestrator.store.studies import StudyRecord
from orchestrator.store.sweep_map import SweepMap
from tasks.core.values import setting_word
from tasks.evaluations.declarations import Metric


@dataclass(frozen=True)
class StudySummary:
    """The outcome so far of one hyperparameter study: its candidates, their scores and its winner."""

    record: StudyRecord
    candidates: list[CellState]
    metric: Metric

    @property
    def winner(self) -> CellState | None:
        """The winning candidate, or None if the study has not chosen one."""
        return next((state for state in self.candidates if state.record.selected), None)

    @property
    def stopped(self) -> int:
        """The number of candidates that were stopped early for a poor score or that diverged."""
        return sum(state.record.stop is not None for state in self.candidates)

    @property
    def failure(self) -> str | None:
        """A message that says why the study ended without a winner and what to try, or None if it did not."""
        candidates = [state.record.candidate for state in self.candidates if state.record.candidate]
        barred = [candidate for candidate in candidates if candidate.is_barred]
        if len(barred) + self.stopped < len(candidates):
            return None
        if not barred:
            return f"every candidate of {self.record.label} diverged, so nothing is tested. Try lower learning rates."
        return (
            f"no candidate of {self.record.label} can win, so nothing is tested. Each one diverged, has no score, or "
            f"nearly always answers one class under {self.scored_by} (candidate {barred[0].number} {barred[0].flaw}). "
            "Try other learning rates, more epochs or unmasked_epochs, or an easier tune.by; or exclude those cells."
        )

    @property
    def scored_by(self) -> str:
        """The name of the evaluation that scores the candidates."""
        return self.candidates[0].record.evaluations[0].shown

    @property
    def epochs_spent(self) -> str:
        """The epochs trained, out of those that training every candidate to the end would take, as in "40 of 144"."""
        spent = sum(self.epochs(state) for state in self.candidates)
        whole = sum(state.record.epochs for state in self.candidates)
        return f"{round(spent, 1):g} of {round(whole, 1):g}"

    def score(self, state: CellState) -> float | None:
        """Return a candidate's score on the whole holdout, or None if it has not finished."""
        return state.metric(self.record.metric)

    def settings(self, state: CellState) -> str:
        """Return a candidate's values of the tuned hyperparameters as text, such as "lr=0.01 epochs=3"."""
        if state.record.pending:
            return ""
        train = state.record.settings
        if "patch_h" in train:
            train["patch"] = f"{train['patch_h']}x{train['patch_w']}px"
        return " ".join(setting_word(key, train[key]) for key in self.record.settings if key in train)

    def epochs(self, state: CellState) -> float:
        """Return how many epochs with masks a candidate trained for, or 0 if it has neither finished nor stopped."""
        if state.record.stop:
            return state.record.stop.epochs
        return state.record.epochs if state.training else 0


def study_summaries(sweep: SweepMap, states: list[CellState]) -> list[StudySummary]:
    """Return a summary of each of the sweep's hyperparameter studies. A sweep without `tune:` has none."""
    candidates_by_study: dict[str, list[CellState]] = {}
    for state in states:
        if state.record.candidate:
            candidates_by_study.setdefault(state.record.candidate.study, []).append(state)
    summaries = []
    for key, candidates in candidates_by_study.items():
        record = sweep.studies[key]
        declarations = sweep.declarations[candidates[0].record.evaluations[0].kind]
        summaries.append(StudySummary(record, candidates, declarations.metric(record.metric)))
    return summaries
