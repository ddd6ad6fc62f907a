"""Names what a report compares: a dataset, a model, a strategy, and the values of the settings that are swept."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.store.sweep_map import CellRecord, without_seed
from tasks.core.settings import pixels
from tasks.core.values import Columns, setting_word
from tasks.evaluations.phrases import setting_name, setting_value


class Setting(NamedTuple):
    """The value of one swept setting."""

    key: str
    word: str
    """As a cell's label has it, such as "lr=0.01"."""
    text: str
    """The value as a paper would print it."""

    @classmethod
    def of(cls, key: str, value: object) -> "Setting":
        """Describe a setting's value."""
        return cls(key, setting_word(key, value), setting_value(value))

    def __str__(self) -> str:
        return f"{setting_name(self.key)} {self.text}"


@dataclass(frozen=True)
class Configuration:
    """A dataset, model, strategy and training hyperparameters: all that identifies an experiment except its seed."""

    dataset: str
    model: str
    strategy: str
    varied: tuple[Setting, ...] = ()
    """The settings that vary within the sweep for this dataset, model and strategy."""
    sweep: str = ""
    """The sweep's name, if the report compares several sweeps."""

    @property
    def method(self) -> str:
        """The strategy followed by any settings that vary, such as "greedy, learning rate 0.01"."""
        return ", ".join([self.strategy, *map(str, self.varied)])

    @property
    def without_settings(self) -> "Configuration":
        """The configuration's names alone."""
        return replace(self, varied=())

    @property
    def columns(self) -> dict[str, str]:
        """The configuration as columns of a CSV file, with `sweep` only if several sweeps are compared."""
        variant = " ".join(setting.word for setting in self.varied)
        columns = {"dataset": self.dataset, "model": self.model, "strategy": self.strategy, "variant": variant}
        return columns | ({"sweep": self.sweep} if self.sweep else {})

    def __str__(self) -> str:
        name = f"{self.dataset} {self.model} {self.method}"
        return f"{self.sweep}: {name}" if self.sweep else name


def short_names(
    configs: Collection[Configuration], keys: Iterable[str] = ("sweep", "dataset", "model", "method")
) -> dict[Configuration, str]:
    """Return a name for each configuration, for legends and headings, made of only the fields that differ."""
    varying = [key for key in keys if len({getattr(config, key) for config in configs}) > 1]
    if not varying:
        return {config: f"{config.model} {config.method}" for config in configs}
    return {config: " ".join(getattr(config, key) for key in varying) for config in configs}


def settings_of(record: CellRecord) -> Columns:
    """Return a cell's swept model arguments and training settings, with the patch's two sides as one setting."""
    settings = record.settings
    if "patch_h" in settings:
        settings["patch"] = pixels((settings.pop("patch_h"), settings.pop("patch_w")))
    return settings


def configurations_of(records: list[CellRecord]) -> list[Configuration]:
    """Return each cell's configuration, naming the settings that vary for its dataset, model and strategy."""
    groups = [without_seed(record.names) for record in records]
    all_settings = [settings_of(record) for record in records]
    values_seen: dict[tuple[str, ...], set[str]] = {}
    for group, record, settings in zip(groups, records, all_settings, strict=True):
        for key, value in settings.items():
            values_seen.setdefault((*group, key), set()).add(repr(value))
        # These have no column while they are off, which is one of their values.
        for key in ("passes", "drop_path"):
            if key not in settings and record.train:
                values_seen.setdefault((*group, key), set()).add("off")
    return [
        Configuration(
            *group, tuple(Setting.of(*item) for item in settings.items() if len(values_seen[*group, item[0]]) > 1)
        )
        for group, settings in zip(groups, all_settings, strict=True)
    ]
