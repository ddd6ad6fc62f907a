"""The list of a device's self-tests, as `masksweep doctor` and `make gpu-check` run them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tasks.checks.findings import Finding, finding_of
from tasks.checks.scoring_checks import check_certificates, check_compiling, check_search
from tasks.checks.specimens import FAMILIES
from tasks.checks.token_checks import check_dropping
from tasks.checks.training_checks import check_training
from tasks.training.team import Team

DISTRUST = "Do not trust results from this device. Update its driver and PyTorch, and report this line if it stays."
AVOID_MIXED = "Keep to precision: fp32 on this device."
UNCOMPILED = (
    "Sweeps go on uncompiled, and so more slowly. Check the compiler, Triton and Python's headers (python3-dev)."
)


@dataclass(frozen=True)
class Check:
    """A named self-test of a device.

    Each of `parts` is a function that returns a line on what it measured, or raises if it fails. `remedy` is the advice
    that the user is given after a failure.
    """

    name: str
    parts: Sequence[Callable[[], str]]
    remedy: str

    def run(self) -> Finding:
        """Run the check's parts in order, stopping at the first that fails, and return the outcome."""
        return finding_of(self.name, lambda: "; ".join(part() for part in self.parts), self.remedy)


def device_checks(device: torch.device) -> list[Check]:
    """Return the self-tests for a device: training, mask search, certification, token dropping and compilation."""
    checks = []
    for precision, mixed, remedy in (("float32", False, DISTRUST), ("mixed", True, AVOID_MIXED)):
        for name, check in (
            ("training", check_training),
            ("search", check_search),
            ("certificate", check_certificates),
        ):
            parts = [partial(check, family, device, mixed) for family in FAMILIES]
            checks.append(Check(f"{name}, {precision}", parts, remedy))
        parts = [partial(check_dropping, device, mixed, windows) for windows in (None, "12x1")]
        checks.append(Check(f"tokens and windows, {precision}", parts, remedy))
    checks.append(Check("micro-batches", [partial(check_training, "ViT", device, micro_batch=5)], DISTRUST))
    # Sweeps compile only for CUDA. One case on a CPU shows that the compiler works.
    compiled = {"cuda": [("ViT", False), ("ViT", True), ("CNN", False)], "cpu": [("ViT", False)]}.get(device.type, [])
    for precision, mixed in (("float32", False), ("mixed", True)):
        parts = [partial(check_compiling, family, device, half) for family, half in compiled if half == mixed]
        if parts:
            checks.append(Check(f"torch.compile, {precision}", parts, UNCOMPILED))
    return checks


def team_check(device: torch.device, team: Team) -> Check:
    """Return a self-test of data-parallel training, which all the model's replicas must run at the same time."""
    backend = f"{torch.distributed.get_backend()}, {team.size} replicas"
    parts: list[Callable[[], str]] = [partial(check_training, family, device, team=team) for family in FAMILIES]
    return Check("collective", [lambda: backend, *parts], "Keep to resources.replicas=1, and report this line.")
