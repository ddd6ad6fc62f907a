"""A replica that runs checks instead of cells. It gets its device and its team just as a sweep's replica does."""

from functools import partial
from typing import TYPE_CHECKING

from orchestrator.cluster.replica import Replica
from tasks.checks.findings import Finding, finding_of

if TYPE_CHECKING:
    from tasks.checks.suite import Check


class Examiner(Replica):
    def _checks(self, proof: str | None) -> dict[str, "Check"]:
        from orchestrator.doctor.inputs import check_decoding, check_store
        from tasks.checks.suite import Check, device_checks

        device, launch = self._seat.device, self.launch
        checks = device_checks(device)
        checks.append(Check("decoding", [partial(check_decoding, device, launch.cpus)], "Reinstall Pillow."))
        if proof is not None:
            checks.append(
                Check(
                    "store",
                    [partial(check_store, launch.store, proof)],
                    "Give doctor the --store that your sweeps will use.",
                )
            )
        return {check.name: check for check in checks}

    def check_names(self, proof: str | None) -> list[str]:
        """`proof` is a file that the launcher has written to the store, if it could."""
        return list(self._checks(proof))

    def run_check(self, name: str, proof: str | None) -> Finding:
        return self._checks(proof)[name].run()

    def describe_device(self) -> Finding:
        import torch

        from tasks.devices import device_name

        def describe() -> str:
            device = self._seat.device
            if device.type != "cuda":
                return f"{device_name(device)}, torch {torch.__version__}"
            free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
            return f"{device_name(device)}, {free:.0f} of {total:.0f} GiB free, torch {torch.__version__}"

        return finding_of("device", describe, "Check the card with nvidia-smi.")

    def check_team(self) -> Finding:
        from tasks.checks.suite import team_check

        return team_check(self._seat.device, self._seat.team).run()
