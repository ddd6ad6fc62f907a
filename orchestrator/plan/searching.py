"""Planning with `tune`. The plan follows from the file and the store, so it grows as the searches move on.

Until every search has a winner, the cells that are to be tested are stand-ins, and no test split is read.
"""

import random
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from orchestrator.plan.cells import CellPlanner
from orchestrator.plan.steps import Cell
from orchestrator.plan.unchecked_rungs import doubtful_stops
from orchestrator.store import layout
from orchestrator.store.errors import Damaged
from orchestrator.store.searches import REDUCTION, Candidate, SearchLog, SearchRecord, Stop
from orchestrator.store.states import DONE, CellState, read_states
from orchestrator.sweep.grid import GridCell
from orchestrator.sweep.recipes import PatchedRecipe, RecipeSpace
from orchestrator.sweep.tuning import Tuning
from tasks.core.errors import suggest
from tasks.core.hashing import digest_of
from tasks.core.values import Curve, Merit
from tasks.evaluations.criteria import first_that_applies
from tasks.evaluations.validation import Validator, validation_rows


def rungs_for(epochs: int) -> list[int]:
    """A ninth and a third of the way, or as near as whole epochs allow."""
    first = max(epochs // REDUCTION**2, 1)
    return [rung for rung in (first, first * REDUCTION) if 2 * rung <= epochs]


def _with_recipe(cell: GridCell, chosen: PatchedRecipe) -> GridCell:
    return replace(cell, recipe=chosen.recipe, training_patch=chosen.patch)


def _stand_in(cell: Cell, *label: str) -> Cell:
    """It keeps its costs, and loses all that depends on the recipe or on the images."""
    training = cell.training and replace(cell.training, identity=None, id=None, unmasked=None)
    evaluations = [replace(step, identity=None, id=None) for step in cell.evaluations]
    text = " ".join([cell.names["dataset"], cell.names["model"], cell.names["strategy"], *label])
    own_id = digest_of(["pending", cell.names, text])
    return replace(cell, label=text, id=own_id, training=training, evaluations=evaluations, pending=True)


def _promise(stop: Stop) -> tuple[bool, float, list[float]]:
    """Orders the stopped candidates: those that were not constant, then those that got furthest, then the best."""
    rank = stop.merit["rank"] if stop.merit else []
    return bool(rank), stop.epochs, rank


class _Entrant(NamedTuple):
    number: int
    recipe: PatchedRecipe
    cell: Cell


@dataclass(frozen=True)
class _Standing:
    candidates: list[Cell]
    winner: PatchedRecipe | None


class _Search:
    """Of one dataset x model x strategy. `first` has the seed that the candidates are trained with."""

    def __init__(self, planner: CellPlanner, tuning: Tuning, first: GridCell) -> None:
        self.planner, self.tuning, self.first, self.space = planner, tuning, first, first.space
        self.store, self.setup, self.criterion = planner.grid.store, planner.setup(first), tuning.criteria[0]
        if tuning.is_default and self.setup:
            self.criterion = first_that_applies(tuning.criteria, self.setup)
        # In an order that does not depend on that of the file's keys, since the log goes by the candidates' numbers.
        ordered = sorted(self.space.corners, key=lambda corner: (corner.recipe.model_dump_json(), corner.patch or ""))
        # The ends of the ranges are planned too, so that no draw can be refused later.
        reasons = [self._why_not(corner) for corner in ordered]
        self.grid = [corner for corner, reason in zip(ordered, reasons, strict=True) if reason is None]
        if self.grid and any(reasons):
            self.space.refuse_ranges(
                f"cannot be searched with a choice that does not apply: {max(filter(None, reasons))}."
            )
        self.example = example = self._cell((self.grid or ordered)[0])
        epochs = max(corner.recipe.epochs for corner in self.space.corners)
        self.record = SearchRecord(
            " ".join(entry.name for entry in (first.dataset, first.model, first.strategy)),
            self.criterion.metric,
            self.criterion.higher_wins,
            list(self.space.dimensions),
            self.space.dimensions,
            first.seed,
            rungs_for(epochs) if tuning.settings.scheduler == "asha" else [],
        )
        # A search whose scores would mean something else is another search. More trials are more of the same.
        about = [example.names, example.evaluations[0].id, self.space.written(), self.criterion.metric]
        self.key = digest_of([*about, self.record.rungs])[:16]

    def _why_not(self, chosen: PatchedRecipe) -> str | None:
        training = self._cell(chosen).training
        return training.not_applicable if training else None

    def _cell(self, chosen: PatchedRecipe) -> Cell:
        tuning, cell = self.tuning, _with_recipe(self.first, chosen)
        planned = self.planner.cell(cell, by=(self.criterion.evaluation, tuning.at))
        (step, *others), about = planned.evaluations, f"{cell.model.name} on {cell.dataset.name}"
        if planned.training is not None and planned.training.not_applicable:
            return planned
        if step.not_applicable:
            tuning.at.refuse(f"by cannot score {about}: {step.not_applicable}. Choose another by, or exclude that.")
        if others:
            tuning.at.refuse(f"by must be one evaluation, and for {about} it is several. Give each setting one value.")
        validator = replace(planned.validator or Validator(None), by=step.evaluation, metric=self.criterion.metric)
        return replace(planned, validator=validator)

    def _entrants(self, log: SearchLog) -> list[_Entrant]:
        """A grid goes in a fixed, shuffled order: ASHA stops nothing while each candidate beats the last."""
        trials, found = self.tuning.settings.trials, dict[str, _Entrant]()
        recipes = [self.space.at_point(point) for point in log.drawn[:trials]]
        if not self.space.ranges:
            recipes = random.Random(self.first.seed).sample(self.grid, len(self.grid))
        for place, recipe in enumerate(recipes, 1):
            if len(found) == trials:
                break
            cell = self._cell(recipe)
            found.setdefault(cell.id, _Entrant(place if self.space.ranges else len(found) + 1, recipe, cell))
        return list(found.values())

    def _merit(self, state: CellState) -> Merit | None:
        """None until its evaluation has finished."""
        if self.store is None or state.status != DONE or not state.manifests:
            return None
        if state.metric(metric := self.criterion.metric) is None:
            known = [m["metric"] for manifest in state.manifests.values() for m in manifest.result.get("metrics", [])]
            self.tuning.at.refuse(f"by gave no metric '{metric}' for {state.record.label}. {suggest(metric, known)}")
        with suppress(Damaged):  # that step is no longer done, and the run redoes it
            return self.planner.merit(self.store, state, self.criterion)
        return None

    def _doubtful_stops(self, log: SearchLog, states: dict[int, CellState], finished: dict[int, Merit]) -> set[int]:
        """The stops of an older log that may rest on a constant model, if such a model can score well."""
        declared, holdout = type(self.criterion.evaluation).declarations(), self.setup and self.setup.holdout
        rewards_answers = declared.answer or declared.metric(self.criterion.metric).hits
        if not holdout or not rewards_answers or all(score.merit for score in log.scores):
            return set()

        def curve_of(number: int) -> Curve:
            with suppress(Damaged):
                if self.store and number in states and (training := states[number].training):
                    return self.store.table(training, layout.CURVES).to_pylist()
            return []

        assert holdout.index is not None
        labels = holdout.index["label"].to_numpy()[validation_rows(holdout.count)]
        flawed = {number for number, merit in finished.items() if merit["flaw"]}
        return doubtful_stops(
            log, self.criterion.higher_wins, flawed, curve_of, np.bincount(labels).max() / len(labels)
        )

    def _stops(self, log: SearchLog, states: dict[int, CellState], finished: dict[int, Merit]) -> dict[int, Stop]:
        """The stops that hold. One that another sweep has finished is in the running again.

        So is the best of those that lagged, if all the rest have ended and none of them may win.
        """
        holding = states.keys() - finished.keys() - self._doubtful_stops(log, states, finished)
        stops = {number: stop for number, stop in log.stops.items() if number in holding}
        lagging = [number for number, stop in stops.items() if not stop.diverged]
        if lagging and len(stops) + len(finished) == len(states) and not any(m["rank"] for m in finished.values()):
            del stops[max(lagging, key=lambda number: (*_promise(stops[number]), -number))]
        return stops

    def standing(self) -> _Standing:
        store = self.store
        log = SearchLog.load(store, self.planner.grid.name, self.key) if store else SearchLog()
        entrants = self._entrants(log)
        records = [entrant.cell.record() for entrant in entrants]
        found = read_states(store, records) if store else [CellState(record, {}) for record in records]
        states = {entrant.number: state for entrant, state in zip(entrants, found, strict=True)}
        finished = {number: merit for number, state in states.items() if (merit := self._merit(state))}
        stops = self._stops(log, states, finished)
        undrawn = range(len(log.drawn) + 1, (self.tuning.settings.trials or 0) + 1) if self.space.ranges else range(0)
        ranks, best = {number: merit["rank"] for number, merit in finished.items() if merit["rank"]}, None
        if ranks and not undrawn and len(finished) + len(stops) == len(entrants):
            best = max(ranks, key=ranks.__getitem__)
        cells = [self._candidate(one, log, stops.get(one.number), finished.get(one.number), best) for one in entrants]
        cells += [replace(_stand_in(self.example, f"candidate={n}"), candidate=Candidate(self.key, n)) for n in undrawn]
        return _Standing(cells, next((entrant.recipe for entrant in entrants if entrant.number == best), None))

    def _candidate(
        self, entrant: _Entrant, log: SearchLog, stop: Stop | None, merit: Merit | None, best: int | None
    ) -> Cell:
        number, passed = entrant.number, {score.epoch for score in log.scores if score.candidate == entrant.number}
        rungs = [rung for rung in self.record.rungs if rung < entrant.recipe.recipe.epochs and rung not in passed]
        candidate = Candidate(self.key, number, stop, [] if number in log.stops else rungs, merit)
        label, selected = f"{entrant.cell.label} candidate={number}", None if best is None else number == best
        return replace(entrant.cell, label=label, candidate=candidate, selected=selected)


def plan_searches(planner: CellPlanner, tuning: Tuning) -> tuple[list[Cell], dict[str, SearchRecord]]:
    """The candidates, and then the cells to be tested."""
    grid, searches = planner.grid, dict[RecipeSpace, _Search]()
    for cell in grid.cells:
        if cell.strategy.settings.trains and cell.space not in searches:
            searches[cell.space] = _Search(planner, tuning, cell)
    standings = {group: search.standing() for group, search in searches.items() if search.grid}
    settled = all(standing.winner for standing in standings.values())
    cells = [cell for standing in standings.values() for cell in standing.candidates]
    for cell in grid.cells:
        if not settled:  # planned on the holdout, so that a mistake in the evaluations shows before the search
            cell = _with_recipe(cell, searches[cell.space].grid[0]) if cell.space in standings else cell
            cells.append(_stand_in(planner.cell(cell), *[f"seed={cell.seed}"] * planner.several_seeds))
        elif (standing := standings.get(cell.space)) and standing.winner:
            cells.append(replace(planner.cell(_with_recipe(cell, standing.winner), on_test_split=True), selected=True))
        else:
            cells.append(planner.cell(cell, on_test_split=True))
    return cells, {search.key: search.record for search in searches.values() if search.grid}
