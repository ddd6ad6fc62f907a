"""Reads settings that a sweep varies: each may be a single value, a list or, for tuning, a range."""

from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.store.studies import Dimension, Point
from orchestrator.sweep.validation import MAX_CELLS, Pairs, combinations, validated
from orchestrator.sweep.values import Value
from tasks.core.errors import suggest
from tasks.core.settings import Settings, value_types

RANGES = ("uniform", "loguniform")
GRID = "grid"


def numeric_settings(cls: type[Settings]) -> dict[str, bool]:
    """Return the settings of a class that can be given as ranges, each mapped to whether it is a whole number."""
    types = {key: value_types(field.annotation) for key, field in cls.setting_fields().items()}
    return {key: kinds == {int} for key, kinds in types.items() if kinds and kinds <= {int, float}}


def grid_of(value: Value) -> list[Value] | None:
    """Return the values of `{grid: [...]}`, or None if something else is written."""
    if isinstance(value.content, dict) and value.content.keys() == {GRID}:
        return value.content[GRID].each()
    return None


def is_range(value: Value) -> bool:
    """Return whether a value is written like `{uniform: [low, high]}`."""
    return isinstance(value.content, dict) and len(value.content) == 1 and next(iter(value.content)) in RANGES


def _is_one_value(cls: type[Settings], key: str, value: Value) -> bool:
    """Return whether a list or a mapping is a single value, because the setting's own type is a list or a mapping."""
    field = cls.setting_fields().get(key)
    if field is None or value_types(field.annotation) <= {bool, int, float, str}:
        return False
    try:
        TypeAdapter(field.rebuild_annotation()).validate_python(value.plain())
    except ValidationError:
        return False
    return True


class SettingSpace:
    """All the combinations of values that one mapping of a class's settings allows, through its lists and ranges.

    `also` lists the keys that the caller reads itself, so that they can be suggested for a typo.
    """

    def __init__(self, cls: type[Settings], written: Pairs, at: Value, also: tuple[str, ...] = ()) -> None:
        self.cls = cls
        self.written = written
        self.at = at
        self.also = also
        self._values: dict[str, list[Value]] = {}
        """Each setting's listed values, or the two ends of its range."""
        ranged = []
        for key, value in written.items():
            listed = grid_of(value)
            if listed:
                self._values[key] = listed
            elif not isinstance(value.content, list | dict) or _is_one_value(cls, key, value):
                self._values[key] = [value]
            elif isinstance(value.content, list):
                self._values[key] = value.each()
            else:
                self._values[key] = self._ends(key, value)
                ranged.append(key)
        self.ranges = {key: self._range(key) for key in ranged}
        self.dimensions = {
            key: self.ranges.get(key) or Dimension(0, len(values) - 1, whole=True, choice=True)
            for key, values in self._values.items()
            if len(values) > 1
        }
        """The settings that vary, in the file's order."""

    def _ends(self, key: str, value: Value) -> list[Value]:
        """Return the two ends of a range such as `lr: {loguniform: [1e-4, 1e-2]}`."""
        numeric = numeric_settings(self.cls)
        if key not in numeric:
            value.refuse(f"'{key}' is not a setting that can be a range. {suggest(key, numeric)}")
        if not is_range(value):
            value.refuse(f"write a range as {key}: {{loguniform: [low, high]}}, or with uniform.")
        ends = next(iter(value.content.values())).each()
        if len(ends) != 2:
            value.refuse(f"the range of {key} takes two numbers, the lower first.")
        return ends

    def _range(self, key: str) -> Dimension:
        value = self.written[key]
        fields = self.cls.setting_fields()
        others = {name: values[0] for name, values in self._values.items() if name in fields}
        low, high = (getattr(validated(self.cls, others | {key: end}, end), key) for end in self._values[key])
        if low is None or high is None or low >= high:
            value.refuse(f"the range of {key} takes two numbers, the lower first.")
        log = "loguniform" in value.content
        if log and low <= 0:
            value.refuse(f"a loguniform range cannot reach 0. Begin that of {key} above it, or use uniform.")
        return Dimension(low, high, log=log, whole=numeric_settings(self.cls)[key])

    def corners(self) -> Iterator[Pairs]:
        """Yield every combination of the lists and of the ranges' ends. Without ranges, that is the whole grid."""
        lists = {key: Value(values, self.written[key].where) for key, values in self._values.items()}
        return combinations(lists, self.at, MAX_CELLS)

    def at_point(self, point: Point) -> Pairs:
        """Return the settings for the values that tuning has sampled."""
        return {
            key: Value(point[key], self.written[key].where) if key in self.ranges else values[int(point.get(key, 0))]
            for key, values in self._values.items()
        }

    def settings(self, pairs: Pairs) -> Any:
        """Validate one combination of values, and return it as an instance of the class."""
        return validated(self.cls, pairs, self.at, self.also)

    def refuse_ranges(self, why: str) -> None:
        """Raise `InputError` if any setting is a range. `why` completes the message "lr is a range, which ..."."""
        for key in self.ranges:
            self.written[key].refuse(f"{key} is a range, which {why}")
