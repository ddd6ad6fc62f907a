"""The public Python functions that run a sweep and read its results and models."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from orchestrator import DEFAULT_STORE, STORE_VARIABLE
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.results.table import results_table
from orchestrator.store.provenance import CODE_ROOT
from tasks.core.errors import InputError
from tasks.core.saved_code import CONFIG_FILE

if TYPE_CHECKING:
    from tasks.defences.saved_model import SavedModel

StrPath = str | os.PathLike[str]


class SweepFailed(RuntimeError):
    """Raised by `run` when a cell of the sweep failed or the run was stopped.

    Whatever did finish is in the store, and `masksweep.results` reads it.
    """


def _path_text(value: StrPath, argument: str = "file") -> str:
    if not isinstance(value, str | os.PathLike):
        message = f"{argument} must be one path or name, not {value!r:.60}."
        if isinstance(value, list | tuple):
            message += " For several sweeps, call it for each and join them with pandas.concat."
        raise InputError(message)
    return os.fspath(value)


def _store_location(store: StrPath | None) -> str:
    return _path_text(store or os.environ.get(STORE_VARIABLE) or DEFAULT_STORE, "store")


def _open_sweep(file: StrPath, store: StrPath | None) -> OpenedSweep:
    """Read a sweep's state from the store, and issue a Python warning if its results may be outdated or wrong."""
    opened = OpenedSweep.open(_path_text(file), [], _store_location(store))
    for note in opened.notes:
        warnings.warn(note, stacklevel=3)
    return opened


def _run_command(arguments: list[str], variables: dict[str, str]) -> None:
    """Run the masksweep command line in a child process, print its output, and raise an error if it fails."""
    start = f"import sys; sys.path.insert(0, {str(CODE_ROOT)!r}); from orchestrator.cli import main; main()"
    command = [sys.executable, "-P", "-c", start, *arguments]
    environment = os.environ | variables | {"PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as errors:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8", env=environment
        ) as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", flush=True)
            except KeyboardInterrupt:
                process.send_signal(signal.SIGTERM)
                process.communicate()
                raise
        errors.seek(0)
        error_text = errors.read().strip()
    if process.returncode:
        error_type = InputError if process.returncode == 2 else SweepFailed
        raise error_type(error_text.removeprefix("Error: "))
    if error_text:
        print(error_text, file=sys.stderr)


def run(
    file: StrPath,
    overrides: Mapping[str, Any] | None = None,
    *,
    store: StrPath | None = None,
    address: str | None = None,
    tracking_uri: str | None = None,
) -> pd.DataFrame:
    """Run the trainings and evaluations of a sweep that have not finished yet, and return the sweep's results.

    The sweep runs in a child process, because Ray reads its settings on import and takes over signals and output.

    Args:
        file: The path of a sweep file, or the name of a shipped sweep such as "demo".
        overrides: Values that replace those in the file, by dotted key, such as `{"train.lr": 1e-4}`.
        store: Where results are kept: a folder, or an s3:// or gs:// URI. Default: the environment variable
            MASKSWEEP_STORE, or else the folder "results".
        address: A Ray cluster to join ("auto" or "host:port"), or its dashboard ("http://host:8265") to submit a job
            to. Default: start Ray on this machine.
        tracking_uri: The MLflow server to log to. Default: the environment variable MLFLOW_TRACKING_URI, or else a
            SQLite database in the store.

    Returns:
        The table that `results` returns, with one row per cell, evaluation and metric.

    Raises:
        InputError: The run was refused or could not go on, as with a bad sweep file, missing data or an unusable store.
        SweepFailed: A cell failed, or the run was stopped.
    """
    assignments = [
        f"{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}" for key, value in (overrides or {}).items()
    ]
    options = ["--address", address] if address else []
    location = _store_location(store)
    variables = {STORE_VARIABLE: location}
    if tracking_uri:
        variables["MLFLOW_TRACKING_URI"] = tracking_uri
    _run_command(["run", *options, "--", _path_text(file), *assignments], variables)
    opened = OpenedSweep.open(os.fspath(file), assignments, location)
    return results_table(opened.sweep, opened.states).to_pandas()


def results(file: StrPath, *, store: StrPath | None = None) -> pd.DataFrame:
    """Return the results that a sweep has so far, without running anything.

    Only the store is read, so neither the data nor the weights need be on this machine. A warning is issued if the
    results may not be what the caller expects, as when the sweep file has changed since the run.

    Args:
        file: The path of a sweep file, or the name of a sweep in the store.
        store: Where results are kept. The default is the same as for `run`.

    Returns:
        A table with one row per cell, evaluation and metric. Its columns include dataset, model, strategy, seed,
        evaluation, metric and value, and one for each setting of the trainings and evaluations.

    Raises:
        InputError: The sweep has not been run in this store, or its results there came from a different file.
        StoreError: The store cannot be read.
    """
    opened = _open_sweep(file, store)
    return results_table(opened.sweep, opened.states).to_pandas()


def rows(file: StrPath, evaluation: str | None = None, *, store: StrPath | None = None) -> pd.DataFrame:
    """Return a sweep's per-image results for one kind of evaluation.

    Args:
        file: The path of a sweep file, or the name of a sweep in the store.
        evaluation: The kind of evaluation, such as "certify". It may be left out if the sweep has only one kind.
        store: Where results are kept. The default is the same as for `run`.

    Returns:
        A table with a row per image (and per repeat, if there are any) of each finished evaluation of that kind. The
        first columns say which cell and settings a row belongs to; the others are the evaluation's own.

    Raises:
        InputError: The sweep has not been run in this store, `evaluation` does not pick out one of its kinds, or no
            evaluation of that kind has finished.
        StoreError: The store cannot be read.
    """
    return pa.concat_tables(_open_sweep(file, store).image_rows(evaluation)).to_pandas()


def load_model(
    file: StrPath,
    cell: str = "",
    *,
    evaluation: str | None = None,
    store: StrPath | None = None,
    trust_code: bool = False,
) -> "SavedModel":
    """Load a model with its preprocessing and its defence, from a sweep's results or from a saved folder.

    Args:
        file: The path of a sweep file, the name of a sweep in the store, or a folder from `masksweep save-model`.
        cell: Words from the label of the cell to load, joined by commas, such as "greedy,seed=1". It may be left out
            if the sweep has only one cell.
        evaluation: Words from the title of the evaluation whose defence to use, such as "detect,rule=hicert".
            Default: the cell's finest finished certificate. A saved folder has only one defence, and refuses this.
        store: Where results are kept. The default is the same as for `run`.
        trust_code: A model with your own architecture or defence normally loads only if your files are those that the
            sweep ran. If they are not, True runs the copy of the code that was saved with the model.

    Returns:
        The classifier, the classifier behind its defence, the transform from a PIL image, and their configuration.

    Raises:
        InputError: `cell` or `evaluation` does not pick out exactly one match, the cell has not finished training,
            the folder is not a saved model, or the model's own code is missing or has changed.
        StoreError: The store cannot be read.
    """
    from orchestrator.results.model_export import model_of_cell
    from tasks.defences.saved_model import SavedModel

    if Path(_path_text(file), CONFIG_FILE).is_file():
        if evaluation is not None:
            raise InputError(f"{file} holds one defence. Choose it with masksweep save-model --evaluation.")
        return SavedModel.read(Path(file), trust_code)
    return model_of_cell(_open_sweep(file, store), cell, evaluation, trust_code)
