"""A run's part in its searches: drawing candidates, and stopping them. Each decision is saved before it is acted on."""

import math

from orchestrator.cluster.searching import asha_lets_go_on, optuna_draw
from orchestrator.execute.messages import Rung
from orchestrator.store import layout
from orchestrator.store.searches import Candidate, RungScore, SearchLog, Stop
from orchestrator.store.states import CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellRecord, SweepMap
from tasks.core.values import Curve


def _candidate(record: CellRecord) -> Candidate:
    assert record.candidate is not None
    return record.candidate


def next_to_draw(sweep: SweepMap) -> Candidate | None:
    """The searches take turns, so that each has as many scores as can be when it draws."""
    undrawn = [cell.candidate for cell in sweep.cells if cell.pending and cell.candidate]
    return min(undrawn, key=lambda candidate: candidate.number, default=None)


def draw(store: Store, sweep: SweepMap, states: list[CellState], key: str) -> None:
    """A stopped candidate counts with its last score, and one that diverged as the worst."""
    log, search, scores = SearchLog.load(store, sweep.name, key), sweep.searches[key], {}
    for state in states:
        if (candidate := state.record.candidate) and candidate.search == key:
            stop = candidate.stop
            scores[candidate.number] = (
                (math.nan if stop.diverged else stop.score) if stop else state.metric(search.metric)
            )
    log.drawn.append(optuna_draw(search, log.drawn, [scores.get(n) for n in range(1, len(log.drawn) + 1)]))
    log.save(store, sweep.name, key)


def goes_on(store: Store, sweep: SweepMap, record: CellRecord, rung: Rung) -> bool:
    """A candidate that was restarted may come to a rung again."""
    key, number = _candidate(record).search, _candidate(record).number
    log = SearchLog.load(store, sweep.name, key)
    if rung.score is None or any((one.candidate, one.epoch) == (number, rung.epoch) for one in log.scores):
        return number not in log.stops
    log.scores.append(RungScore(number, rung.epoch, rung.score))
    if math.isnan(rung.score) or not asha_lets_go_on(sweep.searches[key], log.scores):
        log.stops[number] = Stop(rung.epoch, rung.curve)
    log.save(store, sweep.name, key)
    return number not in log.stops


def record_divergence(store: Store, sweep: SweepMap, record: CellRecord, cause: str, curve: Curve) -> None:
    key, epochs = _candidate(record).search, sum(p["phase"] == "masked" and p["epoch"] % 1 == 0 for p in curve)
    log = SearchLog.load(store, sweep.name, key)
    log.stops[_candidate(record).number] = Stop(epochs, curve, cause)
    log.save(store, sweep.name, key)


def discard_checkpoint(store: Store, record: CellRecord) -> None:
    store.files.delete(layout.work_folder(record.training or record.id))


def forget_decisions(store: Store, sweep: SweepMap, redone: set[str]) -> None:
    """A candidate whose training is redone is judged afresh. What has been drawn stays."""
    for record in sweep.cells:
        if (candidate := record.candidate) and record.training in redone:
            log = SearchLog.load(store, sweep.name, candidate.search)
            log.scores = [score for score in log.scores if score.candidate != candidate.number]
            log.stops.pop(candidate.number, None)
            log.save(store, sweep.name, candidate.search)
