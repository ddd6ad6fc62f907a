"""Takes one team of examiners, spread over some nodes, through the checks."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.replica import OK, Launch
from orchestrator.cluster.sizing import Node, choose_shape
from orchestrator.cluster.trial import CONNECTING
from orchestrator.doctor.examiner import Examiner
from orchestrator.sweep.resources import Resources
from orchestrator.terminal import count
from tasks.checks.findings import Finding
from tasks.errors import one_line

START_SECONDS, JOIN_SECONDS, CHECK_SECONDS = 120, 180, 600


class _NoAnswer(Exception):
    """Why a call gave no result."""


def _result(call: Any, seconds: float) -> Any:
    try:
        return ray.get(call, timeout=seconds)
    except TimeoutError:
        raise _NoAnswer("no answer in time.") from None
    except ray.exceptions.RayError as error:
        raise _NoAnswer(one_line(getattr(error, "cause", None) or error)[-600:]) from None


def _answer(call: Any, seconds: float) -> Any:
    """The value of a `Replica.call`."""
    status, value = _result(call, seconds)
    if status != OK:
        raise _NoAnswer(value if isinstance(value, str) else value[0])
    return value


def _finding(check: str, call: Any) -> Finding:
    try:
        return _answer(call, CHECK_SECONDS)
    except _NoAnswer as cause:
        return Finding(check, "FAILED", f"{cause} Ray's log may say more.")


@dataclass
class _Member:
    node: Node
    actor: Any
    device: Finding | None = None

    @property
    def failed(self) -> bool:
        return self.device is not None and self.device.status == "FAILED"


class Visit:
    """A replica for each GPU, or for each node without any. A lone one is doubled, so that there is a team."""

    def __init__(self, nodes: list[Node], store: str, proof: str | None, scratch: str | None) -> None:
        self.nodes, self.proof, self.scratch = nodes, proof, scratch
        hosts, gpus = [node for node in nodes for _ in range(max(int(node.gpus), 1))], float(bool(nodes[0].gpus))
        if len(hosts) == 1:
            hosts, gpus = hosts * 2, gpus / 2
        self.members: list[_Member] = []
        for node in hosts:
            cpus = choose_shape(Resources(replicas=1 if node.gpus else hosts.count(node)), [node], cells=1).cpus
            no_sweep: dict[str, Any] = {"base": "", "plugins": {}, "checkpoint_seconds": 0, "stop_file": ""}
            launch = Launch(
                store, replicas=len(hosts), cpus=cpus, gpus=gpus, accelerate=True, scratch=scratch, **no_sweep
            )
            placement = NodeAffinitySchedulingStrategy(node.id, soft=False)
            actor: Any = ray.remote(Examiner).options(
                num_cpus=0, num_gpus=gpus, max_concurrency=4, scheduling_strategy=placement
            )
            self.members.append(_Member(node, actor.remote(launch)))

    def run(self, heading: Callable[[str], None], show: Callable[[Finding], None]) -> None:
        try:
            self._take_devices()
            started = {node: self._start_checks(node) for node in self.nodes}  # all the nodes work at once
            for node, calls in started.items():
                heading(str(node))
                for member in [member for member in self.members if member.node is node][: max(int(node.gpus), 1)]:
                    assert member.device is not None
                    show(member.device)
                for name, call in calls.items():
                    show(_finding(name, call))
            heading(f"A team of {len(self.members)} replicas on {count(len(self.nodes), 'node')}")
            show(self._team())
        finally:
            for member in self.members:
                ray.kill(member.actor)

    def _take_devices(self) -> None:
        listens = [rank == 0 and not self.scratch for rank in range(len(self.members))]
        calls = [member.actor.place.remote(flag) for member, flag in zip(self.members, listens, strict=True)]
        places, deadline = [], time.monotonic() + START_SECONDS
        for member, call in zip(self.members, calls, strict=True):
            try:
                places.append(_result(call, max(deadline - time.monotonic(), 1)))
            except _NoAnswer as cause:
                remedy = "Check that no other job holds its GPUs, and that masksweep's dependencies are installed."
                member.device = Finding("device", "FAILED", f"no replica started: {cause} {remedy}")
        started = [member for member in self.members if not member.failed]
        for rank, member in enumerate(started):
            ray.wait([member.actor.see_gpus.remote(rank, places)])
        for member, call in [(member, member.actor.call.remote("take_device")) for member in started]:
            try:
                _answer(call, CHECK_SECONDS)
                member.device = _finding("device", member.actor.call.remote("describe_device"))
            except _NoAnswer as cause:
                member.device = Finding("device", "FAILED", str(cause))

    def _start_checks(self, node: Node) -> dict[str, Any]:
        """On the node's first working replica, whose one thread takes them in turn."""
        for member in self.members:
            if member.node is node and not member.failed:
                try:
                    names = _answer(member.actor.call.remote("check_names", self.proof), CHECK_SECONDS)
                    return {name: member.actor.call.remote("run_check", name, self.proof) for name in names}
                except _NoAnswer as cause:
                    member.device = Finding("device", "FAILED", str(cause))
        return {}

    def _team(self) -> Finding:
        if any(member.failed for member in self.members):
            return Finding("collective", "warning", "not tried, because a device failed.")
        try:
            self._together("join", JOIN_SECONDS, uuid.uuid4().hex)
            return self._together("check_team", CHECK_SECONDS)
        except _NoAnswer as cause:
            return Finding("collective", "FAILED", f"{cause} ({CONNECTING})")

    def _together(self, method: str, seconds: float, *args: Any) -> Any:
        """Answers are read as they come, because the peers of a member that has failed wait for it."""
        calls, answer = [member.actor.call.remote(method, *args) for member in self.members], None
        while calls and getattr(answer, "status", "ok") == "ok":
            ready, calls = ray.wait(calls, timeout=seconds)
            if not ready:
                raise _NoAnswer(f"no answer in {seconds:.0f} s.")
            answer = _answer(ready[0], seconds)
        return answer
