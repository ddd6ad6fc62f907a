"""Starts replicas on a group of nodes, and has them run the checks of `masksweep doctor`."""

import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.actors import ReplicaHandle
from orchestrator.cluster.trial_replicas import CONNECTION_ADVICE
from orchestrator.cluster.trial_shape import Node, choose_shape
from orchestrator.console.terminal import count
from orchestrator.execute.doctor_requests import CheckTeam, DescribeDevice, NameChecks, RunCheck
from orchestrator.execute.executor import Demand
from orchestrator.execute.messages import Answer, ReplicaSettings
from orchestrator.execute.replica import Request
from orchestrator.execute.requests import JoinTeam, TakeDevice
from orchestrator.execute.step_sequence import PeersLost, RequestFailed, value_of
from orchestrator.sweep.resources import Resources
from tasks.checks.findings import Finding
from tasks.core.errors import one_line

T = TypeVar("T")
START_SECONDS = 120
JOIN_SECONDS = 180
CHECK_SECONDS = 600


class _NoAnswer(Exception):
    """Raised when a call to a replica times out or fails. Its text is the cause, worded for the user."""


def _result(call: "ray.ObjectRef[T]", seconds: float) -> T:
    try:
        return ray.get(call, timeout=seconds)
    except TimeoutError:
        raise _NoAnswer("no answer in time.") from None
    except ray.exceptions.RayError as error:
        raise _NoAnswer(one_line(getattr(error, "cause", None) or error)[-600:]) from None


def _answer(call: "ray.ObjectRef[Answer[T]]", seconds: float) -> T:
    try:
        return value_of(_result(call, seconds))
    except (RequestFailed, PeersLost) as error:
        raise _NoAnswer(str(error)) from None


def _finding(check: str, call: "ray.ObjectRef[Answer[Finding]]") -> Finding:
    try:
        return _answer(call, CHECK_SECONDS)
    except _NoAnswer as cause:
        return Finding(check, "FAILED", f"{cause} Ray's log may say more.")


@dataclass
class _Member:
    """One of the replicas that `masksweep doctor` starts, with the result of checking its device once known."""

    node: Node
    replica: ReplicaHandle
    settings: ReplicaSettings
    device: Finding | None = None

    @property
    def failed(self) -> bool:
        return self.device is not None and self.device.status == "FAILED"


class DoctorTeam:
    """The replicas that run the checks of `masksweep doctor`: one per GPU, or one per node if there are no GPUs.

    If that makes only one, two are started, so that the connection between replicas is checked too.
    """

    def __init__(self, nodes: list[Node], store: str, probe: str | None, scratch: str | None) -> None:
        self.nodes = nodes
        self.probe = probe
        self.scratch = scratch
        hosts = [node for node in nodes for _ in range(max(int(node.gpus), 1))]
        gpus = 1.0 if nodes[0].gpus else 0.0
        if len(hosts) == 1:
            hosts *= 2
            gpus /= 2
        self.members: list[_Member] = []
        for node in hosts:
            cpus = choose_shape(Resources(replicas=1 if node.gpus else hosts.count(node)), [node], Demand(1)).cpus
            replica = ReplicaHandle.start(0, gpus, NodeAffinitySchedulingStrategy(node.id, soft=False))
            self.members.append(_Member(node, replica, ReplicaSettings(store, cpus, gpus, scratch=scratch)))

    def run(self, heading: Callable[[str], None], show: Callable[[Finding], None]) -> None:
        """Run every check, passing each node's name to `heading` and each result to `show`. Then end the replicas."""
        try:
            self._take_devices()
            started = {node: self._start_checks(node) for node in self.nodes}  # all the nodes work at once
            for node, calls in started.items():
                heading(str(node))
                on_node = [member for member in self.members if member.node is node]
                for member in on_node[: max(int(node.gpus), 1)]:  # replicas that share a device are shown once
                    assert member.device is not None
                    show(member.device)
                for name, call in calls.items():
                    show(_finding(name, call))
            heading(f"A team of {len(self.members)} replicas on {count(len(self.nodes), 'node')}")
            show(self._team())
        finally:
            for member in self.members:
                member.replica.kill()

    def _take_devices(self) -> None:
        listens = [rank == 0 and not self.scratch for rank in range(len(self.members))]
        calls = [member.replica.locate(flag) for member, flag in zip(self.members, listens, strict=True)]
        locations = []
        deadline = time.monotonic() + START_SECONDS
        for member, call in zip(self.members, calls, strict=True):
            try:
                locations.append(_result(call, max(deadline - time.monotonic(), 1)))
            except _NoAnswer as cause:
                remedy = "Check that no other job holds its GPUs, and that masksweep's dependencies are installed."
                member.device = Finding("device", "FAILED", f"no replica started: {cause} {remedy}")
        started = [member for member in self.members if not member.failed]
        asked = [
            member.replica.ask(TakeDevice(member.settings, rank, locations)) for rank, member in enumerate(started)
        ]
        for member, answer in zip(started, asked, strict=True):
            try:
                _answer(answer, CHECK_SECONDS)
                member.device = _finding("device", member.replica.ask(DescribeDevice()))
            except _NoAnswer as cause:
                member.device = Finding("device", "FAILED", str(cause))

    def _start_checks(self, node: Node) -> "dict[str, ray.ObjectRef[Answer[Finding]]]":
        """Send every check to the node's first working replica, which runs them in turn. Return the calls by name."""
        for member in self.members:
            if member.node is node and not member.failed:
                try:
                    names = _answer(member.replica.ask(NameChecks(self.probe)), CHECK_SECONDS)
                    return {name: member.replica.ask(RunCheck(name, self.probe)) for name in names}
                except _NoAnswer as cause:
                    member.device = Finding("device", "FAILED", str(cause))
        return {}

    def _team(self) -> Finding:
        if any(member.failed for member in self.members):
            return Finding("collective", "warning", "not tried, because a device failed.")
        try:
            list(self._together(JoinTeam(uuid.uuid4().hex), JOIN_SECONDS))
            for finding in self._together(CheckTeam(), CHECK_SECONDS):
                if finding.status != "ok":
                    break
            return finding
        except _NoAnswer as cause:
            return Finding("collective", "FAILED", f"{cause} ({CONNECTION_ADVICE})")

    def _together(self, request: Request[T], seconds: float) -> Iterator[T]:
        """Send a request to every replica, and yield the results as they arrive, so that a failure shows at once."""
        calls = [member.replica.ask(request) for member in self.members]
        while calls:
            ready, calls = ray.wait(calls, timeout=seconds)
            if not ready:
                raise _NoAnswer(f"no answer in {seconds:.0f} s.")
            yield _answer(ready[0], seconds)
