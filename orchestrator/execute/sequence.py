"""The order of a cell's steps, and what a failure means for the rest. It holds no model, and knows nothing of Ray.

It is written as generators that yield while they wait, so that a Tune trial can report in between.
"""

import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

from orchestrator.execute.board import Board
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
from orchestrator.store import layout
from orchestrator.store.claims import Claim, live_claims
from orchestrator.store.errors import StoreError
from orchestrator.store.steps import Store

T = TypeVar("T")
Waiting = Generator[None, None, T]
CLAIM_SECONDS = 1.0
HELPER_SECONDS = 0.2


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
    """Claims an assignment's steps and takes the replicas through them. A cell's errors are recorded, not raised.

    A helper claims no step. It only takes chunks, and the steps' owner waits for it before it joins them.
    """

    def __init__(self, assignment: Assignment, store: Store, replicas: Replicas, board: Board) -> None:
        self.assignment, self.store, self.replicas, self.board = assignment, store, replicas, board
        self._owner = assignment.number if assignment.helps is None else assignment.helps
        self._helping = f"helping {board.name} {self._owner} "
        keys = assignment.steps if assignment.helps is None else [f"{self._helping}{uuid.uuid4().hex}"]
        self.claim = Claim(store.files, keys)
        self.progress = TrialProgress()

    def run(self) -> Generator[None, None, None]:
        try:
            yield from self._own() if self.assignment.helps is None else self._help()
        finally:
            self.claim.release()

    def _own(self) -> Iterator[None]:
        steps, training = self.assignment.steps, self.assignment.training
        at_stake = steps
        try:
            yield from self._take_claim()
            self.progress.devices = yield from self.replicas.assemble()
            yield from self.replicas.ask(Begin(self.assignment.cell))
            (to_do,) = yield from self.replicas.ask(Survey(), only_first=True)
            if training is not None and training in to_do:
                self.progress.stage, at_stake = Stage.TRAINING, [training]
                yield from self._train()
                at_stake = steps
                (to_do,) = yield from self.replicas.ask(Survey(), only_first=True)
            self.progress.stage, at_stake = Stage.EVALUATING, [step for step in to_do if step in steps]
            for stage in (self._prepare, self._evaluate, self._finish):
                if at_stake:
                    yield from stage(at_stake)
                    at_stake = [step for step in at_stake if step not in self.progress.failures]
        except RequestFailed as error:
            if error.failure.diverged and self.assignment.rungs is not None:
                self.progress.diverged = error.failure.cause
            else:
                self._record(dict.fromkeys(at_stake, error.failure))
        except StoreError as error:
            self._record(dict.fromkeys(steps, Failure(str(error))))

    def _train(self) -> Iterator[None]:
        for epoch in self.assignment.rungs or ():
            self.progress.rung, *_ = yield from self.replicas.ask(Train(until=epoch))
            yield
            self.progress.rung = None
        yield from self.replicas.ask(Train())

    def _prepare(self, steps: list[str]) -> Iterator[None]:
        self._record(*(yield from self.replicas.ask(Prepare(steps), only_first=True)))

    def _take_chunks(self, steps: list[str]) -> Iterator[None]:
        request = Evaluate(steps, self.board, self._owner, self.assignment.cell.chunks)
        for failures in (yield from self.replicas.ask(request)):
            self._record(failures)

    def _evaluate(self, steps: list[str]) -> Iterator[None]:
        self.progress.open_steps = steps
        try:
            yield from self._take_chunks(steps)
        finally:
            self.progress.open_steps = []
        if not self.board.contested:
            return
        while any(key.startswith(self._helping) for holder in live_claims(self.store.files) for key in holder.keys):
            time.sleep(HELPER_SECONDS)
            yield
        # What fails in a helper's chunk, an audit above all, fails the step.
        self.progress.failures |= {step: cause for step in steps if (cause := self.store.failure(step))}
        for step in self.progress.failures:
            if self.store.files.is_file(layout.suspect_mark(step)):
                self.store.files.delete(layout.work_folder(step))

    def _finish(self, steps: list[str]) -> Iterator[None]:
        """Chunks that were taken and lost, with a replica that died, are done here."""
        self._record(*(yield from self.replicas.ask(Finish(steps), only_first=True)))

    def _help(self) -> Iterator[None]:
        """A helper that cannot work leaves the chunks to the owner."""
        with suppress(RequestFailed, StoreError):
            self.progress.devices = yield from self.replicas.assemble()
            yield from self._take_claim()
            # If a chunk is left, then the owner has not yet looked for helpers, and will see the claim.
            if not self.board.is_taken(self._owner, self.assignment.cell.chunks - 1):
                yield from self.replicas.ask(Begin(self.assignment.cell))
                self.progress.stage = Stage.EVALUATING
                yield from self._take_chunks(self.assignment.steps)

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
