"""A Tune trial: it claims one cell's steps and takes its replicas through them. It holds no model, and no state.

A cell's own error is recorded and ends the trial normally. A dead process raises, so that Tune starts the trial
again, from what the store holds.
"""

import json
import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.replica import BROKEN, FAILED, OK, STOPPED, Launch, Replica
from orchestrator.cluster.watch import Watch
from orchestrator.store.claims import Claim
from orchestrator.store.files import StoreError
from orchestrator.store.steps import Store

POLL_SECONDS = 1.0
SAVE_SECONDS = 80.0
JOIN_SECONDS = 600.0
CONNECTING = (
    "NCCL_DEBUG=INFO on the nodes says more, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose the network, and a "
    "container needs more than 64 MB of /dev/shm. resources.replicas=1 needs no connection."
)
WORKING = ("training", "evaluating")


@dataclass(frozen=True)
class Job:
    cell: bytes
    """Pickled apart, so that only replicas import torch and the plug-ins."""
    training: str | None
    steps: list[str]


class _CellFailed(Exception):
    pass


class PeersLost(Exception):
    """A collective failed. The text is NCCL's or gloo's own."""


class Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], launch: Launch | None = None, jobs: list[Job] | None = None) -> None:
        assert launch is not None and jobs is not None
        self.launch, self.jobs, self.store = launch, jobs, Store(launch.store)
        self.replicas: list[Any] = []
        self.devices: list[str] = []
        self.running: list[Any] = []
        self.watch: Watch | None = None
        self.claim: Claim | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.news: dict[str, Any] = {"phase": "starting", "failures": {}}
        self.course = self._course(self.jobs[new_config["job"]])
        return True

    def step(self) -> dict[str, Any]:
        if self._asked_to_stop():
            self._save()
            time.sleep(POLL_SECONDS / 4)  # it stays alive, or Tune would start the next cell
            return {"done": False, "news": json.dumps(self.news)}
        try:
            if self.claim is not None and self.claim.lapsed:
                raise RuntimeError("its claim lapsed while it was frozen or cut off from the store")
            done = next(self.course, True) is True
            self._look_at_team()
        except BaseException:
            self.cleanup()
            raise
        return {"done": done, "news": json.dumps(self.news)}

    def _look_at_team(self) -> None:
        if self.watch is None:
            return
        self.watch.poll()
        self.news |= {"notes": self.watch.notes(), "stall": self.watch.stall()}
        if self.news["phase"] in WORKING and 0 in self.watch.pulses:  # before that, they still hold the last cell
            self.news |= self.watch.pulses[0].progress
        if self.claim is not None:
            self.claim.report_stall(self.news["stall"])

    def cleanup(self) -> None:
        self._disband()
        self._release()

    def _asked_to_stop(self) -> bool:
        with suppress(StoreError):
            return self.store.files.read(self.launch.stop_file) is not None
        return False

    def _save(self) -> None:
        """Not left to `cleanup`, because Tune gives that only ten seconds."""
        if self.running and self.news["phase"] in WORKING:
            for replica in self.replicas:
                replica.stop.remote()
            try:
                answers = ray.get(self.running, timeout=min(SAVE_SECONDS, self.launch.stall_seconds))
                self.news["unsaved"] = any(status not in (OK, STOPPED) for status, _ in answers)
            except (ray.exceptions.RayError, TimeoutError):
                self.news["unsaved"] = True
        self.news["phase"] = STOPPED
        self.cleanup()

    def _disband(self) -> None:
        """Peers of a replica that has raised would sit in a collective for hours."""
        for replica in self.replicas:
            ray.kill(replica)
        self.replicas, self.running, self.watch = [], [], None

    def _release(self) -> None:
        if self.claim is not None:
            self.claim.release()
            self.claim = None

    def _wait(self, calls: list[Any], until: Any = lambda answer: False) -> Generator[None, None, list[Any]]:
        """The calls' answers, or as many as came until one that `until` accepts. Yields now and then, for Tune."""
        answers: dict[Any, Any] = {}
        self.running = list(calls)
        while self.running:
            ready, self.running = ray.wait(self.running, timeout=POLL_SECONDS)
            if not ready:
                yield
            elif until(answers.setdefault(ready[0], ray.get(ready[0]))):
                break
        return [answers[call] for call in calls if call in answers]

    def _assemble(self, steps: list[str]) -> Iterator[None]:
        launch, group = self.launch, ray.util.get_current_placement_group()
        assert group is not None
        actor = ray.remote(Replica).options
        self.replicas = [
            actor(
                num_cpus=launch.cpus,
                num_gpus=launch.gpus,
                max_concurrency=4,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank),
            ).remote(launch)
            for rank in range(launch.replicas)
        ]
        listens = [rank == 0 and launch.replicas > 1 and not launch.scratch for rank in range(launch.replicas)]
        places = yield from self._wait([r.place.remote(flag) for r, flag in zip(self.replicas, listens, strict=True)])
        self.watch = Watch(self.replicas, launch.stall_seconds)
        yield from self._wait([replica.see_gpus.remote(rank, places) for rank, replica in enumerate(self.replicas)])
        try:
            self.devices = yield from self._call(self.replicas, steps, "take_device")
            if launch.replicas > 1:
                yield from self._join(steps)
        except _CellFailed:
            self._disband()
            raise

    def _join(self, steps: list[str]) -> Iterator[None]:
        """If a team cannot form though all its members are alive, another try would fail in the same way."""
        deadline = time.monotonic() + JOIN_SECONDS
        try:
            for _ in self._call(self.replicas, steps, "join", uuid.uuid4().hex):
                if time.monotonic() > deadline:
                    raise PeersLost(f"no answer in {JOIN_SECONDS / 60:.0f} minutes")
                yield
        except PeersLost as error:
            yield from self._wait([replica.pulse.remote() for replica in self.replicas])  # raises if one has died
            self._record(dict.fromkeys(steps, (f"its replicas could not connect: {error} ({CONNECTING})", {})))
            raise _CellFailed from error

    def _call(self, replicas: list[Any], steps: list[str], method: str, *args: Any) -> Generator[None, None, list[Any]]:
        calls = [replica.call.remote(method, *args) for replica in replicas]
        answers = yield from self._wait(calls, until=lambda answer: answer[0] != OK)
        for status, value in answers:
            if status == FAILED:
                if len(replicas) > 1:
                    self._disband()
                self._record(dict.fromkeys(steps, value))
                raise _CellFailed
            if status == BROKEN:
                raise PeersLost(value)
        return [value for _, value in answers]

    def _record(self, failures: dict[str, tuple[str, dict[str, bytes]]]) -> None:
        for step, (cause, files) in failures.items():
            self.news["failures"][step] = cause  # the launcher hears of it even if the disk is full
            with suppress(StoreError):
                self.store.fail(step, cause, files)

    def _course(self, job: Job) -> Iterator[None]:
        self.claim = Claim(self.store.files, job.steps)
        try:
            while holder := self.claim.try_take():
                self.news["phase"] = f"waiting for {holder}"
                time.sleep(POLL_SECONDS)
                yield
            self.news["phase"] = "starting"
            if not self.replicas:
                yield from self._assemble(job.steps)
            self.news["devices"] = sorted(set(self.devices))
            yield from self._steps(job)
        except _CellFailed:
            pass
        except StoreError as error:
            self._record(dict.fromkeys(job.steps, (str(error), {})))
        finally:
            self._release()
        if self.news["failures"] and self.launch.gpus:  # some CUDA errors spoil the process for good
            self._disband()

    def _steps(self, job: Job) -> Iterator[None]:
        everyone, first = self.replicas, self.replicas[:1]
        yield from self._call(everyone, job.steps, "begin", job.cell)
        (todo,) = yield from self._call(first, job.steps, "survey")
        if job.training and job.training in todo:
            self.news["phase"] = "training"
            yield from self._call(everyone, [job.training], "train")
            (todo,) = yield from self._call(first, job.steps, "survey")
        self.news["phase"], todo = "evaluating", [step for step in todo if step in job.steps]
        for replicas, method, *args in (
            (first, "prepare"),
            (everyone, "evaluate", uuid.uuid4().hex),
            (first, "finish"),
        ):
            for failures in (yield from self._call(replicas, todo, method, todo, *args)) if todo else ():
                self._record(failures)
                todo = [step for step in todo if step not in failures]
