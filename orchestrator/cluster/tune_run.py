"""Feeds Ray Tune from a `WorkSource` as places come free, and passes on what the trials say."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.cluster.giving_up import RETRIES, why_given_up
from orchestrator.cluster.trial import ASSIGNMENT, Trial, TrialResult
from orchestrator.cluster.trial_replicas import TrialSettings
from orchestrator.execute.messages import Stage, WorkSource


@dataclass(frozen=True)
class Room:
    places: Callable[[], int]
    """How many trials can run at once, which changes with the cluster's nodes."""
    most: int
    """How many may be running or queued. An autoscaler grows the cluster for those that queue."""


@dataclass
class _Run:
    """What the parts that are handed to Tune have in common."""

    settings: TrialSettings
    source: WorkSource
    room: Room
    stopping: Callable[[], bool]
    seconds_to_save: Callable[[], float]
    unfinished: set[str] = field(default_factory=set)
    working: set[str] = field(default_factory=set)
    """The trials that have something to save."""


class _Part:
    def __init__(self, run: _Run) -> None:
        super().__init__()
        self.run = run

    def __reduce__(self) -> Any:
        """Tune copies and pickles its parts, for a restore that is never used."""
        return type(self).__bases__[1], ()


def _number(trial: TuneTrial) -> int:
    return trial.config[ASSIGNMENT].number


class _Feeder(_Part, Searcher):
    def suggest(self, trial_id: str) -> Any:
        run = self.run
        if run.stopping() or run.source.is_over():
            return Searcher.FINISHED
        if len(run.unfinished) >= run.room.most:
            return None
        if (assignment := run.source.take(len(run.unfinished) < max(run.room.places(), 1))) is None:
            return None if run.unfinished else Searcher.FINISHED
        run.unfinished.add(trial_id)
        return assignment.settings | {ASSIGNMENT: assignment}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _Judge(_Part, FIFOScheduler):
    """It hears every report but a trial's last."""

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        goes_on = self.run.source.progress(_number(trial), cast(TrialResult, result)["progress"])
        return self.CONTINUE if goes_on else self.STOP


class _Relay(_Part, tune.Callback):
    def __init__(self, run: _Run, from_nccl: Callable[[], str]) -> None:
        super().__init__(run)
        self.from_nccl = from_nccl

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.run.working.add(trial.trial_id)  # with warm replicas, it trains before it has said anything

    def on_trial_recover(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.run.working.discard(trial.trial_id)
        self.run.source.retrying(_number(trial))

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        if (last := cast(TrialResult, trial.last_result)["progress"]).rung is None:
            self.run.source.progress(_number(trial), last)
        self._finished(trial, None)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._finished(trial, why_given_up(trial.get_error(), self.from_nccl()))

    def _finished(self, trial: TuneTrial, given_up: str | None) -> None:
        self.run.working.discard(trial.trial_id)
        self.run.unfinished.discard(trial.trial_id)
        self.run.source.finished(_number(trial), given_up)


class _Stopper(_Part, tune.Stopper):
    """Once a stop is asked for, tells the trials, and lets Tune end when they have all saved."""

    deadline: float | None = None

    def __call__(self, trial_id: str, result: Any) -> bool:
        said: TrialResult = result
        idle = said["done"] or said["progress"].stage == Stage.STOPPED
        (self.run.working.discard if idle else self.run.working.add)(trial_id)
        return False

    def stop_all(self) -> bool:
        run = self.run
        if not run.stopping():
            return run.source.is_over()
        if self.deadline is None:
            seconds = run.seconds_to_save()
            self.deadline = time.monotonic() + seconds
            run.settings.board.request_stop(seconds)
        return not run.working or time.monotonic() > self.deadline


def run_trials(
    settings: TrialSettings,
    source: WorkSource,
    room: Room,
    scratch: Path,
    from_nccl: Callable[[], str],
    stopping: Callable[[], bool],
    seconds_to_save: Callable[[], float],
) -> None:
    shape, run = settings.shape, _Run(settings, source, room, stopping, seconds_to_save)
    bundle = {"CPU": shape.cpus} | ({"GPU": shape.gpus} if shape.gpus else {})
    # The empty first bundle is the trial's own, and Ray drops it. PACK keeps replicas on one node where they fit.
    placement = tune.PlacementGroupFactory(
        [{}, *[bundle] * shape.replicas], "STRICT_PACK" if shape.one_node else "PACK"
    )
    tune.run(
        tune.with_parameters(Trial, settings=settings),
        name="sweep",
        search_alg=_Feeder(run),
        scheduler=_Judge(run),
        num_samples=-1,
        resources_per_trial=placement,
        reuse_actors=True,
        max_failures=RETRIES,
        raise_on_failed_trial=False,
        storage_path=str(scratch / "tune"),
        trial_dirname_creator=lambda trial: trial.trial_id,  # not the user's names
        stop=_Stopper(run),
        callbacks=[_Relay(run, from_nccl)],
        verbose=0,
    )
