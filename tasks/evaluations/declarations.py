"""What an evaluation says of its results, so that tables and figures need not know what it is.

These are plain values. They are saved with a sweep's map, and so a report needs neither PyTorch nor the plug-ins.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from tasks.core.errors import InputError
from tasks.core.values import DefenceSettings

PERCENT = "%"
ARRAYS_FILE, EXAMPLES_FILE = "arrays.npz", "examples.png"  # what an evaluation saves unless it says otherwise
EXAMPLE_ROWS, EXAMPLE_ANSWERS = "example_rows", "example_answers"
"""Arrays that say which images the examples are, and what was predicted, where `Declarations.answer` cannot."""


@dataclass(frozen=True)
class Metric:
    label: str = ""
    """Default: the metric's name."""
    unit: str = ""
    """With %, the values are shares from 0 to 1, and are shown as percentages."""
    better: Literal["higher", "lower"] | None = None
    """With a direction, tables mark the best strategy and test the others against it."""
    hits: bool = False
    """Each row is a hit or a miss, so the mean gets a Wilson interval."""

    @property
    def scale(self) -> int:
        return 100 if self.unit == PERCENT else 1

    @property
    def short_label(self) -> str:
        return self.label.removesuffix(" accuracy")


ACCURACY = Metric(unit=PERCENT, better="higher", hits=True)


@dataclass(frozen=True)
class Axis:
    """A numeric setting that figures may run along."""

    label: str
    unit: str = ""
    """As for a metric."""

    @property
    def scale(self) -> int:
        return 100 if self.unit == PERCENT else 1


@dataclass(frozen=True)
class MaskMap:
    """A saved array [rows, columns, ...] that counts images at each mask position. Further axes are averaged."""

    array: str
    heading: str
    caption: str
    scale: str


@dataclass(frozen=True)
class Declarations:
    """Of one kind of evaluation."""

    metrics: dict[str, Metric] = field(default_factory=dict)
    """By name, the headline first. One that is left out is an accuracy if its name ends so, else a plain number."""
    axes: dict[str, Axis] = field(default_factory=dict)
    """By setting. The headline is drawn as a curve where one of them is set, and as a heat map where two are."""
    heat_map_axes: dict[str, Axis] = field(default_factory=dict)
    """Those that read otherwise in a heat map."""
    against_cost: bool = False
    """The headline is drawn against the training time."""
    mask_maps: tuple[MaskMap, ...] = ()
    """The first whose array a step has saved is drawn."""
    column_groups: tuple[str, str] | None = None
    """Two settings that lay a table out: one heads each group of columns, and one stands beside the data set."""
    against_passes: bool = False
    """Its rows have `passes`, and its certified accuracy is drawn against those, together with other defences'."""
    side_by_side: dict[str, str] = field(default_factory=dict)
    """The metrics of its main table, each with a short heading. Default: the headline alone."""
    keeps_misses: bool = False
    """Its steps save their nearest misses, for galleries."""
    answer: str | None = None
    """The rows' column that holds the predicted class, if its example pictures are of its first images."""
    sheets: dict[str, str] = field(default_factory=dict)
    """Its pictures that have a row for each example, with the image and then panels; and what a panel is of."""

    def metric(self, name: str) -> Metric:
        found = self.metrics.get(name) or (ACCURACY if name.endswith("accuracy") else Metric())
        return replace(found, label=found.label or name.replace("_", " "))

    def in_order(self, names: Iterable[str]) -> list[str]:
        """The declared ones first, in their order."""
        names = list(dict.fromkeys(names))
        return [name for name in self.metrics if name in names] + [name for name in names if name not in self.metrics]


@cache
def _adapter() -> TypeAdapter[Declarations]:
    return TypeAdapter(Declarations)


def check_declarations(declared: Declarations) -> None:
    """A sweep's map that held a plug-in's mistake could not be read back."""
    try:
        _adapter().validate_python(_adapter().dump_python(declared, warnings=False))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, ("declarations()", *first["loc"])))
        raise InputError(f"{where} is {first['input']!r:.60}. {first['msg']}.") from error


class TitlePart(NamedTuple):
    """One setting of one step in words, as ("masks", "6x6")."""

    setting: str
    text: str


@dataclass(frozen=True)
class PassCost:
    """In passes of one whole image through the whole model, counted by the tokens that go through each block."""

    an_image: float = 1
    a_view: float = 1

    def of(self, views: float) -> float:
        return self.an_image + self.a_view * views


@dataclass(frozen=True)
class CertifiedDefence:
    """A defence that a step certifies, and the metric that says how many images."""

    settings: DefenceSettings
    metric: str
    promise: str = ""
    """What its certificate says. Only defences with the same promise can be ranked."""
    cost: PassCost = field(default_factory=PassCost)
