"""The arguments and options that several commands share, and the functions that interpret them."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import STORE_VARIABLE
from orchestrator.console.terminal import Terminal
from orchestrator.sweep.document import Document, overridden_keys
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from orchestrator.results.opened_sweep import OpenedSweep

File = Annotated[
    str, typer.Argument(metavar="FILE", help="A sweep file, or the name of a shipped sweep, such as demo.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Values that replace those in the file, such as train.lr=1e-4."),
]
StoreLocation = Annotated[
    str,
    typer.Option("--store", envvar=STORE_VARIABLE, help="Where results are kept: a folder, or an s3:// or gs:// URI."),
]
TrackingUri = Annotated[
    str | None,
    typer.Option(
        "--tracking-uri",
        envvar="MLFLOW_TRACKING_URI",
        help="The MLflow server to log to. Default: a SQLite database in the store.",
    ),
]
UploadWeights = Annotated[
    bool,
    typer.Option(envvar="MASKSWEEP_UPLOAD_WEIGHTS", help="Whether to upload models' weights to the MLflow server."),
]
Address = Annotated[
    str | None,
    typer.Option(
        help="A Ray cluster to join (auto or host:port), or to submit a job to (http://host:8265). Default: start "
        "Ray on this machine."
    ),
]
Intervals = Annotated[bool, typer.Option(help="Whether tables show each value's 95% confidence interval.")]
Figures = Annotated[int, typer.Option(min=0, help="The maximum number of figures to draw.")]
DEFAULT_FIGURES = 24


def open_sweep(file: str, overrides: list[str] | None, store: str) -> "OpenedSweep":
    """Read a sweep's state from the store, and print warnings if its results may be outdated or wrong.

    There is also a warning if the latest run had `key=value` overrides that this command does not repeat.
    """
    from orchestrator.results.opened_sweep import OpenedSweep

    opened = OpenedSweep.open(file, overrides or [], store)
    for note in opened.notes:
        Terminal().warn(note)
    overridden_in_run = set(opened.sweep.source.overridden)
    not_repeated = sorted(overridden_in_run - set(overridden_keys(overrides or ())))
    if not_repeated:
        Terminal().warn(f"these are the results of the latest run, which overrode {', '.join(not_repeated)}.")
    return opened


def parse_address(address: str | None) -> tuple[str | None, bool]:
    """Interpret the --address option, and refuse to use Ray on native Windows.

    Returns the cluster's address, or None to start Ray on this machine; and whether to submit the work as a Ray job.
    """
    if address is None or address.strip() in ("", "local"):  # Ray's own words for a new cluster
        address = None
    as_job = address is not None and address.startswith(("http://", "https://"))
    if address and "://" in address and not as_job:
        raise InputError("--address takes auto, host:port, or the dashboard's http://host:8265.")
    if sys.platform == "win32":
        raise InputError(
            "masksweep does not run on native Windows. Use WSL: run wsl --install, and install masksweep inside it, "
            "where NVIDIA GPUs work too."
        )
    return address, as_job


def read_sweep(file: str, overrides: list[str] | None) -> Document:
    """Read a sweep file and check its name and top-level keys, which needs no slow import such as PyTorch."""
    document = Document.read(file, overrides or [])
    document.check()
    return document
