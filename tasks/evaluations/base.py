"""The base class of evaluations, which measure a model on a data set.

An evaluation sees the images one chunk at a time, so that chunks can be shared between workers and saved as they end.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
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
from tasks.evaluations.declarations import (
    ACCURACY,
    ARRAYS_FILE,
    EXAMPLES_FILE,
    CertifiedDefence,
    Declarations,
    RowLabel,
    TitlePart,
)
from tasks.evaluations.draws import TileDraw
from tasks.evaluations.loaded_model import Chunk, LoadedModel
from tasks.evaluations.misses import Miss
from tasks.evaluations.titles import joined, parts_of_custom_title, title_part
from tasks.models.model import Model, ModelInfo
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds


class EvidencedFailure(InputError):
    """An evaluation's failure that comes with files as evidence, which are saved beside its error message.

    `unsound_rule` is the digest of a plug-in defence's code, if the failure proves that its certificates are false.
    """

    def __init__(self, message: str, files: dict[str, bytes] | None = None, unsound_rule: str | None = None) -> None:
        super().__init__(message)
        self.unsound_rule = unsound_rule
        self.files = files or {}


@dataclass
class Outcome:
    """What `Evaluation.run` found in one chunk, which is a batch of the evaluation images.

    Attributes:
        rows: Result columns by name, as NumPy or Arrow arrays, with one row per image unless `images` is given. The
            columns `image` and `label` are added for you.
        examples: Arrays for `Evaluation.files`, usually from `Chunk.examples`. Only the first chunk's are kept.
        sums: Arrays for `Evaluation.files` that are added up over all the chunks.
        images: For each row, the index of its image in the chunk. Give this if an image has no row, or several.
        misses: Pictures of images that narrowly failed certification, for the report's galleries.
    """

    rows: dict[str, Any]
    examples: Arrays = field(default_factory=dict)
    sums: Arrays = field(default_factory=dict)
    images: np.ndarray | None = None
    misses: list[Miss] = field(default_factory=list)


class Evaluation(Component):
    """Base class of evaluations, which measure a model on a data set.

    To write one, subclass this, set `kind`, write `run`, and decorate the class with `masksweep.register`. Annotated
    attributes become its settings in the sweep file.

    Planning calls `resolve`. A run calls `prepare`, then `run` on each chunk of images, and finally `metrics` and
    `files`. Only `run` has no default.
    """

    registry = EVALUATIONS
    levels: ClassVar[dict[str, list[Any]]] = {}
    """The values to sweep over, for each setting that the sweep file leaves out."""
    needs_labels: ClassVar[bool] = True
    """Whether the evaluation needs labelled images, and a model that can classify them."""
    learns: ClassVar[bool] = False
    """Whether the evaluation uses the training images, if there are any."""
    shares_views: ClassVar[bool] = False
    """Whether the evaluation reuses masked predictions from the model's other evaluations that also set this."""
    newest_column: ClassVar[str] = "image"
    """A column of the rows that earlier releases lacked. An unfinished step's chunks without it are computed again."""
    renamed_columns: ClassVar[dict[str, str]] = {}
    """The result column for each setting whose own name is reserved."""

    precision: Precision = "fp32"
    """fp32 runs the model in float32. mixed runs it in half precision, and repeats close calls in float32."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        """Return copies of this evaluation with the settings that depend on the model or the data set filled in.

        In the built-in evaluations, for example, a patch of "3%" becomes a size in pixels. This is called while the
        sweep is planned. The default changes nothing.

        Returns:
            The evaluations to run in place of this one. There are several if a default stands for several values.

        Raises:
            InputError: A setting is wrong for this model, and the sweep is refused.
            NotApplicable: The evaluation does not suit this model, and is skipped for it.
        """
        return [self]

    def prepare(self, loaded: LoadedModel) -> Arrays:
        """Do any work that is needed once, before any image is evaluated. The result goes to `run` and `files`."""
        return {}

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        """Evaluate the model on one chunk, which is a batch of the evaluation images.

        Args:
            chunk: The images [N, 3, H, W] and their labels, with the model under `chunk.loaded`.
            prepared: What `prepare` returned.

        Returns:
            The result columns, usually with one row per image. The default `metrics` reads the column `prediction`.
        """
        raise NotImplementedError

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        """Compute each metric's value in each row of results. The default is the accuracy of the column `prediction`.

        Args:
            rows: The columns that `run` returned for all the images, with `image` and `label` added.

        Returns:
            A series for each metric's name. It is averaged within each image, and then over the images.
        """
        return {"accuracy": rows["prediction"] == rows["label"]}

    @classmethod
    def declarations(cls) -> Declarations:
        """Declare how reports show the results: each metric's unit and direction, and the axes of the figures."""
        return Declarations(metrics={"accuracy": ACCURACY})

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        """Make the files to save with the results. By default: a picture of the examples, and all the other arrays.

        Args:
            arrays: What `prepare` returned, together with the `examples` and `sums` that `run` returned.

        Returns:
            Each file's contents by its name.
        """
        files = {}
        others = {name: array for name, array in arrays.items() if name != "examples"}
        if others:
            files[ARRAYS_FILE] = npz(others)
        if "examples" in arrays:
            files[EXAMPLES_FILE] = contact_sheet(arrays["examples"])
        return files

    def illustrate(self, chunk: Chunk) -> torch.Tensor | None:
        """Return the images [N, 3, H, W] as this evaluation would show them to the model, for a preview.

        The default returns None, for no preview. That suits an evaluation whose inputs are slow to make.
        """
        return None

    def certified_defence(self) -> CertifiedDefence | None:
        """Return the defence that this evaluation certifies, if any. `save-model` may save it with the weights."""
        return None

    # What the planner needs to know

    def in_folder(self, folder: Path) -> Self:
        """Return the evaluation, told the sweep file's folder. Override this if one of its settings is a path."""
        return self

    def tuning_metric(self) -> str:
        """Return the metric by which tuning ranks candidates, if the sweep file names this evaluation but no metric."""
        return next(iter(self.declarations().metrics), "")

    def position(self) -> int:
        """Return a number by which a model's evaluations of this kind are sorted before they run, the lowest first.

        Override this if an evaluation can reuse the work of the one that ran before it.
        """
        return 0

    def needs_only_top_class(self) -> bool:
        """Tell whether the results depend only on predicted classes, and on no confidence, loss or gradient."""
        return False

    def is_random(self) -> bool:
        """Tell whether the results depend on the seed. If not, seeds with the same weights share one result."""
        return True

    def cell_draws_ahead(self, size: Size) -> Iterable[TileDraw]:
        """List the random choices of grid tiles that `run` will need, so that they can be drawn during decoding.

        `run` gets them from `Chunk.cells`.
        """
        return ()

    def auxiliary_models(self, setup: ModelSetup) -> dict[str, Model]:
        """Name any other models that are needed, such as a saliency model. The `LoadedModel` will hold them."""
        return {}

    def check_auxiliary_model(self, model: ModelInfo) -> None:
        """Raise `InputError` if an auxiliary model that `auxiliary_models` asked for is unsuitable."""

    def passes(self, setup: ModelSetup) -> float:
        """Return the most forward passes that one image can take, for estimates of time and progress."""
        return 1

    def timing_key(self) -> Hashable:
        """Return a key that is equal for evaluations of this kind that run equally fast, so that only one is timed."""
        return self.precision

    def seconds_a_pass(self, chunk: Chunk) -> float:
        """Time the evaluation on a batch of images, and return the seconds per forward pass.

        The number of forward passes per image is taken from the method `passes`.
        """
        elapsed = seconds(lambda: self.run(chunk, self.prepare(chunk.loaded)), chunk.loaded.device)
        return elapsed / len(chunk) / self.passes(chunk.loaded.setup)

    # How the settings appear in results

    def columns(self) -> Columns:
        """Return the settings as columns of the results table. A patch in pixels becomes `patch_h` and `patch_w`."""
        values = {self.renamed_columns.get(key, key): value for key, value in self.model_dump(mode="json").items()}
        patch = values.pop("patch", None)
        if patch and patch.endswith("px"):
            values["patch_h"], values["patch_w"] = size_of(patch)
        return values

    def title(self) -> str:
        """Return the name that tells this evaluation from a sweep's others, such as "certify/39px/6x6"."""
        return joined(self.kind, self._title_parts())

    def title_settings(self) -> Columns:
        """Return the settings that make up the evaluation's title, such as "certify/39px/6x6", in their order."""
        return self.model_dump(mode="json")

    def label_parts(self, varying: Collection[str]) -> list[TitlePart]:
        """Return the phrases that describe the evaluation's settings in reports, such as "39px" and "6x6".

        Args:
            varying: The settings that vary in the sweep. They are shown even at their defaults, unlike in the title.
        """
        parts = self._title_parts()
        if self.title() != joined(self.kind, parts):  # a plug-in has overridden `title`
            parts = parts_of_custom_title(self.kind, self.title())
        left_out = {
            key: value
            for key, value in self.title_settings().items()
            if key in varying and not self._is_in_title(key, value)
        }
        parts += [title_part(key, value) for key, value in left_out.items() if value is not None]
        if not parts and left_out:
            return [title_part(next(iter(left_out)), None)]
        return parts

    def row_label(self) -> RowLabel | None:
        """Return the settings that label a row of the evaluation's tables. By default, all of them head columns."""
        return None

    def _title_parts(self) -> list[TitlePart]:
        settings = self.title_settings()
        parts = [title_part(key, value) for key, value in settings.items() if self._is_in_title(key, value)]
        return sorted(parts, key=lambda part: part.text == "mixed" or part.setting == "repeats")  # those two go last

    def _is_in_title(self, key: str, value: Any) -> bool:
        """Tell whether the evaluation's title shows a setting. Most are left out while they are at their default."""
        field = self.setting_fields().get(key)
        if field is None or value != field.default:
            return True
        return value is not None and key in (*self.levels, "masks", "grid")


class PatchEvaluation(Evaluation):
    """Base class of evaluations that involve an adversarial patch of a given size."""

    patch: Patch | None = None
    """The patch size, as a share of the input (3%) or in pixels (39px). Default: the sweep's patch."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        size = patch_size(self.patch or setup.patch, setup.size)
        return [self.model_copy(update={"patch": pixels(size)})]

    @property
    def patch_size(self) -> Size:
        """The patch's height and width in pixels. Use it only after `resolve` has converted `patch` to pixels."""
        return size_of(self.patch)
