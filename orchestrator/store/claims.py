"""Claims: locks by which processes that share a store avoid doing the same work.

They use nothing but whole-file writes, so that they hold on NFS and object stores too. A claimant writes its own file
and then reads the others, and withdraws if a live one overlaps. Of two claimants that race, at least one sees the
other. A holder on this host is alive while its process is, and a holder elsewhere while it keeps rewriting its file.
"""

import json
import math
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.files import Files
from orchestrator.store.provenance import user_name

HEARTBEAT_SECONDS = 10.0
LEASE_SECONDS = 60.0
FORGOTTEN_SECONDS = 7 * 24 * 3600.0
PRUNING = "prune"  # the key that `prune` claims


@cache
def _machine() -> str:
    """Return a name for this machine that also tells apart containers which share a host name."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def _birth(pid: int) -> float | None:
    """Return the seconds from boot to a process's start, or None if the process has ended.

    This tells a process from a later one that has the same id.
    """
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None


@dataclass(frozen=True)
class Holder:
    """The content of a lock file in the store: what is locked, and by which user and process."""

    token: str
    keys: list[str]
    user: str
    machine: str
    pid: int
    birth: float
    since: str
    beat: int
    """The number of renewals. It is 0 while the process is still trying to acquire the claim."""

    @property
    def is_here(self) -> bool:
        """Whether the process that holds the lock runs on this machine, where it can be checked directly."""
        return self.machine == _machine()

    def __str__(self) -> str:
        return f"{self.user} on {self.machine.split()[0]} (process {self.pid}, since {self.since})"


def live_claims(files: Files, own: str | None = None, wanted: Collection[str] = ()) -> list[Holder]:
    """Return the holders of all locks that are in force in the store, apart from the caller's own.

    Args:
        files: The store's files.
        own: The token of a lock file that the caller has just written. If given, that file's modification time is used
            as the current time, and expired locks are deleted.
        wanted: The keys that the caller is trying to lock. An expired lock from another machine is deleted only if it
            covers one of these or is a week old, because its holder may be alive but cut off from the store.
    """
    entries = [entry for entry in files.entries(layout.CLAIMS) if entry.base_name.endswith(".json")]
    now = next((entry.mtime_ns / 1e9 for entry in entries if entry.base_name == f"{own}.json"), time.time())
    holders = []
    for entry in entries:
        token = entry.base_name.removesuffix(".json")
        if token == own:
            continue
        holder = _read_holder(files, token)
        if holder is None:
            continue
        age = now - entry.mtime_ns / 1e9
        if _is_alive(holder, age, files):
            holders.append(holder)
        elif own and (holder.is_here or age > FORGOTTEN_SECONDS or not set(wanted).isdisjoint(holder.keys)):
            files.delete(layout.claim(token))
            files.delete(layout.stall(token))
    return holders


def _read_holder(files: Files, token: str) -> Holder | None:
    """Read a lock file. Return None if the lock has just been released, or if the file is not a lock."""
    data = files.read(layout.claim(token))
    try:
        return Holder(**json.loads(data or b"null"))
    except (ValueError, TypeError):
        return None


def _is_alive(holder: Holder, age: float, files: Files) -> bool:
    """Return whether a lock is still in force, `age` seconds after its last renewal.

    A lock from this machine lasts as long as its process. One from another machine expires `LEASE_SECONDS` after its
    last renewal or the store's last outage, whichever is later, since nobody can renew a lock during an outage.
    """
    if holder.is_here:
        birth = _birth(holder.pid)
        return birth is not None and abs(birth - holder.birth) < 2
    return min(age, time.monotonic() - files.patience.last_outage) < LEASE_SECONDS


def stalls_of(files: Files, holders: list[Holder]) -> Iterator[tuple[Holder, str]]:
    """Yield each lock holder that reports making no progress or has stopped renewing its lock, with the reason."""
    entries = files.entries(layout.CLAIMS) if holders else []
    written = {f"{layout.CLAIMS}/{entry.base_name}": entry.mtime_ns / 1e9 for entry in entries}
    for holder in holders:
        if time.time() - written.get(layout.claim(holder.token), math.inf) > LEASE_SECONDS:
            yield holder, f"{holder} is stopped or frozen"
        elif layout.stall(holder.token) in written:
            stall = files.read(layout.stall(holder.token))
            if stall:
                yield holder, stall.decode(errors="replace")


class Claim:
    """An exclusive lock on a set of keys, such as the ids of trainings and evaluations, held as a file in the store.

    A background thread renews it until it is released. All keys are taken together or none is, so two processes never
    wait for each other.
    """

    def __init__(self, files: Files, keys: Iterable[str]) -> None:
        self.files = files
        self.keys = sorted(keys)
        self.token = uuid.uuid4().hex
        self.name = layout.claim(self.token)
        self.blocker: Holder | None = None
        """Who was in the way at the last `try_acquire`, if that failed."""
        self.lapsed = False
        """Whether the claim was lost while this process was frozen or cut off. The process must then stop its work."""
        self._since = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        self._renewed = 0.0
        self._stall: str | None = None
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_renewing, daemon=True)

    def _write(self, beat: int) -> bool:
        """Write the lock file, and return whether it was written. `beat` counts the renewals, and is 0 at first.

        A renewal is skipped if the file has gone, because that means another process found it expired and deleted it.
        """
        user = user_name() or "someone"
        pid = os.getpid()
        holder = Holder(self.token, self.keys, user, _machine(), pid, _birth(pid) or 0, self._since, beat)
        data = json.dumps(vars(holder)).encode()
        return self.files.write(self.name, data, unless=lambda: beat > 0 and not self.files.is_file(self.name))

    def _keep_renewing(self) -> None:
        beat = 1
        while not self._released.wait(HEARTBEAT_SECONDS):
            beat += 1
            with suppress(StoreError):
                if not self._renew(beat):
                    self.lapsed = True
                    return

    def _renew(self, beat: int) -> bool:
        """Rewrite the lock file to extend its lease, and return whether the lock is still held."""
        if not self._write(beat):
            return False
        is_late = time.time() - self._renewed > LEASE_SECONDS / 2
        self._renewed = time.time()
        # This process may have frozen just before the write, and lost the claim meanwhile.
        if is_late and any(rival.beat for rival in self._rivals()):
            self.files.delete(self.name)
            return False
        return True

    def _rivals(self) -> list[Holder]:
        holders = live_claims(self.files, self.token, self.keys)
        return [holder for holder in holders if not set(holder.keys).isdisjoint(self.keys)]

    def report_stall(self, stall: str | None) -> None:
        """Record why the lock's holder is making no progress, for `masksweep status`. None clears the record."""
        if stall == self._stall:
            return
        self._stall = stall
        with suppress(StoreError):
            if stall:
                self.files.write(layout.stall(self.token), stall.encode(errors="replace"))
            else:
                self.files.delete(layout.stall(self.token))

    def try_acquire(self) -> bool:
        """Try once to acquire the lock, and return whether that succeeded. If not, `blocker` says who holds it.

        A failure ends with a short random pause, so that two processes that raced do not race again.
        """
        try:
            self._write(0)
            self.blocker = next(iter(self._rivals()), None)
            if self.blocker:
                self.files.delete(self.name)
            else:
                self._write(1)
        except StoreError:
            self._withdraw()
            raise
        if self.blocker:
            time.sleep(random.SystemRandom().uniform(0.05, 0.5))
            return False
        self._renewed = time.time()
        self._heartbeat.start()
        return True

    def acquire_unless_held(self, waiting: Callable[[Holder], None]) -> Holder | None:
        """Acquire the lock and return None, or return the holder of a conflicting lock if that process is alive.

        To find out whether a holder on another machine is alive, this waits until it renews its lock or the lock
        expires. `waiting` is called once for each such holder.
        """
        first_beats: dict[str, int] = {}
        failures = 0
        while not self.try_acquire():
            holder = self.blocker
            assert holder is not None
            if holder.token not in first_beats:
                first_beats[holder.token] = holder.beat
                if not holder.is_here:
                    waiting(holder)
            failures += 1
            has_renewed = holder.beat != first_beats[holder.token]
            if has_renewed or (holder.is_here and failures > 2):  # the first failures may be only a race
                return holder
        return None

    def release(self) -> None:
        """Stop renewing the lock, and delete its file from the store."""
        self._released.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        self.report_stall(None)
        self._withdraw()

    def _withdraw(self) -> None:
        """Delete the lock file, and keep trying in the background if that fails.

        On this host, a file that stayed would keep the lock in force for as long as the process lives.
        """
        try:
            self.files.delete(self.name)
        except StoreError:
            again = threading.Timer(HEARTBEAT_SECONDS, self._withdraw)
            again.daemon = True
            again.start()
