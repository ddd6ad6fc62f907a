"""The `doctor` command: starts or joins Ray, has every node checked, and prints a line for each check."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from orchestrator.cluster.session import ray_session
from orchestrator.console.interruption import Interruption
from orchestrator.console.terminal import Terminal, count
from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.files import Files
from tasks.checks.findings import Finding
from tasks.core.cache import cache_folder

STYLES = {"ok": None, "warning": "yellow", "FAILED": "red"}


@contextmanager
def _probe_file(files: Files) -> Iterator[str]:
    """Write an empty file to the store and yield its name, so that each node can check that it sees the same store.

    The file, and any folders that were made for it, are removed when the block ends.
    """
    name = layout.new_probe()
    claims = Path(files.root, layout.CLAIMS)
    new = [folder for folder in (claims, *claims.parents) if files.local and not os.path.exists(folder)]
    try:
        files.write(name, b"")
        yield name
    finally:
        with suppress(StoreError, OSError):
            files.delete(name)
            for folder in new:
                folder.rmdir()


def examine(store: str, address: str | None, terminal: Terminal) -> int:
    """Run the checks of `masksweep doctor` and print their results. Return 1 if any failed, and otherwise 0.

    The checks are small real jobs. They run on this machine, or on every node of the cluster at `address`.
    """
    files = Files(store)
    totals = Counter[str]()
    log = cache_folder() / "doctor.log"

    def show(finding: Finding) -> None:
        totals[finding.status] += 1
        terminal.say(f"  {finding}", STYLES[finding.status])

    with Interruption(terminal), ExitStack() as stack:
        try:
            probe = stack.enter_context(_probe_file(files))
        except StoreError as error:
            show(Finding("store", "FAILED", str(error)))
            probe = None
        terminal.say(f"Checking with small real jobs, which takes a few minutes. Ray's log: {log}")
        send_held_output_to = stack.enter_context(terminal.hide_other_output())
        send_held_output_to(log)
        scratch = stack.enter_context(ray_session(address))
        from orchestrator.cluster.doctor_team import DoctorTeam
        from orchestrator.cluster.nodes import alive_nodes

        nodes = [node for node in alive_nodes() if node.cpus >= 1]
        if not nodes:
            show(Finding("cluster", "FAILED", "no node has a CPU for replicas. Start a worker, then try again."))
        elif address is None and not nodes[0].gpus and glob.glob("/dev/nvidia[0-9]*"):
            detail = "this machine has an NVIDIA card that Ray does not see, so sweeps would run on CPUs."
            show(Finding("device", "warning", f"{detail} Check nvidia-smi and CUDA_VISIBLE_DEVICES."))
        gpu_nodes = [node for node in nodes if node.gpus]
        cpu_nodes = [node for node in nodes if not node.gpus]
        shared_scratch = None if address else str(scratch)
        for group in (gpu_nodes, cpu_nodes):
            if group:
                DoctorTeam(group, files.location, probe, shared_scratch).run(terminal.say, show)
    summary = (
        f"{count(totals['ok'], 'check')} passed, {totals['FAILED']} failed, {count(totals['warning'], 'warning')}."
    )
    terminal.say(summary)
    return 1 if totals["FAILED"] else 0
