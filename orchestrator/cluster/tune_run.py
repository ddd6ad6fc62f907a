"""Hands the assignments to Ray Tune, and passes what the trials say on to a listener."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from orchestrator.cluster.giving_up import RETRIES, nccl_complaint, why_given_up
from orchestrator.cluster.trial import NUMBER, Trial, TrialResult
from orchestrator.cluster.trial_replicas import SAVE_SECONDS, TrialSettings
from orchestrator.execute.messages import Assignment, Listener, Stage
from orchestrator.store.files import Files, StoreError


class _Relay(tune.Callback):
    def __init__(self, listener: Listener, stopper: "_Stopper", from_nccl: Callable[[], str]) -> None:
        self.listener, self.stopper, self.from_nccl = listener, stopper, from_nccl

    def __reduce__(self) -> Any:
        """Tune pickles its callbacks for a restore that is never used."""
        return tune.Callback, ()

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.stopper.working.add(trial.trial_id)  # with warm replicas, it trains before it has said anything

    def on_trial_result(self, iteration: int, trials: Any, trial: TuneTrial, result: Any, **info: Any) -> None:
        self.listener.progress(trial.config[NUMBER], cast(TrialResult, result)["progress"])

    def on_trial_recover(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.stopper.working.discard(trial.trial_id)
        self.listener.retrying(trial.config[NUMBER])

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.stopper.working.discard(trial.trial_id)
        self.listener.finished(trial.config[NUMBER], None)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.stopper.working.discard(trial.trial_id)
        self.listener.finished(trial.config[NUMBER], why_given_up(trial.get_error(), self.from_nccl()))


class _Stopper(tune.Stopper):
    """Once a stop is asked for, tells the trials, and lets Tune end when they have all saved."""

    def __init__(self, settings: TrialSettings | None = None, stopping: Callable[[], bool] = bool) -> None:
        self.settings, self.stopping = settings, stopping
        self.working: set[str] = set()
        self.deadline: float | None = None

    def __reduce__(self) -> Any:
        return _Stopper, ()

    def __call__(self, trial_id: str, result: Any) -> bool:
        said: TrialResult = result
        idle = said["done"] or said["progress"].stage == Stage.STOPPED
        (self.working.discard if idle else self.working.add)(trial_id)
        return False

    def stop_all(self) -> bool:
        if self.settings is None or not self.stopping():
            return False
        if self.deadline is None:
            self.deadline = time.monotonic() + SAVE_SECONDS
            try:
                Files(self.settings.replica.store).write(self.settings.stop_file, b"")
            except StoreError:
                self.working.clear()  # nothing could be saved either
        return not self.working or time.monotonic() > self.deadline


def search_space(assignments: int) -> dict[str, object]:
    """Tune copies this for each trial. A range is copied at once, where a list would make starting quadratic."""
    return {NUMBER: tune.grid_search(range(assignments))}


def run_trials(
    settings: TrialSettings,
    assignments: list[Assignment],
    most_at_once: int | None,
    scratch: Path,
    log: Path,
    listener: Listener,
    stopping: Callable[[], bool],
) -> None:
    shape, stopper = settings.shape, _Stopper(settings, stopping)
    bundle = {"CPU": shape.cpus} | ({"GPU": shape.gpus} if shape.gpus else {})
    # The empty first bundle is the trial's own, and Ray drops it. PACK keeps replicas on one node where they fit.
    placement = tune.PlacementGroupFactory(
        [{}, *[bundle] * shape.replicas], "STRICT_PACK" if shape.one_node else "PACK"
    )
    tune.run(
        tune.with_parameters(Trial, settings=settings, assignments=assignments),
        name="sweep",
        config=search_space(len(assignments)),
        resources_per_trial=placement,
        reuse_actors=True,
        max_concurrent_trials=most_at_once,
        max_failures=RETRIES,
        raise_on_failed_trial=False,
        storage_path=str(scratch / "tune"),
        stop=stopper,
        callbacks=[_Relay(listener, stopper, partial(nccl_complaint, log, log.stat().st_size))],
        verbose=0,
    )
