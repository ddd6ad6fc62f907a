"""A Tune trial: it runs one assignment's step sequence after another, and reports about once a second.

A cell's own error is recorded and ends the trial normally. A dead process raises, so that Tune starts the trial
again, from what the store holds.
"""

import time
from typing import Any, TypedDict

from ray import tune

from orchestrator.cluster.session import restore_home
from orchestrator.cluster.trial_replicas import POLL_SECONDS, TrialReplicas, TrialSettings
from orchestrator.execute.messages import Assignment, Stage, TrialProgress
from orchestrator.execute.sequence import StepSequence
from orchestrator.store.outages import Patience
from orchestrator.store.steps import Store

ASSIGNMENT = "assignment"  # in a trial's config, beside the cell's settings
_REPORTED = ("epoch", "loss", "accuracy", "lr", "clean_accuracy", "certified_accuracy", "score")


class TrialResult(TypedDict):
    done: bool
    progress: TrialProgress
    metrics: dict[str, object]
    """The curve's latest point."""


def _result(done: bool, progress: TrialProgress) -> TrialResult:
    curve = progress.rung.curve if progress.rung else progress.curve
    metrics = {key: value for key in _REPORTED if curve and (value := curve[-1].get(key)) is not None}
    return TrialResult(done=done, progress=progress, metrics=metrics)


class Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], settings: TrialSettings | None = None) -> None:
        assert settings is not None
        restore_home()
        self.settings, self.replicas = settings, TrialReplicas(settings)
        patience = Patience(settings.replica.store_wait_seconds, in_a_hurry=self._asked_to_stop)
        self.store = Store(settings.replica.store, patience, must_exist=True)
        self._begin(config[ASSIGNMENT])

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.steps.close()  # a candidate that was stopped is still at its rung
        if self.replicas.watch is not None:
            self.replicas.watch.forget()
        self._begin(new_config[ASSIGNMENT])
        return True

    def _begin(self, assignment: Assignment) -> None:
        self.sequence = StepSequence(assignment, self.store, self.replicas, self.settings.board)
        self.steps = self.sequence.run()

    def step(self) -> TrialResult:  # type: ignore[override]
        progress = self.sequence.progress
        seconds_to_save = self.settings.board.seconds_to_save()
        if seconds_to_save is not None:
            # Not left to `cleanup`, because Tune gives that only ten seconds.
            progress.unsaved |= progress.working and not self.replicas.save(seconds_to_save)
            progress.stage = Stage.STOPPED
            self.cleanup()
            time.sleep(POLL_SECONDS / 4)  # it stays alive, or Tune would start the next cell
            return _result(False, progress)
        try:
            if self.sequence.claim.lapsed:
                raise RuntimeError("its claim lapsed while it was frozen or cut off from the store")
            done = next(self.steps, True) is True
            self._look_at_replicas(done)
        except BaseException:
            self.cleanup()
            raise
        if done and progress.failures and self.settings.shape.gpus:  # some CUDA errors spoil the process for good
            self.replicas.disband()
        return _result(done, progress)

    def cleanup(self) -> None:
        self.replicas.disband()
        self.sequence.claim.release()

    def _look_at_replicas(self, done: bool) -> None:
        if (watch := self.replicas.watch) is None:
            return
        watch.poll()
        progress = self.sequence.progress
        progress.notes, progress.stall, progress.outage = watch.notes(), watch.stall(), watch.outage()
        if progress.working and 0 in watch.pulses:  # before that, they still hold the last cell
            progress.share, progress.curve = watch.pulses[0].share, watch.pulses[0].curve
        if not done:
            self.sequence.claim.report_stall(progress.stall)

    def _asked_to_stop(self) -> bool:
        return self.settings.board.seconds_to_save() is not None
