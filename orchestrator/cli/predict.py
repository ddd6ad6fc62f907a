"""The `masksweep predict` command, which classifies image files with a defended model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import StoreLocation, open_sweep
from orchestrator.console.terminal import Terminal, count
from tasks.core.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.defences.saved_model import SavedModel

_YES_OR_NO = {True: "yes", False: "no"}


def _load(model: str, cell: str, evaluation: str | None, trust_code: bool, store: str) -> "SavedModel":
    """Load the model that the command names, from a saved folder or from a sweep's results."""
    from orchestrator.results.model_export import model_of_cell
    from orchestrator.store.steps import Store
    from tasks.core.saved_code import CONFIG_FILE
    from tasks.defences.saved_model import SavedModel

    if Path(model, CONFIG_FILE).is_file():
        if cell or evaluation:
            raise InputError(f"{model} holds one model, with one defence. Choose those with masksweep save-model.")
        return SavedModel.read(Path(model), trust_code)
    if Path(model).is_dir() and model not in Store(store).sweep_names():
        raise InputError(f"{model} is not a folder from masksweep save-model. Give the model first, then the images.")
    return model_of_cell(open_sweep(model, None, store), cell, evaluation, trust_code)


def predict(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder from save-model, a sweep file, or a sweep's name.")
    ],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGES...", help="Image files, and folders of them.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .csv or .parquet file to write. Default: print a table.")
    ] = None,
    cell: Annotated[str, typer.Option(help="For a sweep: words from the cell's label, such as greedy,seed=1.")] = "",
    evaluation: Annotated[
        str | None, typer.Option(help="For a sweep: words from the title of the evaluation whose defence to use.")
    ] = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the model's saved copy of its author's code, if it needs that.")
    ] = False,
    store: StoreLocation = DEFAULT_STORE,
) -> None:
    """Classify images with a defended model, and say which predictions are certified.

    No true labels are needed. The exit code is 1 if some files could not be read.
    """
    from orchestrator.results.export import export_rows
    from orchestrator.results.prediction_table import meaning_of_certified, prediction_tables
    from tasks.data.single_images import image_files

    terminal = Terminal()
    files = image_files(images)
    saved = _load(model, cell, evaluation, trust_code, store)
    terminal.say(f"Predicting for {count(len(files), 'image')}.")
    totals = Counter[str]()

    def counted() -> Iterator["pa.Table"]:
        for table in prediction_tables(saved, files, terminal):
            for row in table.to_pylist():
                totals.update(key for key in ("certified", "alert", "error") if row[key])
                if row["error"]:
                    terminal.error(f"{row['image']}: {row['error']}")
            yield table

    if output:
        export_rows(counted(), output)
    else:
        rows = [row for table in counted() for row in table.to_pylist() if not row["error"]]
        terminal.table(
            ["image", "class name", "label", "alert", "certified"],
            [
                [
                    row["image"],
                    row["class_name"] or "",
                    row["label"],
                    *map(_YES_OR_NO.get, (row["alert"], row["certified"])),
                ]
                for row in rows
            ],
        )
    summary = f"{totals['certified']:,} of {count(len(files) - totals['error'], 'prediction')} certified"
    if totals["alert"]:
        summary += f", {count(totals['alert'], 'alert')}"
    if totals["error"]:
        summary += f", {count(totals['error'], 'unreadable file')}"
    terminal.say(f"{summary}.\n{meaning_of_certified(saved)}")
    if output:
        terminal.say(f"Wrote {count(len(files), 'row')} to {output}")
    if totals["error"]:
        raise typer.Exit(1)
