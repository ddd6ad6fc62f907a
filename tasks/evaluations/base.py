"""What an evaluation is. It sees the images a chunk at a time, so that chunks can be shared out and saved."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import nn

from tasks.data.loader import Decoded, Images
from tasks.devices import half_precision, true_float32, upload
from tasks.errors import InputError
from tasks.evaluations.draws import CellDraw, image_rngs
from tasks.masks import Size
from tasks.memory import BatchSize
from tasks.models.model import Model, ModelInfo
from tasks.pictures import contact_sheet, npz
from tasks.registry import EVALUATIONS, Component
from tasks.scoring.fusing import with_fast_layers
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.tuning import Techniques, batch_size_for, seconds
from tasks.settings import Fill, Patch, Precision, patch_size, percent, pixels, size_of
from tasks.subject import Subject

Arrays = dict[str, np.ndarray]
EXAMPLES = 4
T = TypeVar("T")


class EvidencedFailure(InputError):
    """A failure with files that show it, which are saved beside its cause."""

    def __init__(self, message: str, files: dict[str, bytes] | None = None) -> None:
        super().__init__(message)
        self.files = files or {}


@dataclass
class Bench:
    """A model in evaluation mode, on its device, with all that its evaluations share."""

    model: nn.Module
    subject: Subject
    images: Images
    seed: int = 0
    training_images: Callable[[], Images] | None = None
    helpers: dict[str, ModelInfo] = field(default_factory=dict)
    shared: Callable[[Any, Callable[[], Arrays]], Arrays] = lambda key, compute: compute()
    """Arrays that other models can use too, by a key of plain JSON."""
    pulse: Callable[[], None] = lambda: None
    """Long loops call this often. It raises when the run is to stop."""
    techniques: Techniques = field(default_factory=Techniques)
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)
        self.device = next(self.model.parameters()).device

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def scorer(self, fill: Fill = "mean", precision: Precision = "fp32") -> ViewScorer:
        def make() -> ViewScorer:
            value = self.subject.preprocess.fill_value(fill)
            scorer = ViewScorer(self.model, value, mixed=precision == "mixed", techniques=self.techniques)
            # Every replica checks and calibrates on the same images, whichever chunks it goes on to get.
            if len(sample := self.images.decode(np.arange(min(4, len(self.images)))).pixels):
                scorer.prepare(self.subject.preprocess.normalise(upload(sample, self.device)))
            return scorer

        return self.once(("scorer", fill, precision), make)

    def batch_size(self, purpose: str, most: int | None = None) -> BatchSize:
        """One for each kind of pass, since one with gradients runs out of memory long before one without."""
        usual = batch_size_for(torch.empty(0, 3, *self.subject.size, device=self.device))
        return self.once(("batch size", purpose), lambda: BatchSize(most or usual))

    def infer(self, precision: Precision, work: Callable[[int, bool], list[torch.Tensor]]) -> list[torch.Tensor]:
        """`work(batch size, half precision)`, for studies that run the model themselves instead of through a scorer.

        It is run again with smaller batches if memory runs out, and in float32 if half precision overflows.
        """

        def attempt(half: bool) -> list[torch.Tensor]:
            with torch.inference_mode(), true_float32(), half_precision(self.device, half):
                return self.batch_size("inference").attempt(lambda size: work(size, half))

        results = attempt(precision == "mixed")
        if precision == "mixed" and not torch.stack([result.isfinite().all() for result in results]).all():
            return attempt(half=False)
        return results

    @cached_property
    def open_model(self) -> nn.Module:
        """A fast twin with all the model's modules still in place, for studies that look inside."""
        return with_fast_layers(self.model)


class Chunk:
    """Some decoded images, which all of a cell's evaluations share."""

    def __init__(self, bench: Bench, decoded: Decoded) -> None:
        self.bench, self.decoded = bench, decoded
        self.keys, self.labels = decoded.keys, decoded.labels
        self.preprocess = bench.subject.preprocess
        self.pixels = upload(decoded.pixels, bench.device)
        self.images = self.preprocess.normalise(self.pixels)
        """The model's input, [N, 3, H, W]."""
        self.memo: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def size(self) -> Size:
        return self.bench.subject.size

    def rngs(self, *condition: object) -> list[np.random.Generator]:
        """A generator for each image that depends on the seed, the image and the condition alone."""
        return image_rngs(self.bench.seed, self.keys, *condition)

    def cells(self, draw: CellDraw) -> torch.Tensor:
        """Flags [N, h, w] on the device. The decoding workers have usually drawn them already."""
        packed = self.decoded.drawn.get(draw)
        packed = draw.packed(self.bench.seed, self.keys) if packed is None else packed
        return upload(draw.unpack(packed), self.bench.device)

    def examples(self, images: torch.Tensor) -> Arrays:
        return {"examples": self.preprocess.to_pixels(images[:EXAMPLES]).numpy()}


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


