"""What `masksweep list` prints: all that a sweep file may name."""

import inspect
from collections.abc import Collection

from orchestrator.console.terminal import Terminal
from orchestrator.sweep.document import shipped_sweeps
from orchestrator.sweep.resources import Resources
from tasks.core.registry import DATASETS, EVALUATIONS, STRATEGIES
from tasks.core.settings import Settings, choices_of
from tasks.data.dataset import Dataset
from tasks.data.preprocess import Preprocess
from tasks.models.model import Model
from tasks.training.recipe import Recipe


def _show_settings(terminal: Terminal, cls: type[Settings], skip: Collection[str] = ()) -> None:
    for key, field in cls.model_fields.items():
        if key not in skip:
            levels = getattr(cls, "levels", {}).get(key)
            default = levels or (None if field.is_required() or isinstance(field.default, Settings) else field.default)
            choices = (
                f"({' | '.join(choices)})" if len(choices := choices_of(field.annotation)) > 1 and not levels else ""
            )
            head = key if default is None else f"{key}={default}"
            terminal.say(f"      {' '.join(filter(None, (head, choices)))}  {field.description or ''}".rstrip())


def show_catalogue(terminal: Terminal) -> None:
    for heading, registry in (("Strategies", STRATEGIES), ("Evaluations", EVALUATIONS), ("Datasets", DATASETS)):
        terminal.say(heading, "bold")
        for kind, cls in registry.all().items():
            terminal.say(f"  {kind:<18}{(inspect.getdoc(cls) or ' ').splitlines()[0]}")
            _show_settings(terminal, cls, Dataset.model_fields if registry is DATASETS and cls is not Dataset else ())
        terminal.say()
    for heading, settings in (
        ("A model", Model),
        ("preprocess", Preprocess),
        ("train", Recipe),
        ("resources", Resources),
    ):
        terminal.say(heading, "bold")
        _show_settings(terminal, settings)
    terminal.say("\nShipped sweeps", "bold")
    for name, path in shipped_sweeps().items():
        terminal.say(f"  {name:<28}{path.read_text().splitlines()[0].removeprefix('# ')}")
