"""`masksweep doctor`"""

import typer

from orchestrator.cli.arguments import STORE, Address, StoreAt, cluster_at
from orchestrator.console.terminal import Terminal


def doctor(store: StoreAt = STORE, address: Address = None) -> None:
    """Check this machine, or every node of a cluster, against plain CPU results. Exits with 1 if a check fails."""
    from orchestrator.store.files import absolute

    address, as_job = cluster_at(address)
    if address and as_job:
        from orchestrator.cluster.jobs import JobOrder, submit

        raise typer.Exit(submit(JobOrder(), absolute(store), address, None, False, Terminal()))
    from orchestrator.run.doctor import examine

    raise typer.Exit(examine(store, address, Terminal()))
