"""Plans a sweep in a process of its own, so that the launcher can start Ray meanwhile and need never import PyTorch.

Nearly all of planning's time goes to importing PyTorch and timm. Every run plans afresh: nothing here is a cache.

This uses a plain pipe, because a `ProcessPoolExecutor` can neither report that its task is waiting for the store, nor
be ended at once on Ctrl-C, nor say which signal killed its worker.
"""

import gc
import multiprocessing
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, cast

from orchestrator.console.environment import environment
from orchestrator.console.interruption import leave_signals_to_the_launcher
from orchestrator.console.terminal import Terminal
from orchestrator.store.errors import StoreAway
from orchestrator.sweep.document import Document
from tasks.core.errors import InputError, MasksweepError

if TYPE_CHECKING:  # this module imports little, so that planning can begin before the launcher's own imports
    from orchestrator.plan.packed_plan import PackedPlan
    from orchestrator.store.outages import Patience


class PlannerProcess:
    """A child process that starts to plan a sweep at once. For a tuned sweep it stays alive, to plan it again."""

    def __init__(self, document: Document, store: str, may_be_elsewhere: bool) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = spawn.Pipe()
        self._is_planning = True
        self._process = spawn.Process(target=_serve_plans, args=(document, store, may_be_elsewhere, child_pipe))
        with environment({"PYTHONSAFEPATH": "1"}):  # or a signal.py in the user's folder would shadow Python's
            self._process.start()
        child_pipe.close()

    def plan(self, patience: "Patience") -> "PackedPlan":
        """Wait for the sweep's current plan, or raise the error that planning raised.

        `patience` is told whenever planning is waiting for the store, and decides whether to keep waiting.
        """
        try:
            if not self._is_planning:
                self._is_planning = True
                self._pipe.send(True)
            answer = self._receive(patience)
        except (EOFError, OSError):
            raise self._death() from None
        self._is_planning = False
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """End the process. It is given a moment to exit by itself, unless it is in the middle of planning."""
        with suppress(OSError):
            self._pipe.send(False)
        self._process.join(0 if self._is_planning else 5)
        self._process.kill()
        self._process.join()

    def _receive(self, patience: "Patience") -> "PackedPlan | Exception":
        while True:
            message = self._pipe.recv()
            if not isinstance(message, str):
                return message
            patience.on_wait(message)
            if patience.in_a_hurry():
                raise StoreAway(message)

    def _death(self) -> BaseException:
        """Return the exception to raise when the planning process has ended without sending a plan or an error."""
        self._process.join()
        code = self._process.exitcode or 1
        if code > 0:  # it has printed its own traceback
            return SystemExit(code)
        return InputError(
            f"planning was ended by signal {-code}, as when memory runs out or a file crashes its reader. "
            "masksweep plan does the same work by itself."
        )


def _serve_plans(document: Document, store: str, may_be_elsewhere: bool, pipe: Connection) -> None:
    """Plan a sweep in the child process, and send the plan or the error through `pipe`.

    A tuned sweep is planned again whenever the parent asks. While the store is unreachable, the reason is sent through
    the pipe as a string.
    """
    leave_signals_to_the_launcher()
    threading.Thread(target=_exit_with_the_launcher, daemon=True).start()
    gc.set_threshold(100_000)  # imports and a large plan make many lasting objects
    from orchestrator.plan.packed_plan import InputsElsewhere
    from orchestrator.planner import SweepPlanner
    from orchestrator.store.outages import Patience
    from orchestrator.store.steps import Store
    from orchestrator.sweep.resources import resources_of

    try:
        patience = Patience(resources_of(document).store_wait_seconds, on_wait=pipe.send)
        planner = SweepPlanner(document, Store(store, patience), Terminal().say, may_be_elsewhere)
        plan = planner.plan()
        pipe.send(plan)
        while plan.sweep.studies and pipe.recv():
            pipe.send(planner.plan())
    except (MasksweepError, OSError, InputsElsewhere) as error:
        pipe.send(error)
    gc.freeze()  # or exiting would take a second


def _exit_with_the_launcher() -> None:
    cast(multiprocessing.Process, multiprocessing.parent_process()).join()
    os._exit(1)
