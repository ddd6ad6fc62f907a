"""`masksweep ui`"""

import os
import socket
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.arguments import STORE, Overrides, StoreAt, open_sweep
from orchestrator.console.terminal import Terminal
from orchestrator.results.tracking.connection import QUIET, Tracking, default_uri
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from orchestrator.results.opened import OpenedSweep
    from orchestrator.results.tracking.mirror import Mirror


def ui(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="Default: every sweep in the store.")] = None,
    overrides: Overrides = None,
    store: StoreAt = STORE,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Bring the store's own MLflow database up to date, and serve MLflow's UI on it."""
    from orchestrator.results.opened import OpenedSweep

    _serve([open_sweep(file, overrides, store)] if file else OpenedSweep.all_in(store), port, Terminal())


def _say_where(mirrors: list["Mirror"], server: str, terminal: Terminal) -> None:
    """Never the server's own address or its list of experiments, where MLflow asks for traces and shows no runs."""
    terminal.say("MLflow is starting (Ctrl-C stops it).")
    for mirror in mirrors:
        name = mirror.sweep.name
        terminal.say(f"Runs of {name}: {server}{mirror.runs_page}")
        terminal.say(
            f"  its report: {server + page if (page := mirror.report_page) else 'none yet; see masksweep report'}"
        )


def _serve(sweeps: list["OpenedSweep"], port: int, terminal: Terminal) -> None:
    """Becomes the server, so that whatever stops this process stops it."""
    if not sweeps:
        raise InputError("the store holds no sweep yet. Run one first.")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(f"port {port} is taken. Choose another with --port.") from error
    _say_where([sweep.sync(Tracking()) for sweep in sweeps], f"http://127.0.0.1:{port}/", terminal)
    uri = default_uri(sweeps[0].store)
    options = ["--backend-store-uri", uri, "--registry-store-uri", uri, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, "-P", "-m", "mlflow", "server", *options, "--workers", "1", "--no-serve-artifacts"]
    command += ["--uvicorn-opts", "--log-level warning"]  # or a line for each request buries the address
    os.chdir(sweeps[0].store.files.local_folder())
    os.execve(sys.executable, command, environment)
