"""Prints the output of `masksweep list`: every name and setting that a sweep file can use."""

import inspect
from collections.abc import Collection

from orchestrator.console.terminal import Terminal
from orchestrator.sweep.document import shipped_sweeps
from orchestrator.sweep.resources import Resources
from tasks.core.registry import ATTACK_METHODS, DATASETS, DEFENCES, EVALUATIONS, STRATEGIES, Component
from tasks.core.settings import Settings, choices_of
from tasks.data.dataset import Dataset
from tasks.data.preprocess import Preprocess
from tasks.models.model import Model
from tasks.training.recipe import Recipe


def _describe_setting(cls: type[Settings], key: str) -> str:
    """Return one line of help for a setting: its name, its default, any choices, and its description."""
    field = cls.setting_fields()[key]
    default_levels = getattr(cls, "levels", {}).get(key)
    text = key
    if default_levels:
        text += f"={default_levels}"
    else:
        if not field.is_required() and field.default is not None and not isinstance(field.default, Settings):
            text += f"={field.default}"
        choices = choices_of(field.annotation)
        if len(choices) > 1:
            text += f" ({' | '.join(choices)})"
    return f"{text}  {field.description or ''}".rstrip()


def _show_summary(terminal: Terminal, cls: type[Component]) -> None:
    summary = (inspect.getdoc(cls) or " ").splitlines()[0]
    terminal.say(f"  {cls.kind:<18}{summary}")


def _show_settings(terminal: Terminal, cls: type[Settings], skip: Collection[str] = ()) -> None:
    for key in cls.setting_fields():
        if key not in skip:
            terminal.say(f"      {_describe_setting(cls, key)}")


def show_catalogue(terminal: Terminal) -> None:
    """Print every strategy, evaluation and dataset with its settings, then the other settings and example sweeps."""
    for heading, registry in (("Strategies", STRATEGIES), ("Evaluations", EVALUATIONS), ("Datasets", DATASETS)):
        terminal.say(heading, "bold")
        for cls in registry.all().values():
            _show_summary(terminal, cls)
            # The settings that all datasets have are shown once, under the base class.
            inherited = Dataset.model_fields if registry is DATASETS and cls is not Dataset else ()
            _show_settings(terminal, cls, skip=inherited)
        terminal.say()
    purifiers = {kind: cls for kind, cls in DEFENCES.all().items() if not cls.certifies}
    for heading, classes in (("Defences that only attacks take", purifiers), ("Attack methods", ATTACK_METHODS.all())):
        terminal.say(heading, "bold")
        for cls in classes.values():
            _show_summary(terminal, cls)
            _show_settings(terminal, cls)
        terminal.say()
    for heading, settings in (
        ("Settings of a model", Model),
        ("Settings under preprocess", Preprocess),
        ("Settings under train", Recipe),
        ("Settings under resources", Resources),
    ):
        terminal.say(heading, "bold")
        _show_settings(terminal, settings)
    terminal.say("\nShipped sweeps", "bold")
    for name, path in shipped_sweeps().items():
        summary = path.read_text().splitlines()[0].removeprefix("# ")
        terminal.say(f"  {name:<28}{summary}")
