"""The arguments that several verbs take, and what they stand for."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.console.terminal import Terminal
from orchestrator.sweep.document import Document, overridden_keys
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from orchestrator.results.opened import OpenedSweep

File = Annotated[str, typer.Argument(metavar="FILE", help="A sweep file, or a shipped sweep's name such as demo.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Replace a value: train.lr=1e-4")]
StoreAt = Annotated[str, typer.Option("--store", envvar="MASKSWEEP_STORE", help="A path, s3:// or gs://.")]
TrackingUri = Annotated[
    str | None,
    typer.Option(
        "--tracking-uri", envvar="MLFLOW_TRACKING_URI", help="An MLflow server. Default: SQLite in the store."
    ),
]
UploadWeights = Annotated[
    bool, typer.Option(envvar="MASKSWEEP_UPLOAD_WEIGHTS", help="Whether a server's models get their weights.")
]
Address = Annotated[str | None, typer.Option(help="Join a cluster (auto, host:port) or submit a job (http://...).")]
Intervals = Annotated[bool, typer.Option(help="Whether tables show each value's 95% interval.")]
Figures = Annotated[int, typer.Option(min=0, help="The most figures to draw.")]
FIGURES = 24
STORE = "results"


def open_sweep(file: str, overrides: list[str] | None, store: str) -> "OpenedSweep":
    from orchestrator.results.opened import OpenedSweep

    opened = OpenedSweep.open(file, overrides or [], store)
    for note in opened.notes:
        Terminal().warn(note)
    given = set(overridden_keys(overrides or ()))
    if unsaid := sorted(set(opened.sweep.source.overridden if opened.sweep.source else ()) - given):
        Terminal().warn(f"these are the results of the latest run, which overrode {', '.join(unsaid)}.")
    return opened


def cluster_at(address: str | None) -> tuple[str | None, bool]:
    """For the verbs that use Ray: the cluster's address, or None for a private Ray; and whether it takes a job."""
    address = None if (address or "").strip() in ("", "local") else address  # Ray's own words for a new cluster
    as_job = (address or "").startswith(("http://", "https://"))
    if address and "://" in address and not as_job:
        raise InputError("--address takes auto, host:port, or the dashboard's http://host:8265.")
    if sys.platform == "win32":
        raise InputError(
            "masksweep does not run on native Windows. Use WSL: run wsl --install, and install masksweep inside it, "
            "where NVIDIA GPUs work too."
        )
    return address, as_job


def read_sweep(file: str, overrides: list[str] | None) -> Document:
    """With all checked that can be without the science."""
    document = Document.read(file, overrides or [])
    document.check()
    return document
