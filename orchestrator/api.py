"""Sweeps from Python."""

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

from orchestrator.results.opened import OpenedSweep
from orchestrator.results.table import results_table
from orchestrator.results.tracking.model_files import sweep_folders
from orchestrator.store.provenance import CODE_ROOT
from tasks.core.errors import InputError
from tasks.core.saved_code import CONFIG_FILE, CodeSearch

if TYPE_CHECKING:
    from tasks.defences.saved_model import SavedModel

Where = str | os.PathLike[str]


class SweepFailed(RuntimeError):
    """Some cell failed. The others' results are in the store, and `results` reads them."""


def _path(value: Where, what: str = "file") -> str:
    if not isinstance(value, str | os.PathLike):
        several = " For several sweeps, call it for each and join them with pandas.concat." * isinstance(
            value, list | tuple
        )
        raise InputError(f"{what} must be one path or name, not {value!r:.60}.{several}")
    return os.fspath(value)


def _store(store: Where | None) -> str:
    return _path(store or os.environ.get("MASKSWEEP_STORE") or "results", "store")


def _opened(file: Where, store: Where | None) -> OpenedSweep:
    opened = OpenedSweep.open(_path(file), [], _store(store))
    for note in opened.notes:
        warnings.warn(note, stacklevel=3)
    return opened


def run(
    file: Where,
    overrides: Mapping[str, Any] | None = None,
    *,
    store: Where | None = None,
    address: str | None = None,
    tracking_uri: str | None = None,
) -> pd.DataFrame:
    """Run what the store lacks, and return the results. `overrides` maps dotted keys to values.

    The run is a process of its own, since Ray takes its settings on import and takes over signals and output.
    """
    pairs = [
        f"{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}" for key, value in (overrides or {}).items()
    ]
    options = ["--address", address] if address else []
    start = f"import sys; sys.path.insert(0, {str(CODE_ROOT)!r}); from orchestrator.cli import main; main()"
    environment = os.environ | {"MASKSWEEP_STORE": _store(store), "PYTHONIOENCODING": "utf-8"}
    environment |= {"MLFLOW_TRACKING_URI": tracking_uri} if tracking_uri else {}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as errors:
        command = [sys.executable, "-P", "-c", start, "run", *options, "--", _path(file), *pairs]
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
        complaints = errors.read().strip()
    if process.returncode:
        raise (InputError if process.returncode == 2 else SweepFailed)(complaints.removeprefix("Error: "))
    if complaints:
        print(complaints, file=sys.stderr)
    opened = OpenedSweep.open(os.fspath(file), pairs, _store(store))
    return results_table(opened.sweep, opened.states).to_pandas()


def results(file: Where, *, store: Where | None = None) -> pd.DataFrame:
    """The tidy results table of a sweep, finished or not. `file` may also be the sweep's name."""
    opened = _opened(file, store)
    return results_table(opened.sweep, opened.states).to_pandas()


def rows(file: Where, evaluation: str | None = None, *, store: Where | None = None) -> pd.DataFrame:
    """The per-image rows of one kind of evaluation."""
    return pa.concat_tables(_opened(file, store).image_rows(evaluation)).to_pandas()


def load_model(
    file: Where, cell: str = "", *, evaluation: str | None = None, store: Where | None = None, trust_code: bool = False
) -> "SavedModel":
    """A cell's model from the store, by words of its label (`"greedy,seed=1"`); or a folder from `save-model`.

    `evaluation` chooses its defence by words of a title. A model from `arch: module:function` loads only if your
    files are what the sweep ran. With `trust_code`, the copy that was saved with it runs where they are not.
    """
    from orchestrator.results.saving import model_parts
    from tasks.defences.saved_model import SavedModel

    if Path(_path(file), CONFIG_FILE).is_file():
        if evaluation is not None:
            raise InputError(f"{file} holds one defence. Choose it with masksweep save-model --evaluation.")
        return SavedModel.read(Path(file), trust_code)
    opened = _opened(file, store)
    search = CodeSearch(sweep_folders(opened.store, opened.sweep), trust_code=trust_code)
    return SavedModel.from_parts(*model_parts(opened, cell, search, evaluation=evaluation), search)
