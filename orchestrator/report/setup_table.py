"""Builds the set-up table, which lists each model and training setting once, and says which results it applies to."""

import itertools
from collections.abc import Iterator

from orchestrator.report.captions import describe_images
from orchestrator.report.configurations import Configuration, settings_of
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.table import Table, name_entries
from orchestrator.store.sweep_map import ARGS_PREFIX
from tasks.core.errors import some
from tasks.core.values import Columns
from tasks.evaluations.phrases import setting_name, setting_value

_NAME_FIELDS = ("sweep", "dataset", "model", "strategy")
_OFF_VALUES = {
    "architecture's arguments": "none",
    "warmup_epochs": 0,
    "label_smoothing": 0,
    "layer_decay": 1,
    "ema": 0,
    "clip_grad": 0,
    "freeze": "none",
    "margin": 0,
    "epochs": "as the budget allows",
    "passes": "none",
    "drop_path": "the model's own",
}
"""The value that turns each optional setting off. A setting that is off everywhere is left out of the table."""
MOST_VALUES = 6
MOST_NAMES = 4


def _architecture_arguments(result: PooledResult) -> str:
    """Describe the arguments that a model's architecture was built with, such as a smaller depth or width.

    Without them, a reader would take a modified model for the standard architecture that it is named after.
    """
    record = result.states[0].record
    saved = result.sweep.models.get(record.model_key)
    args = saved["config"]["model_args"] if saved else {}
    given = {key: value for key, value in args.items() if key not in record.args}  # those have rows of their own
    return "; ".join(
        f"{key.removeprefix('masksweep_').replace('_', ' ')} {setting_value(given[key])}"
        for key in given
        if key != "img_size"
    )


def _settings(result: PooledResult) -> Columns:
    """Return the model, preprocessing and training settings behind a result, leaving out those that are not set."""
    record = result.states[0].record
    facts = record.facts
    parents = list(
        dict.fromkeys(state.record.facts["parent"] for state in result.states if "parent" in state.record.facts)
    )
    size = facts.get("image_size")
    model = {
        "architecture": ".".join(filter(None, (facts.get("arch"), facts.get("tag")))),
        "architecture's arguments": _architecture_arguments(result) or "none",
        "starting weights": some(parents, MOST_NAMES) or facts.get("weights"),
        "input": f"{setting_value(size)} px, {facts['interpolation']}" if size else None,
        **{key: facts.get(key) for key in ("resize", "crop", "mean", "std", "channels")},
        "seeds": sorted({state.record.names["seed"] for state in result.states}),
    }
    # A cell that waits for its tuning has only stand-ins for its settings.
    train = {} if record.pending else settings_of(record)
    if record.train and not record.pending:  # these have no column while they are off
        train |= {key: train.get(key, _OFF_VALUES[key]) for key in ("epochs", "passes", "drop_path")}
    if train.get("step_epochs", 0) is None:
        train["step_epochs"] = "half of the training"
    settings = model | {key if key.startswith(ARGS_PREFIX) else f"train.{key}": value for key, value in train.items()}
    return {
        key: setting_value(value) if isinstance(value, list) else value
        for key, value in settings.items()
        if value not in (None, "")
    }


def _summarise(values: set[object]) -> str:
    """Describe the values that a setting took: all of them if they are few, or else their range or the first few."""
    numbers = [value for value in values if isinstance(value, int | float)]
    if len(numbers) < len(values):
        return some(sorted(map(setting_value, values)), MOST_VALUES)
    if len(numbers) > MOST_VALUES:
        return f"{len(numbers)} values from {setting_value(min(numbers))} to {setting_value(max(numbers))}"
    return setting_value(sorted(numbers))


def _values_with_users(values: dict[Configuration, object]) -> Iterator[tuple[list[str], str]]:
    """Yield a pair for each value of one setting: the models, datasets or strategies that use it, and its text.

    As few names as possible are given. If the value depends only on the model, for example, only models are named.
    """
    groups = grouped(values, lambda config: tuple(getattr(config, field) for field in _NAME_FIELDS))
    texts = {names: _summarise({values[config] for config in configs}) for names, configs in groups.items()}
    for size in range(len(_NAME_FIELDS) + 1):
        for places in itertools.combinations(range(len(_NAME_FIELDS)), size):
            pairs = dict.fromkeys((tuple(names[place] for place in places), text) for names, text in texts.items())
            names_decide_value = len(pairs) == len({user for user, _ in pairs})
            if names_decide_value:
                for text, same_text in grouped(pairs, lambda pair: pair[1]).items():
                    yield [" ".join(user) for user, _ in same_text], text
                return


def setup_table(results: list[PooledResult]) -> Table:
    """Build the table of the architectures, preprocessing and training settings that produced a report's results."""
    by_config = grouped(results, lambda result: result.config)
    settings = {config: _settings(group[0]) for config, group in by_config.items()}
    trained = {config for config, group in by_config.items() if group[0].states[0].record.train}
    caption = f"Set-up and training recipe for {describe_images(results)}."
    table = Table("setup", caption, [("Setting",), ("Applies to",), ("Value",)])
    for key in dict.fromkeys(key for config_settings in settings.values() for key in config_settings):
        values: dict[Configuration, object] = {config: given[key] for config, given in settings.items() if key in given}
        name = key.removeprefix("train.")
        if set(values.values()) == {_OFF_VALUES.get(name)}:
            continue
        strategies = list(dict.fromkeys(config.strategy for config in values))
        for users, text in _values_with_users(values):
            if users == [""] and len(strategies) < len({config.strategy for config in trained}):
                users = strategies
            table.rows.append(name_entries(setting_name(name), some(users, MOST_NAMES) or "all", text))
            table.records.append({"setting": key, "for": ", ".join(users), "value": text})
        if key.startswith("train."):
            table.note = "A training setting applies only to the strategies that use it."
    table.drop_constant_columns("Applies to")
    return table
