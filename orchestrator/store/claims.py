"""Who is working on what, with nothing but whole-file writes, so that it holds on NFS and object stores too.

A claimant writes its file and then reads the others; if any live one overlaps, it withdraws. Of two that race, at
least one sees the other. A holder on this host is alive while its process is; one elsewhere, while it keeps
rewriting its file.
"""

import getpass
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

HEARTBEAT_SECONDS = 10.0
LEASE_SECONDS = 60.0
FORGOTTEN_SECONDS = 7 * 24 * 3600.0
PRUNING = "prune"


@cache
def _machine() -> str:
    """Tells apart containers that share a host name but not their processes."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def _birth(pid: int) -> float | None:
    """Seconds from boot to the process's start, which tells a reused pid; None if it has ended."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None


@dataclass(frozen=True)
class Holder:
    token: str
    keys: list[str]
    user: str
    machine: str
    pid: int
    birth: float
    since: str
    beat: int
    """Counts the renewals. It is 0 while the claim is only being tried for."""

    @property
    def is_here(self) -> bool:
        return self.machine == _machine()

    def __str__(self) -> str:
        return f"{self.user} on {self.machine.split()[0]} (process {self.pid}, since {self.since})"


def live_claims(files: Files, own: str | None = None, wanted: Collection[str] = ()) -> list[Holder]:
    """The holders of all claims that are in force, apart from the caller's `own`.

    With `own`, time is told by that fresh file instead of this machine's clock, and dead claims are deleted. A holder
    elsewhere may only be cut off from the store, so its claim is deleted only if it holds one of the `wanted` keys.
    """
    entries = [entry for entry in files.entries(layout.CLAIMS) if entry.base_name.endswith(".json")]
    now = next((entry.mtime_ns / 1e9 for entry in entries if entry.base_name == f"{own}.json"), time.time())
    holders = []
    for entry in entries:
        token = entry.base_name.removesuffix(".json")
        holder = None if token == own else _read_holder(files, token)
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
    """None if the claim has just been released, or if the file is not a claim."""
    data = files.read(layout.claim(token))
    try:
        return Holder(**json.loads(data or b"null"))
    except (ValueError, TypeError):
        return None


def _is_alive(holder: Holder, age: float, files: Files) -> bool:
    """Nobody can renew a claim while the store is away, so after an outage every holder gets a new lease."""
    if holder.is_here:
        birth = _birth(holder.pid)
        return birth is not None and abs(birth - holder.birth) < 2
    return min(age, time.monotonic() - files.patience.last_outage) < LEASE_SECONDS


def stalls_of(files: Files, holders: list[Holder]) -> Iterator[tuple[Holder, str]]:
    """The holders that get nowhere, by their own account or because they have stopped renewing their claims."""
    entries = files.entries(layout.CLAIMS) if holders else []
    written = {f"{layout.CLAIMS}/{entry.base_name}": entry.mtime_ns / 1e9 for entry in entries}
    for holder in holders:
        if time.time() - written.get(layout.claim(holder.token), math.inf) > LEASE_SECONDS:
            yield holder, f"{holder} is stopped or frozen"
        elif (name := layout.stall(holder.token)) in written and (stall := files.read(name)):
            yield holder, stall.decode(errors="replace")


class Claim:
    """All of `keys` or none, so that two claimants never wait for each other."""

    def __init__(self, files: Files, keys: Iterable[str]) -> None:
        self.files, self.keys, self.token = files, sorted(keys), uuid.uuid4().hex
        self.name = layout.claim(self.token)
        self._since = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        self.lapsed = False
        """It was lost while its holder was frozen or cut off. The holder must stop."""
        self._renewed = 0.0
        self._stall: str | None = None
        self._released, self._heart = threading.Event(), threading.Thread(target=self._beat, daemon=True)

    def _write(self, beat: int) -> bool:
        """Whoever finds a claim expired deletes it. So a renewal is not written, and gives False, if it has gone."""
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = "someone"
        holder = Holder(
            self.token, self.keys, user, _machine(), os.getpid(), _birth(os.getpid()) or 0, self._since, beat
        )
        data = json.dumps(vars(holder)).encode()
        return self.files.write(self.name, data, unless=lambda: beat > 0 and not self.files.is_file(self.name))

    def _beat(self) -> None:
        beat = 1
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(StoreError):
                if not self._renew(beat := beat + 1):
                    self.lapsed = True
                    return

    def _renew(self, beat: int) -> bool:
        """Return whether the claim still holds."""
        if not self._write(beat):
            return False
        late, self._renewed = time.time() - self._renewed > LEASE_SECONDS / 2, time.time()
        if late and any(rival.beat for rival in self._rivals()):  # it may have frozen just before the write
            self.files.delete(self.name)
            return False
        return True

    def _rivals(self) -> list[Holder]:
        holders = live_claims(self.files, self.token, self.keys)
        return [holder for holder in holders if not set(holder.keys).isdisjoint(self.keys)]

    def report_stall(self, stall: str | None) -> None:
        """For `status` to show."""
        if stall != self._stall:
            with suppress(StoreError):
                name, self._stall = layout.stall(self.token), stall
                self.files.write(name, stall.encode(errors="replace")) if stall else self.files.delete(name)

    def try_take(self) -> Holder | None:
        """None if the claim is now ours; otherwise who is in the way."""
        try:
            self._write(0)
            holder = next(iter(self._rivals()), None)
            if holder:
                self.files.delete(self.name)
            else:
                self._write(1)
        except StoreError:
            self._withdraw()
            raise
        if holder:
            time.sleep(random.SystemRandom().uniform(0.05, 0.5))  # so that two who raced do not race again
            return holder
        self._renewed = time.time()
        self._heart.start()
        return None

    def take_unless_alive(self, waiting: Callable[[Holder], None]) -> Holder | None:
        """Like `try_take`, but a holder on another machine is watched until it shows life or its lease ends."""
        seen: dict[str, int] = {}
        sightings = 0
        while holder := self.try_take():
            if holder.token not in seen and not holder.is_here:
                waiting(holder)
            sightings += 1
            if seen.setdefault(holder.token, holder.beat) != holder.beat or (holder.is_here and sightings > 2):
                return holder
        return None

    def release(self) -> None:
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        self.report_stall(None)
        self._withdraw()

    def _withdraw(self) -> None:
        """Delete the claim's file, later if not now. On this host it would hold for as long as the process lives."""
        try:
            self.files.delete(self.name)
        except StoreError:
            again = threading.Timer(HEARTBEAT_SECONDS, self._withdraw)
            again.daemon = True
            again.start()
