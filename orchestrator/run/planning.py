"""Planning in a process of its own, so that Ray or MLflow can start meanwhile.

Nearly all of planning's time goes to importing PyTorch and timm. Every run plans afresh: nothing here is a cache.
"""

import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, cast

from orchestrator.console.environment import environment
from orchestrator.console.interruption import leave_signals_to_the_launcher
from orchestrator.console.terminal import Terminal
from orchestrator.store.errors import StoreAway
from orchestrator.sweep.document import Document
from tasks.core.errors import InputError, MasksweepError

if TYPE_CHECKING:  # this module imports little, so that planning can begin before the launcher's own imports
    from orchestrator.plan.packed import PackedPlan
    from orchestrator.plan.packing import Packer
    from orchestrator.store.outages import Patience


def _packer(document: Document, store: str, may_be_elsewhere: bool, patience: "Patience") -> "Packer":
    from orchestrator.plan.packing import Packer
    from orchestrator.store.steps import Store

    return Packer(document, Store(store, patience), Terminal().say, may_be_elsewhere)


def _has_searches(answer: object) -> bool:
    return bool(getattr(getattr(answer, "sweep", None), "searches", None))


def _plan_and_send(document: Document, make_packer: Callable[["Patience"], "Packer"], pipe: Connection) -> None:
    """Plan once or, for a sweep with searches, as often as the launcher asks.

    While it waits for the store, it sends the reason as text.
    """

    def end_with_the_launcher() -> None:
        cast(multiprocessing.Process, multiprocessing.parent_process()).join()
        os._exit(1)

    leave_signals_to_the_launcher()
    threading.Thread(target=end_with_the_launcher, daemon=True).start()
    gc.set_threshold(100_000)  # imports and a large plan make many lasting objects
    from orchestrator.store.outages import Patience
    from orchestrator.sweep.resources import resources_of

    packer = cache(partial(make_packer, Patience(resources_of(document).store_wait_seconds, on_wait=pipe.send)))
    while True:
        try:
            answer: PackedPlan | Document | Exception = packer().packed()
        except (MasksweepError, OSError) as error:
            answer = error
        pipe.send(answer)
        if not _has_searches(answer) or not pipe.recv():
            break
    gc.freeze()  # or leaving would take a second


class Planning:
    """Begins at once. Where the science has been imported already there is nothing to overlap, so it plans in place."""

    def __init__(self, document: Document, store: str, may_be_elsewhere: bool) -> None:
        make_packer = partial(_packer, document, store, may_be_elsewhere)
        self.document, self.store = document, store
        self.apart = "timm" not in sys.modules
        self._last: PackedPlan | Document | Exception | None = None
        if not self.apart:
            self._packer = cache(make_packer)
            return
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_plan_and_send, args=(document, make_packer, theirs))
        with environment({"PYTHONSAFEPATH": "1"}):  # or a signal.py in the user's folder would shadow Python's
            self._process.start()
        theirs.close()

    def result(self, patience: "Patience") -> "PackedPlan | Document":
        """Wait for the plan. If its inputs are not on this machine, return the document to plan elsewhere instead."""
        if not self.apart:
            return self._packer(patience).packed()
        try:
            if self._last is not None:
                self._last = None
                self._pipe.send(True)
            self._last = answer = self._receive(patience)
        except (EOFError, OSError):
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

    def _receive(self, patience: "Patience") -> "PackedPlan | Document | Exception":
        while isinstance(answer := self._pipe.recv(), str):
            patience.on_wait(answer)
            if patience.in_a_hurry():
                raise StoreAway(answer)
        return answer

    def again(self, patience: "Patience") -> "PackedPlan":
        """For a sweep with searches: the plan as the store now has it."""
        return cast("PackedPlan", self.result(patience))

    def close(self) -> None:
        if self.apart:
            with suppress(OSError):
                self._pipe.send(False)
            self._process.join(0 if self._last is None else 5)
            self._process.kill()
            self._process.join()
