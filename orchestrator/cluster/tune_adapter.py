"""Makes Ray Tune run a `WorkSource`'s assignments.

Tune is given four small objects. A searcher takes assignments from the source. A scheduler passes on the trials'
reports, and stops those that the source says to stop. A callback tells the source when a trial restarts or ends. A
stopper ends the whole run.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.cluster.failure_messages import final_failure_message
from orchestrator.cluster.trial import ASSIGNMENT, RETRIES, Trial, TrialResult
from orchestrator.cluster.trial_replicas import TrialSettings
from orchestrator.execute.executor import WorkSource
from orchestrator.execute.messages import Stage


@dataclass
class TuneRun:
    """One call of `tune.run`, which runs all the work that a `WorkSource` hands out.

    It also holds the state that is shared by the searcher, scheduler, callback and stopper that it gives to Tune.
    """

    settings: TrialSettings
    source: WorkSource
    count_slots: Callable[[], int]
    """Returns how many trials can run at once."""
    most_trials: int
    """How many trials may be running or queued. An autoscaler grows the cluster for those that queue."""
    should_stop: Callable[[], bool]
    seconds_to_save: Callable[[], float]
    """Returns how long the trials may take to save their work once the run is stopping."""
    nccl_complaint: Callable[[], str]
    """Returns NCCL's errors from Ray's log, if there are any."""
    unfinished: set[str] = field(default_factory=set)
    """The ids of the trials that are running or queued."""
    working: set[str] = field(default_factory=set)
    """The ids of the trials that may have work to save."""

    def run(self, scratch: Path) -> None:
        """Run trials until no work is left or the run is stopped. Tune's own files go under `scratch`."""
        shape = self.settings.shape
        bundle: dict[str, float] = {"CPU": shape.cpus}
        if shape.gpus:
            bundle["GPU"] = shape.gpus
        # The empty first bundle is the trial's own, and Ray drops it. PACK keeps replicas on one node where they fit.
        bundles = [{}, *[bundle] * shape.replicas]
        tune.run(
            tune.with_parameters(Trial, settings=self.settings),
            name="sweep",
            search_alg=_AssignmentFeeder(self),
            scheduler=_ReportRelay(self),
            callbacks=[_LifecycleRelay(self)],
            stop=_RunStopper(self),
            num_samples=-1,
            resources_per_trial=tune.PlacementGroupFactory(bundles, "STRICT_PACK" if shape.one_node else "PACK"),
            reuse_actors=True,
            max_failures=RETRIES,
            raise_on_failed_trial=False,
            storage_path=str(scratch / "tune"),
            trial_dirname_creator=lambda trial: trial.trial_id,  # the user's names may not be valid in a path
            verbose=0,
        )


class _Hook:
    """The base of the searcher, scheduler, callback and stopper given to Tune. It holds their shared `TuneRun`."""

    def __init__(self, run: TuneRun) -> None:
        super().__init__()
        self.run = run

    def __reduce__(self) -> Any:
        """Pickle as an empty instance of Tune's base class. Tune saves its hooks for a restore that we never use."""
        return type(self).__bases__[1], ()


def _number(trial: TuneTrial) -> int:
    return trial.config[ASSIGNMENT].number


class _AssignmentFeeder(_Hook, Searcher):
    """A Ray Tune searcher whose "suggestions" are the next pieces of work that the run's `WorkSource` hands out."""

    def suggest(self, trial_id: str) -> Any:
        run = self.run
        if run.should_stop() or run.source.is_over():
            return Searcher.FINISHED
        if len(run.unfinished) >= run.most_trials:
            return None
        assignment = run.source.take(slot_is_free=len(run.unfinished) < max(run.count_slots(), 1))
        if assignment is None:
            return None if run.unfinished else Searcher.FINISHED
        run.unfinished.add(trial_id)
        return assignment.record.columns | {ASSIGNMENT: assignment}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _ReportRelay(_Hook, FIFOScheduler):
    """A Ray Tune scheduler that passes a trial's reports, except its last, to the `WorkSource`, which may stop it."""

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        continues = self.run.source.report(_number(trial), cast(TrialResult, result)["progress"])
        return self.CONTINUE if continues else self.STOP


class _LifecycleRelay(_Hook, tune.Callback):
    """A Ray Tune callback that tells the run's `WorkSource` when a trial restarts, ends or is abandoned."""

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.run.working.add(trial.trial_id)  # with warm replicas, it is training before its first report

    def on_trial_recover(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.run.working.discard(trial.trial_id)
        self.run.source.restarted(_number(trial))

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        last = cast(TrialResult, trial.last_result)["progress"]
        if last.rung is None:  # a report from a rung has been passed on already
            self.run.source.report(_number(trial), last)
        self._finished(trial, None)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._finished(trial, final_failure_message(trial.get_error(), self.run.nccl_complaint()))

    def _finished(self, trial: TuneTrial, error: str | None) -> None:
        self.run.working.discard(trial.trial_id)
        self.run.unfinished.discard(trial.trial_id)
        self.run.source.finished(_number(trial), error)


class _RunStopper(_Hook, tune.Stopper):
    """Ends Tune's run when all the work is done or, after an interruption, once every trial has saved its work."""

    deadline: float | None = None

    def __call__(self, trial_id: str, result: Any) -> bool:
        report: TrialResult = result
        if report["done"] or report["progress"].stage == Stage.STOPPED:
            self.run.working.discard(trial_id)
        else:
            self.run.working.add(trial_id)
        return False

    def stop_all(self) -> bool:
        run = self.run
        if not run.should_stop():
            return run.source.is_over()
        if self.deadline is None:
            seconds = run.seconds_to_save()
            self.deadline = time.monotonic() + seconds
            run.settings.board.request_stop(seconds)
        return not run.working or time.monotonic() > self.deadline
