"""The Ray Tune trial, which takes its replicas through a cell's steps and reports about once per second."""

import time
from typing import Any, TypedDict

from ray import tune

from orchestrator.cluster.session import restore_home
from orchestrator.cluster.trial_replicas import POLL_SECONDS, TrialReplicas, TrialSettings
from orchestrator.execute.messages import Assignment, Stage, TrialProgress
from orchestrator.execute.step_sequence import StepSequence
from orchestrator.store.outages import Patience
from orchestrator.store.steps import Store

ASSIGNMENT = "assignment"  # the key in a trial's config, beside the cell's settings
RETRIES = 3  # how often Tune restarts a trial that has lost a process
_REPORTED = ("epoch", "loss", "accuracy", "lr", "clean_accuracy", "certified_accuracy", "score")


class TrialResult(TypedDict):
    """The value that a trial returns to Ray Tune from each of its iterations."""

    done: bool
    progress: TrialProgress
    metrics: dict[str, object]
    """The latest point of the training curve."""


class Trial(tune.Trainable):
    """The Ray Tune trainable that trains and evaluates one cell at a time, reusing its replicas for the next.

    An error in a cell is recorded, and ends the trial normally. A dead process makes `step` raise, so that Tune starts
    the trial again, and it resumes from what the store holds.
    """

    def setup(self, config: dict[str, Any], settings: TrialSettings | None = None) -> None:
        assert settings is not None
        restore_home()
        self.settings = settings
        self.replicas = TrialReplicas(settings)
        patience = Patience(settings.replica.store_wait_seconds, in_a_hurry=self._asked_to_stop)
        self.store = Store(settings.replica.store, patience, must_exist=True)
        self._begin(config[ASSIGNMENT])

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Switch to the next cell's work, keeping the replicas that are already running."""
        self._pauses.close()  # a candidate that was stopped is still paused at its rung
        if self.replicas.monitor is not None:
            self.replicas.monitor.reset()
        self._begin(new_config[ASSIGNMENT])
        return True

    def step(self) -> TrialResult:  # type: ignore[override]
        """Advance the training or evaluations for about a second, and return a report of their progress."""
        progress = self.sequence.progress
        seconds_to_save = self.settings.board.seconds_to_save()
        if seconds_to_save is not None:
            self._save_and_stop(seconds_to_save)
            return _result(False, progress)  # it is not done, or Tune would start the next cell
        try:
            if self.sequence.claim.lapsed:
                raise RuntimeError("its claim lapsed while it was frozen or cut off from the store")
            done = self._advance()
            self._read_heartbeats(done)
        except BaseException:
            self.cleanup()
            raise
        if done and progress.failures and self.settings.shape.gpus:  # some CUDA errors spoil the process for good
            self.replicas.disband()
        return _result(done, progress)

    def cleanup(self) -> None:
        """End the trial's replicas, and release its lock on the cell's training and evaluations."""
        self.replicas.disband()
        self.sequence.claim.release()

    def _begin(self, assignment: Assignment) -> None:
        self.sequence = StepSequence(assignment, self.store, self.replicas, self.settings.board)
        self._pauses = self.sequence.run()

    def _advance(self) -> bool:
        """Run the trial's work until it next has to wait, and return whether it has reached its end."""
        try:
            next(self._pauses)
        except StopIteration:
            return True
        return False

    def _save_and_stop(self, seconds: float) -> None:
        """Give the replicas up to `seconds` to save their work, and then end them.

        Saving is not left to `cleanup`, because Tune allows that method only ten seconds.
        """
        progress = self.sequence.progress
        if progress.working and not self.replicas.save(seconds):
            progress.unsaved = True
        progress.stage = Stage.STOPPED
        self.cleanup()
        time.sleep(POLL_SECONDS / 4)  # Tune calls `step` again and again until the run ends

    def _read_heartbeats(self, done: bool) -> None:
        monitor = self.replicas.monitor
        if monitor is None:
            return
        monitor.poll()
        progress = self.sequence.progress
        progress.notes = monitor.notes()
        progress.stall = monitor.stall()
        progress.outage = monitor.outage()
        first = monitor.latest.get(0)
        if first is not None and progress.working:  # until then, the replicas still hold the previous cell
            progress.share = first.share
            progress.curve = first.curve
        if not done:
            self.sequence.claim.report_stall(progress.stall)

    def _asked_to_stop(self) -> bool:
        return self.settings.board.seconds_to_save() is not None


def _result(done: bool, progress: TrialProgress) -> TrialResult:
    curve = progress.rung.curve if progress.rung else progress.curve
    latest: dict[str, object] = dict(curve[-1]) if curve else {}
    metrics = {key: latest[key] for key in _REPORTED if latest.get(key) is not None}
    return TrialResult(done=done, progress=progress, metrics=metrics)
