"""Arranges an evaluation's results into table rows, labelled by their names and by the settings that are swept."""

from dataclasses import replace
from typing import NamedTuple

from orchestrator.report.configurations import Configuration, settings_of
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.table import NAME, Table, TableEntry, name_entries
from orchestrator.report.wording import upper_first
from tasks.evaluations.phrases import setting_name, setting_value

DASH = "\u2013"


class Row(NamedTuple):
    """The key of a table row. Its configuration leaves out the dataset, because datasets are columns."""

    config: Configuration
    name: str = ""
    """Any of the evaluation's settings that label rows, such as an attack's defence."""


def row_of(result: PooledResult) -> Row:
    """Return the row in which a result belongs."""
    return Row(replace(result.config, dataset=""), result.row_name)


def _values(key: str, results: list[PooledResult]) -> list[str]:
    """Return the different values that a setting has in some results, leaving out those that do not use it."""
    all_settings = (settings_of(result.states[0].record) for result in results if not result.states[0].record.pending)
    return list(dict.fromkeys(setting_value(settings[key]) for settings in all_settings if key in settings))


def _excluded(results: list[PooledResult]) -> set[Configuration]:
    """Return the configurations that the sweeps exclude, on their own datasets and on any that evaluations name."""
    found = set()
    for result in {(result.config.sweep, result.config.dataset): result for result in results}.values():
        for cell in result.sweep.excluded:
            dataset = result.config.dataset if cell["dataset"] == result.trained_on else cell["dataset"]
            found.add(Configuration(dataset, cell["model"], cell["strategy"], (), result.config.sweep))
    return found


class Rows:
    """The rows of the tables of one kind of evaluation, and the columns at their left that say which is which."""

    def __init__(self, results: list[PooledResult]) -> None:
        self.excluded = _excluded(results)
        rows = grouped(results, row_of)
        present = {row.config.without_settings for row in rows}
        excluded = sorted((replace(config, dataset="") for config in self.excluded), key=str)
        rows |= {Row(config): [] for config in excluded if config not in present}
        by_model = grouped(rows, lambda row: (row.config.sweep, row.config.model))
        self.results = {row: rows[row] for same_model in by_model.values() for row in same_model}
        """The results in each row, with each model's rows together. A strategy that was excluded has an empty row."""
        self._heading = next((result.evaluation.row.heading for result in results if result.evaluation.row), "")
        swept = (setting.key for row in rows for setting in row.config.varied)
        self._keys = list(dict.fromkeys([*swept, *self._tuned_keys(results)]))

    def _tuned_keys(self, results: list[PooledResult]) -> list[str]:
        """Return the tuned settings that differ between the rows. One that also differs within a row is left out."""
        sweeps = {id(result.sweep): result.sweep for result in results}.values()
        tuned = dict.fromkeys(key for sweep in sweeps for study in sweep.studies.values() for key in study.settings)
        by_row = {key: [tuple(_values(key, in_row)) for in_row in self.results.values() if in_row] for key in tuned}
        return [key for key, values in by_row.items() if len(set(values)) > 1 and max(map(len, values)) == 1]

    @property
    def header(self) -> list[tuple[str, ...]]:
        """The headings of the columns that label the rows."""
        settings = [upper_first(setting_name(key)) for key in self._keys]
        return [(heading,) for heading in ("Sweep", "Model", "Strategy", *settings, self._heading) if heading]

    def labels(self, row: Row) -> list[TableEntry]:
        """Return a row's entries under `header`."""
        config = row.config
        values = (" / ".join(_values(key, self.results[row])) or DASH for key in self._keys)
        settings = [TableEntry(value, NAME, always_shown=True) for value in values]
        own_name = name_entries(row.name) if self._heading else []
        return [*name_entries(config.sweep, config.model, config.strategy), *settings, *own_name]

    def drop_shared_labels(self, table: Table) -> str:
        """Remove the labelling columns that are the same in all rows. Return them for the caption, as in " of vit"."""
        settings = {upper_first(setting_name(key)): setting_name(key) for key in self._keys}
        constants = table.drop_constant_columns("Sweep", "Model", "Strategy", *settings)
        trains = any(result.states[0].record.train for in_row in self.results.values() for result in in_row)
        if "Model" not in constants and not trains:  # "the accuracy of pretrained" would say nothing
            constants.pop("Strategy", None)
        names = ", ".join(constants[heading] for heading in ("Model", "Strategy") if heading in constants)
        shared = ", ".join(f"{name} {constants[heading]}" for heading, name in settings.items() if heading in constants)
        return (f" of {names}" if names else "") + (f" with {shared}" if shared else "")
