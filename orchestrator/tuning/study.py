"""The decisions of a hyperparameter study: which candidates to draw, which to stop, and which one wins."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from orchestrator.store.steps import Store
from orchestrator.store.studies import Candidate, RungScore, Stop, StudyLog, StudyRecord
from orchestrator.store.sweep_map import SweepMap
from orchestrator.tuning.algorithms import asha_continues, optuna_draw
from tasks.core.values import Curve, Merit


@dataclass(frozen=True)
class RungReport:
    """A tuning candidate's score and curve at an epoch where it has paused to hear whether it may continue."""

    epoch: int
    score: float | None
    """The study's metric on the holdout, or None if that was not measured at this epoch."""
    curve: Curve
    merit: Merit | None = None
    """How the candidate ranks, which also takes account of ties and of models that always answer one class."""


@dataclass(frozen=True)
class Standing:
    """The state of a tuning study: the candidates that are stopped, and the winner if there is one yet, by number."""

    stops: dict[int, Stop]
    winner: int | None


class Study:
    """Tunes the hyperparameters of one dataset x model x strategy, and logs its decisions in the store.

    Each draw and stop is saved before anything acts on it, so a study that is resumed continues as if it had never been
    interrupted. The log is read when the object is made: make a new one for each decision. Without a store, as when a
    sweep is only checked, the log is empty.
    """

    def __init__(self, record: StudyRecord, key: str, sweep_name: str, store: Store | None) -> None:
        self.record = record
        self.key = key
        self._sweep_name = sweep_name
        self._store = store
        self.log = StudyLog.load(store, sweep_name, key) if store else StudyLog()

    @classmethod
    def of(cls, candidate: Candidate, sweep: SweepMap, store: Store) -> Self:
        """Load the hyperparameter study that a tuning candidate belongs to."""
        return cls(sweep.studies[candidate.study], candidate.study, sweep.name, store)

    def draw(self, sweep: SweepMap) -> None:
        """Sample the next candidate's hyperparameters, guided by the earlier candidates' scores, and save them.

        A candidate that was stopped early counts with the score that it had then. One that diverged, or that is
        disqualified because it always predicts one class, counts as the worst.
        """
        ranks: dict[int, list[float]] = {}
        for cell in sweep.cells:
            candidate = cell.candidate
            if candidate is None or candidate.study != self.key:
                continue
            merit = candidate.stop.merit if candidate.stop else candidate.merit
            if merit:
                ranks[candidate.number] = merit["rank"]
            elif candidate.stop and candidate.stop.diverged:
                ranks[candidate.number] = []
        scores = self._as_scores(ranks)
        in_order_of_drawing = [scores.get(number) for number in range(1, len(self.log.drawn) + 1)]
        self.log.drawn.append(optuna_draw(self.record, self.log.drawn, in_order_of_drawing))
        self._save()

    def report_rung(self, number: int, rung: RungReport) -> bool:
        """Record a candidate's score at an epoch where candidates are compared, and return whether it may continue.

        A candidate that was restarted can reach the same epoch twice. The first decision then stands.
        """
        is_known = any(score.candidate == number and score.epoch == rung.epoch for score in self.log.scores)
        if rung.score is not None and rung.merit is not None and not is_known:
            self.log.scores.append(RungScore(number, rung.epoch, rung.score, rung.merit))
            if not self._keeps_up(number, rung.epoch):
                self.log.stops[number] = Stop(rung.epoch, rung.curve)
            self._save()
        return number not in self.log.stops

    def report_divergence(self, number: int, cause: str, curve: Curve) -> None:
        """Stop a candidate whose loss is no longer a number. For a study that is a result, and not a failure."""
        whole_epochs = sum(point["phase"] == "masked" and point["epoch"] % 1 == 0 for point in curve)
        self.log.stops[number] = Stop(whole_epochs, curve, cause)
        self._save()

    def forget(self, number: int) -> None:
        """Discard a candidate's scores and any early stop, so that it is judged afresh with its hyperparameters."""
        self.log.scores = [score for score in self.log.scores if score.candidate != number]
        self.log.stops.pop(number, None)
        self._save()

    def rungs_ahead(self, number: int, epochs: float) -> list[int]:
        """Return the epochs after which a candidate that trains for `epochs` has yet to be compared with its rivals."""
        if number in self.log.stops:  # it runs only if its stop was lifted, and then it trains to the end
            return []
        passed = {score.epoch for score in self.log.scores if score.candidate == number}
        return [rung for rung in self.record.rungs if rung < epochs and rung not in passed]

    def standing(
        self, entered: Collection[int], finished: dict[int, Merit], doubtful: set[int], all_drawn: bool
    ) -> Standing:
        """Work out which candidates stay stopped, and choose the winner once all have finished or been stopped.

        An early stop is lifted if another sweep has since finished that candidate. A finished candidate can be
        disqualified, as when it always predicts one class. If all have ended and that leaves none that can win, the
        most promising stopped candidate is resumed.

        Args:
            entered: The numbers of the candidates so far.
            finished: The score and tie-breakers of each candidate that has been trained to the end and scored.
            doubtful: The candidates that may have been stopped wrongly. Their stops are lifted.
            all_drawn: Whether no more candidates are to come.
        """
        may_be_stopped = set(entered) - finished.keys() - doubtful
        stops = {number: stop for number, stop in self.log.stops.items() if number in may_be_stopped}
        all_ended = len(stops) + len(finished) == len(entered)
        ranks = {number: merit["rank"] for number, merit in finished.items() if merit["rank"]}
        if all_ended and all_drawn and ranks:
            return Standing(stops, winner=max(ranks, key=ranks.__getitem__))

        lagging = [number for number, stop in stops.items() if not stop.diverged]
        if all_ended and lagging and not ranks:
            del stops[max(lagging, key=lambda number: (*_promise(stops[number]), -number))]
        return Standing(stops, winner=None)

    def _keeps_up(self, number: int, epoch: int) -> bool:
        """Ask the ASHA early-stopping rule whether a candidate that has just been scored at this epoch may continue.

        Disqualified candidates, such as those that always predict one class, are left out of the comparison. Such a
        candidate continues only if all the others at that epoch are disqualified too, as they can be early in training.
        """
        merits = {score.candidate: score.merit for score in self.log.scores if score.epoch == epoch and score.merit}
        ranks = {rival: merit["rank"] for rival, merit in merits.items() if merit["rank"]}
        if number not in ranks:
            return not ranks
        scores = [RungScore(rival, epoch, score) for rival, score in self._as_scores(ranks).items()]
        return asha_continues(self.record, scores)

    def _as_scores(self, ranks: dict[int, list[float]]) -> dict[int, float]:
        """Turn each candidate's score and tie-breakers into one number for ASHA and Optuna: its position when sorted.

        `ranks` holds those values as a list for each candidate. A disqualified candidate's list is empty, and gets NaN.
        """
        positions = sorted({tuple(rank) for rank in ranks.values()})
        sign = 1 if self.record.higher_wins else -1
        return {number: sign * positions.index(tuple(rank)) if rank else math.nan for number, rank in ranks.items()}

    def _save(self) -> None:
        assert self._store is not None, "decisions are made only during a run, which has a store"
        self.log.save(self._store, self._sweep_name, self.key)


def _promise(stop: Stop) -> tuple[bool, float, list[float]]:
    """Return a sort key that is highest for the stopped tuning candidate most worth resuming.

    A candidate that is not disqualified beats one that is. Next, more epochs trained win, and then the better score.
    """
    rank = stop.merit["rank"] if stop.merit else []
    return bool(rank), stop.epochs, rank
