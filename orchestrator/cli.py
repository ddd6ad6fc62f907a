"""The command line. Each verb imports what it needs, so that --help answers at once."""

import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.provenance import version
from orchestrator.terminal import Terminal, count, size
from tasks.errors import InputError

if TYPE_CHECKING:
    from orchestrator.opened import OpenedSweep

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

File = Annotated[
    str, typer.Argument(metavar="FILE", help="A sweep file, or a shipped sweep's name such as quickstart.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Replace a value: train.lr=1e-4")]
StoreAt = Annotated[str, typer.Option("--store", envvar="MASKSWEEP_STORE", help="A path, s3:// or gs://.")]
Tracking = Annotated[
    str | None,
    typer.Option(
        "--tracking-uri", envvar="MLFLOW_TRACKING_URI", help="An MLflow server. Default: SQLite in the store."
    ),
]
Address = Annotated[str | None, typer.Option(help="Join a cluster (auto, host:port) or submit a job (http://...).")]
STORE = "results"


def _opened(file: str, overrides: list[str] | None, store: str) -> "OpenedSweep":
    from orchestrator.opened import OpenedSweep
    from orchestrator.sweep.document import overridden_keys

    opened = OpenedSweep.open(file, overrides or [], store)
    for note in opened.notes:
        Terminal().warn(note)
    given = set(overridden_keys(overrides or ()))
    if unsaid := sorted(set(opened.sweep.source.overridden if opened.sweep.source else ()) - given):
        Terminal().warn(f"these are the results of the latest run, which overrode {', '.join(unsaid)}.")
    return opened


def _cluster(address: str | None) -> tuple[str | None, bool]:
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


def _show_version(asked: bool) -> None:
    if asked:
        print(f"masksweep {version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Sweeps of mask training, patch certification and occlusion studies. Start with: masksweep run quickstart"""


@app.command()
def run(
    file: File,
    overrides: Overrides = None,
    store: StoreAt = STORE,
    address: Address = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit the job and return.")] = False,
    redo: Annotated[
        list[str] | None,
        typer.Option(help="Run finished steps again: all, training, certify, greedy,seed=1 or a step's id."),
    ] = None,
    tracking_uri: Tracking = None,
) -> None:
    """Run the steps that the store lacks. Run it again to resume, retry or extend."""
    from orchestrator.store.files import absolute
    from orchestrator.sweep.document import Document

    address, as_job = _cluster(address)
    document = Document.read(file, overrides or [])
    if detach and not as_job:
        raise InputError("--detach needs a job: add --address http://HEAD:8265.")
    if address and as_job:
        from orchestrator.cluster.jobs import submit
        from orchestrator.sweep.grid import expand

        expand(document)
        raise typer.Exit(submit(document, absolute(store), address, tracking_uri, redo or [], detach, Terminal()))
    from orchestrator.running import run_sweep

    raise typer.Exit(run_sweep(document, store, address, tracking_uri, redo or [], Terminal()))


@app.command()
def plan(
    file: File,
    overrides: Overrides = None,
    store: StoreAt = STORE,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time a short probe, and estimate hours on this device.")
    ] = False,
    address: Annotated[
        str | None, typer.Option(help="The sweep is bound for a cluster, so paths may be missing here.")
    ] = None,
) -> None:
    """Check a sweep, and list its steps and their cost. Downloads nothing and starts no Ray."""
    from orchestrator.sweep.document import Document

    document = Document.read(file, overrides or [])
    from orchestrator.estimating import Stopwatch
    from orchestrator.plan_listing import show_plan
    from orchestrator.planning import make_plan
    from orchestrator.store.steps import Store
    from orchestrator.sweep.grid import expand

    planned = make_plan(expand(document))
    show_plan(Terminal(), planned, Store(store), Stopwatch(planned) if measure else None)
    if address is None and not all(missing.fetchable for missing in planned.missing):
        raise typer.Exit(2)


@app.command()
def doctor(store: StoreAt = STORE, address: Address = None) -> None:
    """Check this machine, or every node of a cluster, against plain CPU results. Exits with 1 if a check fails."""
    from orchestrator.store.files import absolute

    address, as_job = _cluster(address)
    if address and as_job:
        from orchestrator.cluster.jobs import submit

        raise typer.Exit(submit(None, absolute(store), address, None, [], False, Terminal()))
    from orchestrator.doctor.examining import examine

    raise typer.Exit(examine(store, address, Terminal()))


@app.command()
def status(file: File, overrides: Overrides = None, store: StoreAt = STORE) -> None:
    """Show each cell as done, running, failed (with the cause) or waiting."""
    from orchestrator.listings import show_status

    show_status(Terminal(), _opened(file, overrides, store).states)


@app.command()
def export(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .parquet or .csv file.")],
    overrides: Overrides = None,
    evaluation: Annotated[
        str | None, typer.Option(help="The kind, such as certify. Needed if the sweep has several.")
    ] = None,
    store: StoreAt = STORE,
) -> None:
    """Write an evaluation's per-image rows."""
    from orchestrator.results import export_rows

    rows = export_rows(_opened(file, overrides, store).image_rows(evaluation), output)
    Terminal().say(f"Wrote {count(rows, 'row')} to {output}")


