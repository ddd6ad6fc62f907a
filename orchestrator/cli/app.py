"""The entry point of the command line: registers each command, and shows expected errors without a traceback."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from orchestrator.cli import (
    catalogue,
    compare,
    doctor,
    export,
    init,
    plan,
    predict,
    preview,
    prune,
    report,
    run,
    save_model,
    status,
    sync,
    ui,
)
from orchestrator.console.terminal import Terminal
from orchestrator.store.provenance import version
from tasks.core.errors import MasksweepError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "plan": plan.plan,
    "doctor": doctor.doctor,
    "status": status.status,
    "export": export.export,
    "report": report.report,
    "compare": compare.compare,
    "ui": ui.ui,
    "sync": sync.sync,
    "list": catalogue.catalogue,
    "init": init.init,
    "preview": preview.preview,
    "save-model": save_model.save_model,
    "predict": predict.predict,
    "prune": prune.prune,
}
for _name, _command in COMMANDS.items():
    app.command(_name)(_command)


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
    """Run sweeps of mask training, patch certification and occlusion evaluations. Try 'masksweep run demo' first."""


def main() -> None:
    """Run the masksweep command line, and exit with status 2 on an error that can be explained in words."""
    # In an ASCII locale Python cannot open a path with an accent, and only a restart changes how paths are encoded.
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    gc.set_threshold(100_000)  # imports and a large plan make many lasting objects, so collect less often
    atexit.register(gc.freeze)  # garbage collection at exit would otherwise take up to a second
    try:
        app(prog_name="masksweep")
    except MasksweepError as error:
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
