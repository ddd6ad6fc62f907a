"""The requests that `masksweep doctor` sends to replicas, which are started and connected just as a sweep's are."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from orchestrator.execute.replica import Replica
from tasks.checks.findings import Finding, finding_of

if TYPE_CHECKING:
    from tasks.checks.suite import Check


def _checks(replica: Replica, probe: str | None) -> dict[str, "Check"]:
    """Return the checks of `masksweep doctor` that apply to a replica, by name.

    If `probe` is given, it names a test file in the store, and one check is that the replica can see that file.
    """
    from orchestrator.execute.input_checks import check_decoding, check_store
    from tasks.checks.suite import Check, device_checks

    device = replica.resources.device
    settings = replica.settings
    checks = device_checks(device)
    checks.append(Check("decoding", [partial(check_decoding, device, settings.cpus)], "Reinstall Pillow."))
    if probe is not None:
        remedy = "Give doctor the --store that your sweeps will use."
        checks.append(Check("store", [partial(check_store, settings.store, probe)], remedy))
    return {check.name: check for check in checks}


@dataclass(frozen=True)
class NameChecks:
    """Asks a replica for the names of the checks of `masksweep doctor` that apply to its device."""

    probe: str | None

    def run(self, replica: Replica) -> list[str]:
        return list(_checks(replica, self.probe))


@dataclass(frozen=True)
class RunCheck:
    """Asks a replica to run one of the checks of `masksweep doctor`, and to return the result."""

    name: str
    probe: str | None

    def run(self, replica: Replica) -> Finding:
        return _checks(replica, self.probe)[self.name].run()


@dataclass(frozen=True)
class DescribeDevice:
    """Asks a replica for its device's name, its free GPU memory and its version of PyTorch."""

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
    """Asks a replica to check, together with the replicas that it is connected to, that they can train as one."""

    def run(self, replica: Replica) -> Finding:
        from tasks.checks.suite import team_check

        return team_check(replica.resources.device, replica.resources.team).run()