@app.command()
def report(
    file: File,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder. Default: beside results.parquet.")
    ] = None,
    store: StoreAt = STORE,
    tracking_uri: Tracking = None,
) -> None:
    """Write tables, figures and one HTML page, from the store alone."""
    opened, terminal = _opened(file, overrides, store), Terminal()
    from orchestrator.report.page import write_report
    from orchestrator.tracking import BackgroundMirror

    terminal.say(f"Report: {write_report(opened, output)}")
    if not opened.store.files.read_only:
        BackgroundMirror(opened.store, opened.sweep, tracking_uri, terminal).finish(opened.states)


@app.command()
def ui(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="Default: every sweep in the store.")] = None,
    overrides: Overrides = None,
    store: StoreAt = STORE,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Bring the store's own MLflow database up to date, and serve MLflow's UI on it."""
    from orchestrator.opened import OpenedSweep
    from orchestrator.ui import serve

    serve([_opened(file, overrides, store)] if file else OpenedSweep.all_in(store), port, Terminal())


@app.command()
def sync(file: File, overrides: Overrides = None, store: StoreAt = STORE, tracking_uri: Tracking = None) -> None:
    """Rebuild MLflow's copy of a sweep from the store, with no duplicates."""
    opened = _opened(file, overrides, store)
    opened.sync(tracking_uri)
    Terminal().say(f"MLflow has {count(sum(state.started for state in opened.states), 'run')} of {opened.sweep.name}.")


@app.command("list")
def catalogue(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="Include this sweep's plug-ins.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the sweep file's JSON Schema instead.")] = False,
) -> None:
    """List strategies, evaluations, datasets and shipped sweeps, with their settings."""
    import json

    from orchestrator.plan_listing import show_catalogue
    from orchestrator.sweep.document import Document
    from orchestrator.sweep.grid import expand
    from orchestrator.sweep.schema import json_schema

    if file:
        expand(Document.read(file))
    print(json.dumps(json_schema(), indent=1)) if schema else show_catalogue(Terminal())


@app.command()
def init(file: Annotated[Path, typer.Argument(metavar="[FILE]")] = Path("sweep.yaml")) -> None:
    """Write a commented starter sweep, and the schema that editors check it with."""
    from orchestrator.starter import write_starter

    write_starter(file, Terminal())


@app.command()
def preview(
    file: File,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder for the pictures.")] = Path("preview"),
) -> None:
    """Draw what each strategy and occlusion does to a few images. Starts no Ray."""
    from orchestrator.preview import write_previews
    from orchestrator.sweep.document import Document

    write_previews(Document.read(file, overrides or []), output, Terminal())


@app.command("save-model")
def save_model(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    overrides: Overrides = None,
    cell: Annotated[str, typer.Option(help="Words of the cell's label, such as greedy,seed=1.")] = "",
    patch: Annotated[str | None, typer.Option(help="Default: that of the cell's finest certificate.")] = None,
    masks: Annotated[int | None, typer.Option(help="Masks a side. Default: as for --patch.")] = None,
    store: StoreAt = STORE,
) -> None:
    """Write a cell's weights, preprocessing and mask settings as a folder that timm loads."""
    opened = _opened(file, overrides, store)
    from orchestrator.saving import write_model

    Terminal().say(write_model(opened, cell, output, patch, masks))


@app.command()
def prune(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="Not needed: all the store's sweeps are kept.")
    ] = None,
    store: StoreAt = STORE,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """List the steps that no sweep uses, and delete them once confirmed."""
    from orchestrator.opened import existing_store
    from orchestrator.store.pruning import delete_unused, describe, unused

    opened, terminal = existing_store(store), Terminal()
    if not (found := unused(opened)):
        terminal.say("Nothing to prune.")
        return
    described = describe(opened, found)
    rows = [[key[:10], *described[key], size(total)] for key, total in found.items()]
    terminal.table(["unused", "cell", "kind", "size"], sorted(rows, key=lambda row: row[1:3]))
    if yes or (sys.stdin.isatty() and typer.confirm(f"Delete these {size(sum(found.values()))}?")):
        terminal.say(f"Freed {size(sum(delete_unused(opened, set(found)).values()))}.")
    else:
        terminal.say("Nothing was deleted. Add --yes to delete them.")


def main() -> None:
    # In an ASCII locale no accented name could be read, written or printed.
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    gc.set_threshold(100_000)  # imports and a large plan make many lasting objects, so collect less often
    try:
        app(prog_name="masksweep")
    except InputError as error:
        Terminal().error(error)
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
    except OSError as error:
        Terminal().error(
            f"{error.filename or 'a file'}: {error.strerror or error}. Fix that, then run the command again."
        )
        sys.exit(2)
