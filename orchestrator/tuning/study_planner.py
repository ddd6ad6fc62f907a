"""Plans the cells of a sweep that has a `tune:` section.

The plan follows from the sweep file and the store, so it grows as the studies advance. A cell whose recipe is not yet
known is planned as a pending cell, which has a cost and no steps. No test split is read until every study has a winner.
"""

import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orchestrator.plan.cell_planner import CellPlanner
from orchestrator.plan.steps import Cell
from orchestrator.store import layout
from orchestrator.store.errors import Damaged
from orchestrator.store.states import DONE, CellState, read_states
from orchestrator.store.studies import Candidate, StudyRecord
from orchestrator.sweep.cell_space import CellSpace, Variant
from orchestrator.sweep.evaluation_entries import WrittenEvaluation
from orchestrator.sweep.grid import GridCell
from orchestrator.sweep.tune_section import Tuning
from orchestrator.tuning.algorithms import rungs_for
from orchestrator.tuning.study import Study
from orchestrator.tuning.unchecked_rungs import doubtful_stops
from tasks.core.errors import suggest
from tasks.core.hashing import digest_of
from tasks.core.values import Curve, Merit
from tasks.evaluations.criteria import first_that_applies
from tasks.evaluations.merit import merit_of
from tasks.evaluations.validation import Validator, validation_rows


class TunedSweepPlanner:
    """Plans a tuned sweep: every study's candidates, and then the cells that are evaluated on the test split."""

    def __init__(self, planner: CellPlanner, tuning: Tuning) -> None:
        self._planner = planner
        studies: dict[CellSpace, _StudyPlanner] = {}
        for cell in planner.grid.cells:
            if cell.strategy.settings.trains and cell.space not in studies:
                studies[cell.space] = _StudyPlanner(planner, tuning, cell)
        self._studies = {space: study for space, study in studies.items() if study.applicable_variants}
        self.records = {study.key: study.record for study in self._studies.values()}

    def cells(self) -> list[Cell]:
        """Return a cell for every tuning candidate, followed by the cells that are evaluated on the test split.

        The test cells use the winning hyperparameters, and are placeholders until every study has a winner.
        """
        cells: list[Cell] = []
        winners: dict[CellSpace, Variant] = {}
        for space, study in self._studies.items():
            candidates, winner = study.plan()
            cells += candidates
            if winner:
                winners[space] = winner
        if len(winners) < len(self._studies):
            return cells + [self._pending_test_cell(cell) for cell in self._planner.grid.cells]
        return cells + [self._test_cell(cell, winners.get(cell.space)) for cell in self._planner.grid.cells]

    def _pending_test_cell(self, cell: GridCell) -> Cell:
        """Plan a stand-in for a cell that awaits tuning's winner, so that a mistake in its evaluations shows early.

        The stand-in is evaluated on the holdout, and has arbitrary hyperparameters from the search space.
        """
        if cell.space in self._studies:
            cell = cell.with_variant(self._studies[cell.space].applicable_variants[0])
        label = [f"seed={cell.seed}"] if self._planner.several_seeds else []
        return _as_pending(self._planner.cell(cell), *label)

    def _test_cell(self, cell: GridCell, winner: Variant | None) -> Cell:
        if winner is None:  # it trains nothing, so it has no study
            return self._planner.cell(cell, on_test_split=True)
        return replace(self._planner.cell(cell.with_variant(winner), on_test_split=True), selected=True)


class _Entrant(NamedTuple):
    """A tuning candidate's hyperparameters, and the cell that trains and scores it."""

    variant: Variant
    cell: Cell


