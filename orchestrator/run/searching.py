"""A run's part in its searches: drawing candidates, and stopping them. Each decision is saved before it is acted on."""

import math

from orchestrator.cluster.searching import asha_lets_go_on, optuna_draw
from orchestrator.execute.messages import Rung
from orchestrator.store import layout
from orchestrator.store.searches import Candidate, RungScore, SearchLog, SearchRecord, Stop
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


def _as_scores(ranks: list[list[float]], search: SearchRecord) -> list[float]:
    """Each rank's place among the others, since Tune compares single numbers. NaN for one that must not win."""
    places = sorted({tuple(rank) for rank in ranks})
    sign = 1 if search.higher_wins else -1
    return [sign * places.index(tuple(rank)) if rank else math.nan for rank in ranks]


def draw(store: Store, sweep: SweepMap, key: str) -> None:
    """Draw a search's next candidate.

    A stopped candidate counts as it ranked at its last rung. One that diverged or must not win counts as the worst.
    """
    log, search, ranks = SearchLog.load(store, sweep.name, key), sweep.searches[key], dict[int, list[float]]()
    for candidate in (cell.candidate for cell in sweep.cells if cell.candidate and cell.candidate.search == key):
        if merit := candidate.stop.merit if candidate.stop else candidate.merit:
            ranks[candidate.number] = merit["rank"]
        elif candidate.stop and candidate.stop.diverged:
            ranks[candidate.number] = []
    scores = dict(zip(ranks, _as_scores(list(ranks.values()), search), strict=True))
    log.drawn.append(optuna_draw(search, log.drawn, [scores.get(n) for n in range(1, len(log.drawn) + 1)]))
    log.save(store, sweep.name, key)


def _keeps_up(search: SearchRecord, scores: list[RungScore]) -> bool:
    """The decision on the last of the scores.

    ASHA compares only the candidates that may win. A constant one goes on only while all at its rung are constant, as
    they can be early in a training.
    """
    last = scores[-1]
    merits = {one.candidate: one.merit for one in scores if one.epoch == last.epoch and one.merit}
    ranks = {number: merit["rank"] for number, merit in merits.items() if merit["rank"]}
    if last.candidate not in ranks:
        return not ranks
    places = _as_scores(list(ranks.values()), search)
    return asha_lets_go_on(search, [RungScore(n, last.epoch, place) for n, place in zip(ranks, places, strict=True)])


def goes_on(store: Store, sweep: SweepMap, record: CellRecord, rung: Rung) -> bool:
    """Whether a candidate goes on from a rung. One that was restarted may come to a rung again."""
    key, number = _candidate(record).search, _candidate(record).number
    log = SearchLog.load(store, sweep.name, key)
    is_known = any((one.candidate, one.epoch) == (number, rung.epoch) for one in log.scores)
    if rung.score is None or rung.merit is None or is_known:
        return number not in log.stops
    log.scores.append(RungScore(number, rung.epoch, rung.score, rung.merit))
    if not _keeps_up(sweep.searches[key], log.scores):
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
