"""Chooses which running evaluation an idle slot should help with, so that a sweep does not end on one long cell."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.execute.messages import Assignment, Stage, TrialProgress

COLD_START_SECONDS = 20  # about how long new replicas take to reach their first chunk


@dataclass
class RunningTrial:
    """What the trial queue knows about a trial that it has started: its work, its progress and its helper trials."""

    assignment: Assignment
    progress: TrialProgress = field(default_factory=TrialProgress)
    is_stopped: bool = False
    """Whether it is a tuning candidate that has been told to stop at a rung."""
    evaluating_since: float | None = None
    """When it was first seen to be taking chunks, by `time.monotonic`."""
    helpers: set[int] = field(default_factory=set)
    """The numbers of the trials that are sharing its evaluation."""
    wants_help: bool = True
    """False once a helper has returned, which means that no chunk is left or that helping does not work."""

    def update(self, progress: TrialProgress) -> None:
        """Keep the trial's latest progress report, and note the time if it has just begun evaluating."""
        self.progress = progress
        if not progress.open_steps:
            self.evaluating_since = None
        elif self.evaluating_since is None:
            self.evaluating_since = time.monotonic()

    @property
    def ended_early(self) -> bool:
        """Whether the trial ran a tuning candidate that was stopped for a poor score or whose loss diverged."""
        return self.is_stopped or self.progress.diverged is not None

    @property
    def is_past_unmasked(self) -> bool:
        """Whether the trial is beyond the first phase of training, which uses no masks.

        Other cells then stop waiting for it to store that phase, which it never does if it resumed from a later epoch.
        """
        curve = self.progress.curve
        return self.progress.stage == Stage.EVALUATING or (bool(curve) and curve[-1]["phase"] != "unmasked")


def most_in_need(trials: Iterable[RunningTrial], replicas_are_warm: bool) -> RunningTrial | None:
    """Choose the running trial whose evaluations a new trial should help with, or None if help would speed up none.

    Each running trial's remaining forward passes are divided by the number of trials already sharing that work, and the
    highest result wins. `replicas_are_warm` says that idle replicas are still running, so that the new trial would lose
    no time in starting.
    """
    worth_helping = [trial for trial in trials if _is_worth_helping(trial, replicas_are_warm)]
    return max(worth_helping, key=_passes_left_per_worker, default=None)


def _passes_left_per_worker(trial: RunningTrial) -> float:
    return trial.assignment.evaluation_passes * (1 - trial.progress.share) / (len(trial.helpers) + 1)


def _is_worth_helping(trial: RunningTrial, replicas_are_warm: bool) -> bool:
    if trial.evaluating_since is None or not trial.wants_help:
        return False
    chunks = trial.assignment.cell.chunks
    workers = len(trial.helpers) + 1
    share_left = 1 - trial.progress.share
    if share_left * chunks <= workers:
        return False
    share_done = max(trial.progress.share, 1 / chunks)
    seconds_left = (time.monotonic() - trial.evaluating_since) * share_left / share_done
    return replicas_are_warm or seconds_left / workers > COLD_START_SECONDS