class _StudyPlanner:
    """Plans the candidates of one hyperparameter study. All are trained with the seed of the study's first cell."""

    def __init__(self, planner: CellPlanner, tuning: Tuning, first: GridCell) -> None:
        self._planner = planner
        self._tuning = tuning
        self._first = first
        self._space = first.space
        self._store = planner.grid.store
        self._setup = planner.setup(first)
        self._merits: dict[tuple[str, str | None], Merit] = {}
        self._criterion = tuning.criteria[0]
        if tuning.is_default and self._setup:
            self._criterion = first_that_applies(tuning.criteria, self._setup)

        # The log knows candidates by number, so their order must not depend on the order of the file's keys.
        corners = sorted(self._space.corners, key=Variant.sort_key)
        self.applicable_variants = self._applicable(corners)
        self._example = self._candidate_cell((self.applicable_variants or corners)[0])
        most_epochs = int(max(_epochs(self._candidate_cell(corner)) for corner in corners))
        self.record = StudyRecord(
            label=" ".join(entry.name for entry in (first.dataset, first.model, first.strategy)),
            metric=self._criterion.metric,
            higher_wins=self._criterion.higher_wins,
            settings=list(self._space.dimensions),
            dimensions=self._space.dimensions,
            seed=first.seed,
            rungs=rungs_for(most_epochs) if tuning.settings.scheduler == "asha" else [],
        )
        # The key covers all that gives the scores their meaning. `trials` is left out, so raising it extends a study.
        meaning = [self._example.names, self._example.evaluations[0].id, self._space.written(), self.record.metric]
        self.key = digest_of([*meaning, self.record.rungs])[:16]

    def plan(self) -> tuple[list[Cell], Variant | None]:
        """Return a cell for each of the study's candidates, and the winner's hyperparameters or None if undecided.

        A candidate whose hyperparameters have not been sampled yet gets a placeholder cell.
        """
        study = Study(self.record, self.key, self._planner.grid.name, self._store)
        entrants = self._entrants(study)
        states = self._read_states(entrants)
        merits = {number: self._merit(state) for number, state in states.items()}
        finished = {number: merit for number, merit in merits.items() if merit}
        trials = self._tuning.settings.trials or 0
        undrawn = range(len(study.log.drawn) + 1, trials + 1) if self._space.has_ranges else range(0)
        doubtful = self._doubtful_stops(study, states, finished)
        standing = study.standing(entrants.keys(), finished, doubtful, all_drawn=not undrawn)

        cells = []
        for number, (_, cell) in entrants.items():
            rungs = study.rungs_ahead(number, _epochs(cell))
            candidate = Candidate(self.key, number, standing.stops.get(number), rungs, finished.get(number))
            selected = None if standing.winner is None else number == standing.winner
            label = f"{cell.label} candidate={number}"
            cells.append(replace(cell, label=label, candidate=candidate, selected=selected))
        for number in undrawn:
            pending = _as_pending(self._example, f"candidate={number}")
            cells.append(replace(pending, candidate=Candidate(self.key, number)))
        return cells, None if standing.winner is None else entrants[standing.winner].variant

    def _applicable(self, corners: list[Variant]) -> list[Variant]:
        """Return the sets of hyperparameters in `corners` with which this model can be trained.

        `corners` has every combination of the listed values and of each range's two ends. Checking them all now means
        that no set which is sampled later can be refused.
        """
        applicable = []
        objections = []
        for corner in corners:
            training = self._candidate_cell(corner).training
            if training and training.not_applicable:
                objections.append(training.not_applicable)
            else:
                applicable.append(corner)
        if applicable and objections:
            self._space.refuse_ranges(f"cannot be tuned beside a choice that does not apply: {max(objections)}.")
        return applicable

    def _candidate_cell(self, chosen: Variant) -> Cell:
        """Plan a cell that trains with these hyperparameters, and whose one evaluation scores it for tuning."""
        at = self._tuning.at
        cell = self._planner.cell(
            self._first.with_variant(chosen), by=WrittenEvaluation(self._criterion.evaluation, at)
        )
        if cell.training is not None and cell.training.not_applicable:
            return cell
        step, *others = cell.evaluations
        about = f"{self._first.model.name} on {self._first.dataset.name}"
        if step.not_applicable:
            at.refuse(f"by cannot score {about}: {step.not_applicable}. Choose another by, or exclude that.")
        if others:
            at.refuse(f"by must be one evaluation, and for {about} it is several. Give each setting one value.")
        validator = replace(cell.validator or Validator(None), by=step.evaluation, metric=self._criterion.metric)
        return replace(cell, validator=validator)

    def _entrants(self, study: Study) -> dict[int, _Entrant]:
        """Return the candidates whose hyperparameters are known, by number.

        A candidate is left out if its training would be identical to that of an earlier one.
        """
        trials = self._tuning.settings.trials
        if self._space.has_ranges:
            variants = [self._space.at_point(point) for point in study.log.drawn[:trials]]
        else:  # shuffled, because ASHA stops nothing while each candidate beats the one before it
            variants = random.Random(self._first.seed).sample(self.applicable_variants, len(self.applicable_variants))
        entrants: dict[int, _Entrant] = {}
        cell_ids = set()
        for draw, variant in enumerate(variants, 1):
            if len(entrants) == trials:
                break
            cell = self._candidate_cell(variant)
            if cell.id not in cell_ids:
                cell_ids.add(cell.id)
                number = draw if self._space.has_ranges else len(entrants) + 1
                entrants[number] = _Entrant(variant, cell)
        return entrants

    def _read_states(self, entrants: dict[int, _Entrant]) -> dict[int, CellState]:
        records = [entrant.cell.record() for entrant in entrants.values()]
        states = read_states(self._store, records) if self._store else [CellState(record, {}) for record in records]
        return dict(zip(entrants, states, strict=True))

    def _merit(self, state: CellState) -> Merit | None:
        """Return a candidate's score and tie-breakers from its per-image results, or None if it has not finished.

        The results are read from the store only once.
        """
        if self._store is None or state.status != DONE or not state.manifests:
            return None
        metric = self._criterion.metric
        if state.metric(metric) is None:
            known = [name for manifest in state.manifests.values() for name in manifest.metrics]
            self._tuning.at.refuse(f"by gave no metric '{metric}' for {state.record.label}. {suggest(metric, known)}")
        evaluation = state.manifests[state.record.step_ids[-1]]
        key = evaluation.id, evaluation.weights
        if key not in self._merits:
            try:
                curve = self._curve(state)
                rows = self._store.table(evaluation, layout.ROWS)
            except Damaged:  # that step no longer counts as done, and the run redoes it
                return None
            clean_accuracy = curve[-1].get("clean_accuracy") if curve else None
            self._merits[key] = merit_of(self._criterion.evaluation, metric, rows, clean_accuracy)
        return self._merits[key]

    def _curve(self, state: CellState) -> Curve:
        if self._store is None or state.training is None:
            return []
        return self._store.table(state.training, layout.CURVES).to_pylist()

    def _doubtful_stops(self, study: Study, states: dict[int, CellState], finished: dict[int, Merit]) -> set[int]:
        """Return the candidates that release 0.1.0 may have stopped in favour of a model that predicts one class."""
        declared = type(self._criterion.evaluation).declarations()
        constant_can_score = declared.answer or declared.metric(self._criterion.metric).hits
        holdout = self._setup.holdout if self._setup else None
        if not holdout or not constant_can_score or all(score.merit for score in study.log.scores):
            return set()

        def curve_of(number: int) -> Curve:
            try:
                return self._curve(states[number]) if number in states else []
            except Damaged:
                return []

        assert holdout.index is not None
        labels = holdout.index["label"].to_numpy()[validation_rows(holdout.count)]
        largest_class = np.bincount(labels).max() / len(labels)
        flawed = {number for number, merit in finished.items() if merit["flaw"]}
        return doubtful_stops(study.log, self._criterion.higher_wins, flawed, curve_of, largest_class)


def _epochs(cell: Cell) -> float:
    """Return how many epochs with masks a candidate trains for, if it is not stopped."""
    assert cell.training is not None
    return cell.training.budget_epochs or cell.training.recipe.epochs


def _as_pending(cell: Cell, *label_words: str) -> Cell:
    """Return a copy of a planned cell to stand in for one whose hyperparameters tuning has not chosen yet.

    The copy keeps the cell's cost estimates, but its training and evaluations have no ids.
    """
    training = cell.training and replace(cell.training, identity=None, id=None, unmasked=None)
    evaluations = [replace(step, identity=None, id=None) for step in cell.evaluations]
    label = " ".join([cell.names["dataset"], cell.names["model"], cell.names["strategy"], *label_words])
    cell_id = digest_of(["pending", cell.names, label])
    return replace(cell, label=label, id=cell_id, training=training, evaluations=evaluations, pending=True)
