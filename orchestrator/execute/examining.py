"""The requests of `doctor`. They go to replicas that got their devices and their team just as a sweep's do."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from orchestrator.execute.replica import Replica
from tasks.checks.findings import Finding, finding_of

if TYPE_CHECKING:
    from tasks.checks.suite import Check


def _checks(replica: Replica, proof: str | None) -> dict[str, "Check"]:
    """`proof` is a file that the launcher has written to the store, if it could."""
    from orchestrator.execute.input_checks import check_decoding, check_store
    from tasks.checks.suite import Check, device_checks

    device, settings = replica.resources.device, replica.settings
    checks = device_checks(device)
    checks.append(Check("decoding", [partial(check_decoding, device, settings.cpus)], "Reinstall Pillow."))
    if proof is not None:
        remedy = "Give doctor the --store that your sweeps will use."
        checks.append(Check("store", [partial(check_store, settings.store, proof)], remedy))
    return {check.name: check for check in checks}


@dataclass(frozen=True)
class NameChecks:
    proof: str | None

    def run(self, replica: Replica) -> list[str]:
        return list(_checks(replica, self.proof))


@dataclass(frozen=True)
class RunCheck:
    name: str
    proof: str | None

    def run(self, replica: Replica) -> Finding:
        return _checks(replica, self.proof)[self.name].run()


@dataclass(frozen=True)
class DescribeDevice:
    def run(self, replica: Replica) -> Finding:
        import torch

        from tasks.core.devices import device_name

        def describe() -> str:
            device = replica.resources.device
            if device.type != "cuda":
                return f"{device_name(device)}, torch {torch.__version__}"
            free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
            return f"{device_name(device)}, {free:.0f} of {total:.0f} GiB free, torch {torch.__version__}"

        return finding_of("device", describe, "Check the card with nvidia-smi.")


@dataclass(frozen=True)
class CheckTeam:
    def run(self, replica: Replica) -> Finding:
        from tasks.checks.suite import team_check

        return team_check(replica.resources.device, replica.resources.team).run()