def _title_part(key: str, value: Any) -> str:
    if value is None:
        return f"{key} none"
    if key in ("drop", "mass"):
        return percent(value)
    if key == "masks":
        return value if isinstance(value, str) else f"{value}x{value}"
    if key in ("patch", "grid", "region", "corner", "under", "precision"):
        return value
    return key if value is True else f"{key} {value}".replace("/", ":")


class Evaluation(Component):
    """Subclass this, set `kind`, and write `run`. Annotated attributes become its settings."""

    registry = EVALUATIONS
    levels: ClassVar[dict[str, list[Any]]] = {}
    """The values to sweep for settings that the sweep file leaves out."""
    needs_labels: ClassVar[bool] = True
    learns: ClassVar[bool] = False
    """It uses the training images, if there are any."""

    precision: Precision = "fp32"
    """mixed scores in half precision, and scores close calls again in float32."""

    def resolve(self, subject: Subject) -> list[Self]:
        """This evaluation with every default settled. Raises `InputError` or `NotApplicable`."""
        return [self]

    def position(self) -> int:
        """Evaluations of one kind run in this order on each chunk, so that one can go on from another's work."""
        return 0

    def is_random(self) -> bool:
        """Whether the seed bears on the result."""
        return True

    def cell_draws_ahead(self, size: Size) -> Iterable[CellDraw]:
        """What `run` will ask `Chunk.cells` for, so that it can be drawn while the images are decoded."""
        return ()

    def helpers(self, subject: Subject) -> dict[str, Model]:
        """Other models that it needs, which `Bench.helpers` then holds under the same names."""
        return {}

    def check_helper(self, helper: ModelInfo) -> None:
        """Raise `InputError` if a model from `helpers` will not do."""

    def passes(self, subject: Subject) -> float:
        """The most forward passes that an image takes."""
        return 1

    def seconds_a_pass(self, chunk: Chunk) -> float:
        """A short timing, in seconds for each of `passes`."""
        elapsed = seconds(lambda: self.run(chunk, self.prepare(chunk.bench)), chunk.bench.device)
        return elapsed / len(chunk) / self.passes(chunk.bench.subject)

    def columns(self) -> dict[str, Any]:
        """The settings as result columns."""
        values = self.model_dump(mode="json")
        if (patch := values.pop("patch", None)) and patch.endswith("px"):
            values["patch_h"], values["patch_w"] = size_of(patch)
        return values

    def title(self) -> str:
        """Tells this evaluation from every other, as in certify/39px/6x6."""
        parts = [self.kind]
        parts += [
            _title_part(key, value) for key, value in self.title_settings().items() if self._is_titled(key, value)
        ]
        return "/".join(sorted(parts, key=lambda part: part == "mixed" or part.startswith("repeats ")))

    def title_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def _is_titled(self, key: str, value: Any) -> bool:
        field = type(self).model_fields.get(key)
        return field is None or value != field.default or (value is not None and key in (*self.levels, "masks", "grid"))

    def title_among(self, varying: Collection[str]) -> str:
        """For people: the title, with the defaults that it leaves out where they are levels of an axis."""
        unsaid = {k: v for k, v in self.title_settings().items() if k in varying and not self._is_titled(k, v)}
        parts = [self.title(), *(_title_part(key, value) for key, value in unsaid.items() if value is not None)]
        if parts == [self.kind]:
            parts += [_title_part(key, None) for key in unsaid][:1]
        return "/".join(parts)

    def prepare(self, bench: Bench) -> Arrays:
        """Work to do once, before any chunk. What it returns is passed to `run` and `files`."""
        return {}

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        raise NotImplementedError

    def illustrate(self, chunk: Chunk) -> torch.Tensor | None:
        """For previews: the model's input under this evaluation, if that is quick to make."""
        return None

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        """Each metric's value in each row. Names that end in `accuracy` get a Wilson interval."""
        return {"accuracy": rows["prediction"] == rows["label"]}

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        """Pictures and arrays to save, from the examples, the sums and what was prepared."""
        rest = {name: array for name, array in arrays.items() if name != "examples"}
        files = {"arrays.npz": npz(rest)} if rest else {}
        return files | ({"examples.png": contact_sheet(arrays["examples"])} if "examples" in arrays else {})


class PatchEvaluation(Evaluation):
    patch: Patch | None = None
    """Default: the cell's patch."""

    def resolve(self, subject: Subject) -> list[Self]:
        return [self.model_copy(update={"patch": pixels(patch_size(self.patch or subject.patch, subject.size))})]

    @property
    def patch_size(self) -> Size:
        return size_of(self.patch)
