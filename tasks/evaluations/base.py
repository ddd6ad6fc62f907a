"""What an evaluation is. It sees the images a chunk at a time, so that chunks can be shared out and saved."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch

from tasks.core.arrays import Arrays, npz
from tasks.core.errors import InputError
from tasks.core.pictures import contact_sheet
from tasks.core.registry import EVALUATIONS, Component
from tasks.core.settings import Patch, Precision, patch_size, pixels
from tasks.core.sizes import Size, size_of
from tasks.core.values import Columns
from tasks.evaluations import undeclared
from tasks.evaluations.declarations import (
    ACCURACY,
    ARRAYS_FILE,
    EXAMPLES_FILE,
    PERCENT,
    Axis,
    CertifiedDefence,
    Declarations,
    TitlePart,
)
from tasks.evaluations.draws import CellDraw
from tasks.evaluations.loaded import Chunk, LoadedModel
from tasks.evaluations.misses import Miss
from tasks.evaluations.titles import joined, title_part
from tasks.models.model import Model, ModelInfo
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds


class EvidencedFailure(InputError):
    """A failure with files that show it, which are saved beside its cause."""

    def __init__(self, message: str, files: dict[str, bytes] | None = None) -> None:
        super().__init__(message)
        self.files = files or {}


@dataclass
class Outcome:
    """What an evaluation found in one chunk."""

    rows: dict[str, Any]
    """Columns, as NumPy or Arrow arrays, with one row for each image unless `images` says otherwise."""
    examples: Arrays = field(default_factory=dict)
    """Kept from the first chunk that has any."""
    sums: Arrays = field(default_factory=dict)
    """Added up over all chunks."""
    images: np.ndarray | None = None
    """For each row, its image's place in the chunk."""
    misses: list[Miss] = field(default_factory=list)


class Evaluation(Component):
    """Subclass this, set `kind`, and write `run`. Annotated attributes become its settings.

    Its methods' arguments `subject` and `bench` are what the rest of the code calls `setup` and `loaded`.
    """

    registry = EVALUATIONS
    levels: ClassVar[dict[str, list[Any]]] = {}
    """The values to sweep for settings that the sweep file leaves out."""
    needs_labels: ClassVar[bool] = True
    learns: ClassVar[bool] = False
    """It uses the training images, if there are any."""
    shares_views: ClassVar[bool] = False
    """It uses views that the cell's other such evaluations have had scored."""

    precision: Precision = "fp32"
    """mixed scores in half precision, and scores close calls again in float32."""

    def resolve(self, subject: ModelSetup) -> list[Self]:
        """This evaluation with every default settled. Raises `InputError` or `NotApplicable`."""
        return [self]

    def position(self) -> int:
        """Evaluations of one kind run in this order on each chunk, so that one can go on from another's work."""
        return 0

    def needs_only_top_class(self) -> bool:
        """Whether its results follow from each view's top class, with no confidence, loss or gradient."""
        return False

    def is_random(self) -> bool:
        """Whether the seed bears on the result."""
        return True

    def cell_draws_ahead(self, size: Size) -> Iterable[CellDraw]:
        """What `run` will ask `Chunk.cells` for, so that it can be drawn while the images are decoded."""
        return ()

    def helpers(self, subject: ModelSetup) -> dict[str, Model]:
        """Other models that it needs, which `LoadedModel.helpers` then holds under the same names."""
        return {}

    def check_helper(self, helper: ModelInfo) -> None:
        """Raise `InputError` if a model from `helpers` will not do."""

    def passes(self, subject: ModelSetup) -> float:
        """The most forward passes that an image takes."""
        return 1

    def timing_key(self) -> Hashable:
        """Evaluations of one kind with equal keys take the same time for a pass, so only one of them is timed."""
        return self.precision

    def seconds_a_pass(self, chunk: Chunk) -> float:
        """A short timing, in seconds for each of `passes`."""
        elapsed = seconds(lambda: self.run(chunk, self.prepare(chunk.loaded)), chunk.loaded.device)
        return elapsed / len(chunk) / self.passes(chunk.loaded.setup)

    def columns(self) -> Columns:
        """The settings as result columns."""
        values = self.model_dump(mode="json")
        if (patch := values.pop("patch", None)) and patch.endswith("px"):
            values["patch_h"], values["patch_w"] = size_of(patch)
        return values

    @classmethod
    def declarations(cls) -> Declarations:
        """The metrics' units and directions, and the settings that figures run along."""
        axes = {"site": Axis("Site"), "drop": Axis("Information lost", PERCENT)}
        defends = {"masks", "patch", "fill"} <= cls.model_fields.keys()
        return Declarations(
            metrics=dict.fromkeys(["certified_accuracy"] * defends + ["accuracy"], ACCURACY),
            against_cost=defends,
            axes={key: axis for key, axis in axes.items() if key in cls.model_fields},
            heat_map_axes={"drop": Axis("Features dropped", PERCENT)},
        )

    def certified_defence(self) -> CertifiedDefence | None:
        """The defence that this evaluation certifies, which `save-model` may save with the weights."""
        return None

    def title(self) -> str:
        """Tells this evaluation from every other, as in certify/39px/6x6."""
        return joined(self.kind, self._title_parts())

    def _title_parts(self) -> list[TitlePart]:
        parts = [title_part(key, value) for key, value in self.title_settings().items() if self._is_titled(key, value)]
        return sorted(parts, key=lambda part: part.text == "mixed" or part.setting == "repeats")

    def title_settings(self) -> Columns:
        return self.model_dump(mode="json")

    def _is_titled(self, key: str, value: Any) -> bool:
        field = type(self).model_fields.get(key)
        return field is None or value != field.default or (value is not None and key in (*self.levels, "masks", "grid"))

    def label_parts(self, varying: Collection[str]) -> list[TitlePart]:
        """For people: the title's parts, with the defaults that it leaves out where they are levels of an axis."""
        parts = self._title_parts()
        if self.title() != joined(self.kind, parts):  # a plug-in's own wording
            own = self.title().removeprefix(self.kind).lstrip("/ ")
            parts = undeclared.parts_of(f"{self.kind}/{own}", self.columns()) if own else []
        unsaid = {k: v for k, v in self.title_settings().items() if k in varying and not self._is_titled(k, v)}
        parts += [title_part(key, value) for key, value in unsaid.items() if value is not None]
        return parts or [title_part(key, None) for key in unsaid][:1]

    def prepare(self, bench: LoadedModel) -> Arrays:
        """Work to do once, before any chunk. What it returns is passed to `run` and `files`."""
        return {}

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        raise NotImplementedError

    def illustrate(self, chunk: Chunk) -> torch.Tensor | None:
        """For previews: the model's input under this evaluation, if that is quick to make."""
        return None

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        """Each metric's value in each row. `declarations` says what they are."""
        return {"accuracy": rows["prediction"] == rows["label"]}

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        """Pictures and arrays to save, from the examples, the sums and what was prepared."""
        rest = {name: array for name, array in arrays.items() if name != "examples"}
        files = {ARRAYS_FILE: npz(rest)} if rest else {}
        return files | ({EXAMPLES_FILE: contact_sheet(arrays["examples"])} if "examples" in arrays else {})


class PatchEvaluation(Evaluation):
    patch: Patch | None = None
    """Default: the cell's patch."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        return [self.model_copy(update={"patch": pixels(patch_size(self.patch or setup.patch, setup.size))})]

    @property
    def patch_size(self) -> Size:
        return size_of(self.patch)
