"""The order in which a trial runs a cell's steps, and what the failure of one means for the others.

The sequence holds no model and knows nothing of Ray. It is written as generators that yield whenever they have to wait,
so that the trial can report its progress in between.
"""

import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

from orchestrator.execute.chunk_board import ChunkBoard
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
from orchestrator.execute.requests import Begin, Evaluate, Finish, ListMissing, Prepare, Train
from orchestrator.store import layout
from orchestrator.store.claims import Claim, live_claims
from orchestrator.store.errors import StoreError
from orchestrator.store.steps import Store

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""A generator that yields for as long as it is waiting, and then returns a result."""

CLAIM_SECONDS = 1.0  # between attempts to claim steps that another run holds
HELPER_SECONDS = 0.2  # between checks whether a trial's helpers have finished


class RequestFailed(Exception):
    """Raised in a trial when one of its replicas has answered a request with a `Failure`."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


class PeersLost(Exception):
    """Raised in a trial whose replicas have lost contact with each other, so that Tune starts the trial again."""


def value_of(answer: Answer[T]) -> T:
    """Return the result in a replica's reply, or raise `RequestFailed`, `PeersLost` or `StopRequested`."""
    match answer:
        case Done():
            return answer.value
        case Failure():
            raise RequestFailed(answer)
        case TeamLost():
            raise PeersLost(answer.cause)
    raise StopRequested


class Replicas(Protocol):
    """The replicas that work on a cell together, as Ray actors or in this process.

    A request that does not succeed raises `RequestFailed`, `PeersLost` or `StopRequested`.
    """

    def assemble(self) -> Waiting[list[str]]:
        """Start the replicas if they are not running yet, and return the names of their devices."""

    def ask(self, request: Request[T], only_first: bool = False) -> Waiting[list[T]]:
        """Send a request to every replica, or only to the first, and return their results."""


class StepSequence:
    """Takes a trial's replicas through a cell's training and then its evaluations, holding a lock on that work.

    A cell's own errors are recorded in the store and in `progress`, and are not raised. A trial that only helps with
    another's evaluations does not lock them. It evaluates some chunks of their images, and the trial that owns them
    waits for it before joining the results.
    """

    def __init__(self, assignment: Assignment, store: Store, replicas: Replicas, board: ChunkBoard) -> None:
        self.assignment = assignment
        self.store = store
        self.replicas = replicas
        self.board = board
        self.progress = TrialProgress()
        self._is_helper = assignment.helps is not None
        self._owner = assignment.number if assignment.helps is None else assignment.helps
        # A helper's claim only shows the owner that it is still at work.
        self._helper_prefix = f"helping {board.name} {self._owner} "
        keys = [self._helper_prefix + uuid.uuid4().hex] if self._is_helper else assignment.steps
        self.claim = Claim(store.files, keys)

    def run(self) -> Generator[None, None, None]:
        """Run the trial's work to its end, yielding whenever `progress` can be reported."""
        try:
            if self._is_helper:
                yield from self._run_as_helper()
            else:
                yield from self._run_as_owner()
        finally:
            self.claim.release()

    def _run_as_owner(self) -> Iterator[None]:
        steps = self.assignment.steps
        training = self.assignment.record.training
        at_stake = steps  # the steps that fail if a request does
        try:
            yield from self._take_claim()
            self.progress.devices = yield from self.replicas.assemble()
            yield from self.replicas.ask(Begin(self.assignment.cell))
            (missing,) = yield from self.replicas.ask(ListMissing(), only_first=True)

            if training is not None and training in missing:
                self.progress.stage = Stage.TRAINING
                at_stake = [training]
                yield from self._train()
                at_stake = steps
                (missing,) = yield from self.replicas.ask(ListMissing(), only_first=True)

            self.progress.stage = Stage.EVALUATING
            at_stake = [step for step in missing if step in steps]
            for stage in (self._prepare, self._evaluate, self._finish):
                if at_stake:
                    yield from stage(at_stake)
                    at_stake = [step for step in at_stake if step not in self.progress.failures]
        except RequestFailed as error:
            if error.failure.diverged and self.assignment.record.candidate:
                self.progress.diverged = error.failure.cause
            else:
                self._record(dict.fromkeys(at_stake, error.failure))
        except StoreError as error:
            self._record(dict.fromkeys(steps, Failure(str(error))))

    def _run_as_helper(self) -> Iterator[None]:
        """Evaluate chunks of images for another trial. If this trial cannot, it leaves them all to the other."""
        with suppress(RequestFailed, StoreError):
            self.progress.devices = yield from self.replicas.assemble()
            yield from self._take_claim()
            # If a chunk is left, then the owner has not yet looked for helpers, and will see the claim.
            if not self.board.is_taken(self._owner, self.assignment.cell.chunks - 1):
                yield from self.replicas.ask(Begin(self.assignment.cell))
                self.progress.stage = Stage.EVALUATING
                yield from self._take_chunks(self.assignment.steps)

    def _train(self) -> Iterator[None]:
        """Train to the end. A tuning candidate pauses at set epochs to report its score, and may be stopped there."""
        candidate = self.assignment.record.candidate
        for epoch in candidate.rungs if candidate else []:
            rungs = yield from self.replicas.ask(Train(until=epoch))
            self.progress.rung = rungs[0]
            yield
            self.progress.rung = None
        yield from self.replicas.ask(Train())

    def _prepare(self, steps: list[str]) -> Iterator[None]:
        (failures,) = yield from self.replicas.ask(Prepare(steps), only_first=True)
        self._record(failures)

    def _evaluate(self, steps: list[str]) -> Iterator[None]:
        self.progress.open_steps = steps
        try:
            yield from self._take_chunks(steps)
        finally:
            self.progress.open_steps = []
        if not self.board.contested:
            return
        while self._has_helpers():
            time.sleep(HELPER_SECONDS)
            yield
        self._adopt_helpers_failures(steps)

    def _finish(self, steps: list[str]) -> Iterator[None]:
        (failures,) = yield from self.replicas.ask(Finish(steps), only_first=True)
        self._record(failures)

    def _take_chunks(self, steps: list[str]) -> Iterator[None]:
        request = Evaluate(steps, self.board, self._owner, self.assignment.cell.chunks)
        answers = yield from self.replicas.ask(request)
        for failures in answers:
            self._record(failures)

    def _has_helpers(self) -> bool:
        claimed = (key for holder in live_claims(self.store.files) for key in holder.keys)
        return any(key.startswith(self._helper_prefix) for key in claimed)

    def _adopt_helpers_failures(self, steps: list[str]) -> None:
        """Mark as failed each of these evaluations that failed in another trial that was helping with it.

        An evaluation can fail because an optimised computation disagreed with the plain one. Its partial results cannot
        be trusted then, so they are deleted.
        """
        for step in steps:
            cause = self.store.failure(step)
            if cause:
                self.progress.failures[step] = cause
        for step in self.progress.failures:
            if self.store.files.is_file(layout.suspect_mark(step)):
                self.store.files.delete(layout.work_folder(step))

    def _take_claim(self) -> Iterator[None]:
        while not self.claim.try_acquire():
            self.progress.stage = Stage.WAITING
            self.progress.waiting_for = str(self.claim.blocker)
            time.sleep(CLAIM_SECONDS)
            yield
        self.progress.stage = Stage.STARTING
        self.progress.waiting_for = ""

    def _record(self, failures: Failures) -> None:
        for step, failure in failures.items():
            self.progress.failures[step] = failure.cause  # so that the launcher hears of it even if the disk is full
            with suppress(StoreError):
                self.store.fail(step, failure.cause, failure.files)
