"""Planning in a process of its own, so that Ray or MLflow can start meanwhile.

Nearly all of planning's time goes to importing PyTorch and timm. Every run plans afresh: nothing here is a cache.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, cast

from orchestrator.console.environment import environment
from orchestrator.console.terminal import Terminal
from orchestrator.sweep.document import Document
from tasks.core.errors import InputError

if TYPE_CHECKING:  # this module imports little, so that planning can begin before the launcher's own imports
    from orchestrator.plan.packed import PackedPlan


def _plan(document: Document, store: str, may_be_elsewhere: bool) -> "PackedPlan | Document":
    from orchestrator.plan.packing import packed_plan
    from orchestrator.store.steps import Store

    return packed_plan(document, Store(store), Terminal().say, may_be_elsewhere)


def _plan_and_send(plan: Callable[[], "PackedPlan | Document"], pipe: Connection) -> None:
    def end_with_the_launcher() -> None:
        cast(multiprocessing.Process, multiprocessing.parent_process()).join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets it too
    threading.Thread(target=end_with_the_launcher, daemon=True).start()
    gc.set_threshold(100_000)  # imports and a large plan make many lasting objects
    try:
        answer: PackedPlan | Document | Exception = plan()
    except (InputError, OSError) as error:
        answer = error
    pipe.send(answer)
    gc.freeze()  # or leaving would take a second


class Planning:
    """Begins at once. Where the science has been imported already there is nothing to overlap, so it plans in place."""

    def __init__(self, document: Document, store: str, may_be_elsewhere: bool) -> None:
        plan = partial(_plan, document, store, may_be_elsewhere)
        self.document, self.store = document, store
        self.apart, self._answered = "timm" not in sys.modules, False
        if not self.apart:
            self._plan = plan()
            return
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe(duplex=False)
        self._process = spawn.Process(target=_plan_and_send, args=(plan, theirs))
        with environment({"PYTHONSAFEPATH": "1"}):  # or a signal.py in the user's folder would shadow Python's
            self._process.start()
        theirs.close()

    def result(self) -> "PackedPlan | Document":
        """The document to plan elsewhere, with the user's code as it is here, if its inputs are not here."""
        if not self.apart:
            return self._plan
        try:
            answer, self._answered = self._pipe.recv(), True
        except EOFError:
            self._process.join()
            if (code := self._process.exitcode or 1) > 0:  # it has printed its own traceback
                sys.exit(code)
            raise InputError(
                f"planning was ended by signal {-code}, as when memory runs out or a file crashes its reader. "
                "masksweep plan does the same work by itself."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self.apart:
            self._process.join(5 if self._answered else 0)
            self._process.kill()
            self._process.join()
