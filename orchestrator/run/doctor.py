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
def _proof_in(files: Files) -> Iterator[str]:
    """A file for the nodes to find. Folders that were made for it go with it."""
    name, claims = layout.new_probe(), Path(files.root, layout.CLAIMS)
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
    """Returns the exit code."""
    files, totals, log = Files(store), Counter[str](), cache_folder() / "doctor.log"

    def show(finding: Finding) -> None:
        totals[finding.status] += 1
        terminal.say(f"  {finding}", STYLES[finding.status])

    with Interruption(terminal), ExitStack() as stack:
        try:
            proof = stack.enter_context(_proof_in(files))
        except StoreError as error:
            show(Finding("store", "FAILED", str(error)))
            proof = None
        terminal.say(f"Checking with small real jobs, which takes a few minutes. Ray's log: {log}")
        stack.enter_context(terminal.others_held())(log)
        scratch = stack.enter_context(ray_session(address))
        from orchestrator.cluster.checks import alive_nodes
        from orchestrator.cluster.examining import Examination

        nodes = [node for node in alive_nodes() if node.cpus >= 1]
        if not nodes:
            show(Finding("cluster", "FAILED", "no node has a CPU for replicas. Start a worker, then try again."))
        elif address is None and not nodes[0].gpus and glob.glob("/dev/nvidia[0-9]*"):
            detail = "this machine has an NVIDIA card that Ray does not see, so sweeps would run on CPUs."
            show(Finding("device", "warning", f"{detail} Check nvidia-smi and CUDA_VISIBLE_DEVICES."))
        for group in ([node for node in nodes if node.gpus], [node for node in nodes if not node.gpus]):
            if group:
                Examination(group, files.location, proof, None if address else str(scratch)).run(terminal.say, show)
    summary = (
        f"{count(totals['ok'], 'check')} passed, {totals['FAILED']} failed, {count(totals['warning'], 'warning')}."
    )
    terminal.say(summary)
    return 1 if totals["FAILED"] else 0
