"""Hands the jobs to Ray Tune, and passes what the trials say on to a listener."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ray import tune

from orchestrator.cluster.replica import STOPPED, Launch
from orchestrator.cluster.trial import CONNECTING, SAVE_SECONDS, Job, PeersLost, Trial
from orchestrator.cluster.watch import SilentReplica
from orchestrator.store.files import Files, StoreError
from tasks.errors import one_line

RETRIES = 3


class Listener(Protocol):
    def news(self, job: int, news: dict[str, Any]) -> None: ...
    def retrying(self, job: int) -> None: ...
    def finished(self, job: int, lost: str | None) -> None: ...


class _Relay(tune.Callback):
    def __init__(self, listener: Listener, stopper: "_Stopper") -> None:
        self.listener, self.stopper = listener, stopper

    def __reduce__(self) -> Any:
        """Tune pickles its callbacks for a restore that is never used."""
        return tune.Callback, ()

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self.listener.news(trial.config["job"], json.loads(result["news"]))

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.stopper.working.discard(trial.trial_id)
        self.listener.retrying(trial.config["job"])

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.stopper.working.discard(trial.trial_id)
        self.listener.finished(trial.config["job"], None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.stopper.working.discard(trial.trial_id)
        self.listener.finished(trial.config["job"], why_given_up(trial.get_error()))


def nccl_complaint(log: Path, start: int) -> str:
    """NCCL's watchdog aborts a replica instead of raising, so its words are only in Ray's log, after byte `start`."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - (1 << 20)))
        lines = re.findall(rb"(?:NCCL error|nccl\w+Error|Watchdog caught|Last error:\s).*", file.read())
        return one_line(b" ".join(list(dict.fromkeys(lines))[-3:]).decode(errors="replace"))
    return ""


def why_given_up(error: BaseException | None) -> str:
    """The last failure in its own words, since only Ray and NCCL know whether memory or the network was at fault."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, PeersLost):
        return f"its replicas lost each other {RETRIES + 1} times: {cause} ({CONNECTING})"
    if isinstance(cause, SilentReplica):
        return (
            f"it was restarted {RETRIES} times, and still {cause}. If that is no fault, raise resources.stall_seconds."
        )
    return f"its processes died {RETRIES + 1} times. Ray said: {one_line(cause or 'nothing')[-1200:]}"


class _Stopper(tune.Stopper):
    """Once a stop is asked for, tells the trials, and lets Tune end when they have all saved."""

    def __init__(self, launch: Launch | None = None, stopping: Callable[[], bool] = bool) -> None:
        self.launch, self.stopping = launch, stopping
        self.working: set[str] = set()
        self.deadline: float | None = None

    def __reduce__(self) -> Any:
        return _Stopper, ()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        idle = result["done"] or json.loads(result["news"])["phase"] == STOPPED
        (self.working.discard if idle else self.working.add)(trial_id)
        return False

    def stop_all(self) -> bool:
        if self.launch is None or not self.stopping():
            return False
        if self.deadline is None:
            self.deadline = time.monotonic() + SAVE_SECONDS
            try:
                Files(self.launch.store).write(self.launch.stop_file, b"")
            except StoreError:
                self.working.clear()  # nothing could be saved either
        return not self.working or time.monotonic() > self.deadline


def run_jobs(
    launch: Launch,
    jobs: list[Job],
    most_at_once: int | None,
    scratch: Path,
    listener: Listener,
    stopping: Callable[[], bool],
) -> None:
    bundle = {"CPU": launch.cpus} | ({"GPU": launch.gpus} if launch.gpus else {})
    # The empty first bundle is the trial's own, and Ray drops it. PACK keeps replicas on one node where they fit.
    strategy = "STRICT_PACK" if launch.one_node else "PACK"
    placement = tune.PlacementGroupFactory([{}, *[bundle] * launch.replicas], strategy=strategy)
    stopper = _Stopper(launch, stopping)
    tune.run(
        tune.with_parameters(Trial, launch=launch, jobs=jobs),
        name="sweep",
        config={"job": tune.grid_search(list(range(len(jobs))))},
        resources_per_trial=placement,
        reuse_actors=True,
        max_concurrent_trials=most_at_once,
        max_failures=RETRIES,
        raise_on_failed_trial=False,
        storage_path=str(scratch / "tune"),
        stop=stopper,
        callbacks=[_Relay(listener, stopper)],
        verbose=0,
    )
