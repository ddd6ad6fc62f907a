"""What an evaluation declares about its results, so that tables and figures need no code for each kind.

These are plain values. They are stored with the sweep, so a report needs neither PyTorch nor the plug-ins, and their
field names must not change.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from tasks.core.errors import InputError
from tasks.core.values import DefenceSettings

PERCENT = "%"

# The files that an evaluation saves by default.
ARRAYS_FILE = "arrays.npz"
EXAMPLES_FILE = "examples.png"

# Saved arrays that say which images the examples show and what was predicted, where `Declarations.answer` cannot.
EXAMPLE_ROWS = "example_rows"
EXAMPLE_ANSWERS = "example_answers"


@dataclass(frozen=True)
class Metric:
    """How tables and figures show one of an evaluation's metrics.

    Attributes:
        label: The name that readers see. Default: the metric's key, with spaces for underscores.
        unit: The unit, such as "nats". With "%", the values are shares from 0 to 1, and are shown as percentages.
        better: "higher" or "lower". If given, tables mark the best strategy and test the others against it.
        hits: Whether each row is a hit (1) or a miss (0). If so, the mean gets a Wilson confidence interval.
        heading: A shorter name for narrow headings. Default: the label without a final "accuracy".
        is_exception: Whether it counts something unusual, so that tables leave it out while it is zero everywhere.
    """

    label: str = ""
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    hits: bool = False
    heading: str = ""
    is_exception: bool = False

    @property
    def scale(self) -> int:
        """The factor from stored values to displayed ones: 100 for percentages, otherwise 1."""
        return 100 if self.unit == PERCENT else 1

    @property
    def short_label(self) -> str:
        """The name for narrow headings."""
        return self.heading or self.label.removesuffix(" accuracy")


ACCURACY = Metric(unit=PERCENT, better="higher", hits=True)


@dataclass(frozen=True)
class Axis:
    """How a figure labels a numeric setting that it uses as an axis.

    Attributes:
        label: The name on the axis.
        unit: The unit, such as "px". With "%", the values are shares from 0 to 1, and are shown as percentages.
    """

    label: str
    unit: str = ""

    @property
    def scale(self) -> int:
        """The factor from stored values to displayed ones: 100 for percentages, otherwise 1."""
        return 100 if self.unit == PERCENT else 1


@dataclass(frozen=True)
class MaskMap:
    """A heat map over mask positions that the report should draw from one of an evaluation's saved arrays."""

    array: str
    """The name of an array [rows, columns, ...] that counts images at each mask. Further axes are averaged."""
    heading: str
    caption: str
    scale: str
    """The label of the colour bar."""


@dataclass(frozen=True)
class ImageMaps:
    """A picture that an evaluation saves of a few images in one row, with a map over each in a second row."""

    file: str
    rows: str
    """The name of a saved array that gives each image's row in the results."""
    metric: str
    """The metric, and result column, whose value for each image is printed above it."""
    word: str
    """A word that follows each value, to say what it measures."""
    caption: str


@dataclass(frozen=True)
class Convergence:
    """A curve of an attack's success against the work done so far. Give either `array`, or `metric` and `column`."""

    caption: str
    axis: str
    """The label of the axis that shows the work."""
    measure: str = "Attack success"
    """The label of the axis that shows the success."""
    array: str = ""
    """The name of a saved array with the share of successes at each step."""
    metric: str = ""
    """The metric that is 1 for each image on which the attack succeeded."""
    column: str = ""
    """The result column with the work that was spent on each image."""


