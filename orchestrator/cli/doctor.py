"""The `masksweep doctor` command, which checks that a machine or a cluster computes correct results."""

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import Address, StoreLocation, parse_address
from orchestrator.console.terminal import Terminal


def doctor(store: StoreLocation = DEFAULT_STORE, address: Address = None) -> None:
    """Check that this machine or cluster computes correct results.

    Every node is compared with plain computations on the CPU. The exit status is 1 if a check fails.
    """
    from orchestrator.store.files import absolute

    address, as_job = parse_address(address)
    if address and as_job:
        from orchestrator.cluster.jobs import JobOrder, submit

        raise typer.Exit(submit(JobOrder(), absolute(store), address, None, False, Terminal()))
    from orchestrator.run.doctor import examine

    raise typer.Exit(examine(store, address, Terminal()))
