"""The order of a cell's steps, and what a failure means for the rest. It holds no model, and knows nothing of Ray.

It is written as generators that yield while they wait, so that a Tune trial can report in between.
"""

import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

from orchestrator.execute.messages import (
    Answer,
    Assignment,
    Done,
    Failure,
    Failures,
    Stage,
    StopRequested,
    TeamLost,
    TrialProgress,
)
from orchestrator.execute.replica import Request
from orchestrator.execute.requests import Begin, Evaluate, Finish, Prepare, Survey, Train
from orchestrator.store.claims import Claim
from orchestrator.store.files import StoreError
from orchestrator.store.steps import Store

T = TypeVar("T")
Waiting = Generator[None, None, T]
CLAIM_SECONDS = 1.0


class RequestFailed(Exception):
    """A replica answered with a `Failure`."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


class PeersLost(Exception):
    """A collective failed, so the trial must start again. The text is NCCL's or gloo's own."""


def value_of(answer: Answer[T]) -> T:
    match answer:
        case Done():
            return answer.value
        case Failure():
            raise RequestFailed(answer)
        case TeamLost():
            raise PeersLost(answer.cause)
    raise StopRequested


class Replicas(Protocol):
    """A cell's replicas, wherever they are. Each method raises as `value_of` does."""

    def assemble(self) -> Waiting[list[str]]:
        """Have them ready, and return their devices' names."""

    def ask(self, request: Request[T], only_first: bool = False) -> Waiting[list[T]]: ...


class StepSequence:
    """Claims an assignment's steps and takes the replicas through them. A cell's errors are recorded, not raised."""

    def __init__(self, assignment: Assignment, store: Store, replicas: Replicas) -> None:
        self.assignment, self.store, self.replicas = assignment, store, replicas
        self.claim = Claim(store.files, assignment.steps)
        self.progress = TrialProgress()

    def run(self) -> Iterator[None]:
        steps, training = self.assignment.steps, self.assignment.training
        at_stake = steps
        try:
            yield from self._take_claim()
            self.progress.devices = yield from self.replicas.assemble()
            yield from self.replicas.ask(Begin(self.assignment.cell))
            (to_do,) = yield from self.replicas.ask(Survey(), only_first=True)
            if training is not None and training in to_do:
                self.progress.stage, at_stake = Stage.TRAINING, [training]
                yield from self.replicas.ask(Train())
                at_stake = steps
                (to_do,) = yield from self.replicas.ask(Survey(), only_first=True)
            self.progress.stage, at_stake = Stage.EVALUATING, [step for step in to_do if step in steps]
            for request in (Prepare, Evaluate, Finish):
                if at_stake:
                    for failures in (yield from self.replicas.ask(request(at_stake), request is not Evaluate)):
                        self._record(failures)
                    at_stake = [step for step in at_stake if step not in self.progress.failures]
        except RequestFailed as error:
            self._record(dict.fromkeys(at_stake, error.failure))
        except StoreError as error:
            self._record(dict.fromkeys(steps, Failure(str(error))))
        finally:
            self.claim.release()

    def _take_claim(self) -> Iterator[None]:
        while holder := self.claim.try_take():
            self.progress.stage, self.progress.waiting_for = Stage.WAITING, str(holder)
            time.sleep(CLAIM_SECONDS)
            yield
        self.progress.stage, self.progress.waiting_for = Stage.STARTING, ""

    def _record(self, failures: Failures) -> None:
        for step, failure in failures.items():
            self.progress.failures[step] = failure.cause  # the launcher hears of it even if the disk is full
            with suppress(StoreError):
                self.store.fail(step, failure.cause, failure.files)
