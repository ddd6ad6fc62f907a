"""The set-up table: each setting's value once, with whom it is for where that differs."""

import itertools
from collections.abc import Iterator

from orchestrator.report.estimates import Line, Series, grouped
from orchestrator.report.table import Table, names
from orchestrator.report.tables import images_of
from tasks.core.errors import some
from tasks.core.values import Columns
from tasks.evaluations.axes import settings_in

_KEYS = ("sweep", "dataset", "model", "strategy")
_OFF = {
    "architecture's arguments": "none",
    "warmup_epochs": 0,
    "label_smoothing": 0,
    "layer_decay": 1,
    "ema": 0,
    "clip_grad": 0,
    "freeze": "none",
}
"""What goes without saying while no cell uses it."""
MOST_VALUES, MOST_NAMES = 6, 4


def _text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _arguments(series: Series) -> str:
    """Without them, a narrowed or windowed model would pass for the architecture that it is named after."""
    saved = series.sweep.models.get(series.states[0].record.model_key)
    given = saved["config"]["model_args"] if saved else {}
    return "; ".join(f"{key.removeprefix('masksweep_')} {_text(given[key])}" for key in given if key != "img_size")


def _settings(series: Series) -> Columns:
    record = series.states[0].record
    facts, train = record.facts, settings_in(record.train)
    model = {
        "architecture": ".".join(filter(None, (facts.get("arch"), facts.get("tag")))),
        "architecture's arguments": _arguments(series) or "none",
        "starting weights": facts.get("parent") or facts.get("weights"),
        "input": facts.get("image_size") and f"{facts['image_size']} px, {facts['interpolation']}",
        **{key: facts.get(key) for key in ("resize", "crop", "mean", "std", "channels")},
        "seeds": sorted({state.record.names["seed"] for state in series.states}),
    }
    train |= {"patch": f"{train['patch']} px"} if "patch" in train else {}
    recipe = {f"train.{key}": value for key, value in train.items()}
    return {key: value for key, value in (model | recipe).items() if value not in (None, "")}


def _summary(values: set[object]) -> str:
    """Of the values that a list or a search gave one strategy."""
    numbers = [value for value in values if isinstance(value, int | float)]
    if len(numbers) < len(values):
        return some(sorted(map(_text, values)), MOST_VALUES)
    if len(numbers) > MOST_VALUES:
        return f"{len(numbers)} values from {_text(min(numbers))} to {_text(max(numbers))}"
    return _text(sorted(numbers))


def _whose(values: dict[Line, object]) -> Iterator[tuple[list[str], str]]:
    """Each value, with those who have it, by the fewest of their names that settle it."""
    cells = grouped(values, lambda line: tuple(getattr(line, key) for key in _KEYS))
    texts = {cell: _summary({values[line] for line in lines}) for cell, lines in cells.items()}
    for places in (chosen for size in range(5) for chosen in itertools.combinations(range(len(_KEYS)), size)):
        pairs = dict.fromkeys((tuple(cell[place] for place in places), text) for cell, text in texts.items())
        if len(pairs) == len(dict(pairs.keys())):
            for text, own in grouped(pairs, lambda pair: pair[1]).items():
                yield [" ".join(owner) for owner, _ in own], text
            return


def setup_table(all_series: list[Series]) -> Table:
    settings = {line: _settings(own[0]) for line, own in grouped(all_series, lambda series: series.line).items()}
    table = Table(
        "setup", f"Set-up and training recipe for {images_of(all_series)}.", [("Setting",), ("For",), ("Value",)]
    )
    for key in dict.fromkeys(key for own in settings.values() for key in own):
        values = {
            line: _text(own[key]) if isinstance(own[key], list) else own[key]
            for line, own in settings.items()
            if key in own
        }
        if set(values.values()) == {_OFF.get(key.removeprefix("train."))}:
            continue
        for owners, text in _whose(values):
            table.rows.append(
                names(key.removeprefix("train.").replace("_", " "), some(owners, MOST_NAMES) or "all", text)
            )
            table.records.append({"setting": key, "for": ", ".join(owners), "value": text})
    table.drop_repeated("For")
    table.note = "A training setting holds for the strategies that use it." * any(
        "train." in r["setting"] for r in table.records
    )
    return table