@dataclass(frozen=True)
class Declarations:
    """How the summary and the report show the results of one kind of evaluation. Most need only `metrics` and `axes`.

    Attributes:
        metrics: Each metric by its key. The first is the headline metric, which figures draw. A metric that is left
            out is shown as an accuracy if its key ends in "accuracy", and otherwise as a plain number.
        axes: Each numeric setting's axis. Where two of these settings are set, the headline also gets a heat map.
        heat_map_axes: Axes that replace those of `axes` in heat maps.
        against_cost: Whether to draw the headline against the cost of training.
        mask_maps: Heat maps over mask positions. The first whose array was saved is drawn.
        column_groups: Two settings that head the results table's columns. The first goes in the top header row, and
            the second below the data set's name.
        against_passes: Whether to compare this defence with others in a chart of certified accuracy against forward
            passes per image. The results need a column `passes`.
        side_by_side: The metrics of the main table, each with a short heading. Default: the headline alone.
        keeps_misses: Whether the evaluation saves pictures of images that narrowly failed, for galleries.
        answer: The result column that holds the predicted class. Reports caption the example pictures from its first
            rows, so give it only if the examples show the first images.
        sheets: Saved pictures that have a row per example, with the image and then panels. Each file's name maps to
            what a panel shows, such as "head".
        image_maps: Saved pictures of maps over a few images.
        subject: What the main table shows, for its caption. Default: made from the metrics' labels.
        legend: Sentences to print under every table, which say how the metrics are to be read.
        beside_headline: Metrics that curves draw together with the headline, each model in a panel of its own.
        convergence: How to draw an attack's success against its steps.
        gallery: Whether to show the example pictures of many results together, instead of those of one.
        name: What captions call the evaluation, such as "double masking". Default: its kind.
    """

    metrics: dict[str, Metric] = field(default_factory=dict)
    axes: dict[str, Axis] = field(default_factory=dict)
    heat_map_axes: dict[str, Axis] = field(default_factory=dict)
    against_cost: bool = False
    mask_maps: tuple[MaskMap, ...] = ()
    column_groups: tuple[str, str] | None = None
    against_passes: bool = False
    side_by_side: dict[str, str] = field(default_factory=dict)
    keeps_misses: bool = False
    answer: str | None = None
    sheets: dict[str, str] = field(default_factory=dict)
    image_maps: tuple[ImageMaps, ...] = ()
    subject: str = ""
    legend: str = ""
    beside_headline: tuple[str, ...] = ()
    convergence: Convergence | None = None
    gallery: bool = False
    name: str = ""

    def metric(self, name: str) -> Metric:
        """Return how to show the metric with this key, whether or not it was declared. The result has a label."""
        found = self.metrics.get(name) or (ACCURACY if name.endswith("accuracy") else Metric())
        return replace(found, label=found.label or name.replace("_", " "))

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Sort metric keys for display and remove repeats: the declared ones in their order, and then the rest."""
        names = list(dict.fromkeys(names))
        return [name for name in self.metrics if name in names] + [name for name in names if name not in self.metrics]


@cache
def _adapter() -> TypeAdapter[Declarations]:
    return TypeAdapter(Declarations)


def check_declarations(declared: Declarations) -> None:
    """Raise `InputError` if a plug-in's declarations hold an invalid value, which would make the sweep unreadable."""
    try:
        _adapter().validate_python(_adapter().dump_python(declared, warnings=False))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, ("declarations()", *first["loc"])))
        raise InputError(f"{where} is {first['input']!r:.60}. {first['msg']}.") from error


class TitlePart(NamedTuple):
    """One part of an evaluation's title, with the setting that it describes, as in ("masks", "6x6")."""

    setting: str
    text: str


@dataclass(frozen=True)
class RowLabel:
    """The part of an evaluation's settings that labels a row of its tables, so that its values are compared."""

    heading: str
    """The heading of the column of such labels, such as "Defence"."""
    name: str
    settings: tuple[str, ...]
    """The setting that the name stands for, and then those whose words follow the name. They head no column."""
    meaning: str = ""
    """Any words that say how this row's numbers differ in meaning from the usual. They get columns of their own."""


@dataclass(frozen=True)
class PassCost:
    """The work that a defence does for one image, in forward passes of a whole image through the whole model.

    A masked view of the image costs less than one pass if it drops tokens, or shares the work of the model's first
    blocks with other views. Its cost is in proportion to the number of tokens that each block processes.
    """

    an_image: float = 1
    """The fixed cost per image."""
    a_view: float = 1
    """The cost per masked view."""

    def of(self, views: float) -> float:
        """Return the forward passes for one image that needs this many masked views."""
        return self.an_image + self.a_view * views


@dataclass(frozen=True)
class CertifiedDefence:
    """The defence that an evaluation certifies, as recorded for reports and for `save-model`."""

    settings: DefenceSettings
    metric: str
    """The key of the metric that gives the share of certified images. Empty if saved models are not to state one."""
    promise: str = ""
    """What the certificate guarantees, in words. Only defences with the same promise are compared."""
    cost: PassCost = field(default_factory=PassCost)
    preference: int = 0
    """How readily `save-model` chooses it, the lowest first."""
    cost_setting: str | None = None
    """The setting, if any, that trades accuracy for forward passes. Reports join its values into a curve."""
    plugin_digest: str | None = None
    """For a plug-in defence: the digest of its code, by which the store remembers if an attack has broken it."""
