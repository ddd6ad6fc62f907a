"""The `masksweep ui` command, which serves MLflow's web interface for the results in a store."""

import os
import socket
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import Overrides, StoreLocation, open_sweep
from orchestrator.console.terminal import Terminal
from orchestrator.tracking.connection import QUIET, Tracking, default_uri
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from orchestrator.results.opened_sweep import OpenedSweep
    from orchestrator.tracking.mirror import Mirror


def ui(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="The sweep to show. Default: every sweep in the store.")
    ] = None,
    overrides: Overrides = None,
    store: StoreLocation = DEFAULT_STORE,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to serve on, at 127.0.0.1.")] = 5000,
) -> None:
    """Browse results in MLflow's web interface.

    The MLflow database in the store is brought up to date first.
    """
    from orchestrator.results.opened_sweep import OpenedSweep

    sweeps = [open_sweep(file, overrides, store)] if file else OpenedSweep.all_in(store)
    _serve(sweeps, port, Terminal())


def _print_links(mirrors: list["Mirror"], server: str, terminal: Terminal) -> None:
    """Print direct links to each sweep's runs and report in MLflow's web interface.

    MLflow's front page is not linked, because it asks for traces and shows no runs.
    """
    terminal.say("MLflow is starting (Ctrl-C stops it).")
    for mirror in mirrors:
        terminal.say(f"Runs of {mirror.sweep.name}: {server}{mirror.runs_page}")
        page = mirror.report_page
        link = server + page if page else "none yet; see masksweep report"
        terminal.say(f"  its report: {link}")


def _serve(sweeps: list["OpenedSweep"], port: int, terminal: Terminal) -> None:
    """Replace this process with MLflow's server, so that any signal sent to the command reaches the server."""
    from orchestrator.tracking.mirror import sync_sweep

    if not sweeps:
        raise InputError("the store holds no sweep yet. Run one first.")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(f"port {port} is taken. Choose another with --port.") from error
    _print_links([sync_sweep(sweep, Tracking()) for sweep in sweeps], f"http://127.0.0.1:{port}/", terminal)
    uri = default_uri(sweeps[0].store)
    options = ["--backend-store-uri", uri, "--registry-store-uri", uri, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, "-P", "-m", "mlflow", "server", *options, "--workers", "1", "--no-serve-artifacts"]
    command += ["--uvicorn-opts", "--log-level warning"]  # a log line per request would bury the links
    os.chdir(sweeps[0].store.files.local_folder())
    os.execve(sys.executable, command, environment)
