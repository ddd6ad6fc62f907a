"""What an evaluation is handed: a model that is ready to run, and a chunk of decoded images."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from tasks.core.arrays import Arrays
from tasks.core.devices import half_precision, true_float32, upload
from tasks.core.memory import BatchSize
from tasks.core.settings import Fill, MaskFill, Precision
from tasks.core.sizes import Size
from tasks.data.loader import Decoded, Images
from tasks.evaluations.draws import CellDraw, image_rngs
from tasks.models.model import ModelInfo
from tasks.models.setup import ModelSetup
from tasks.scoring.dropping import scorer_for
from tasks.scoring.fast_paths import Techniques, batch_size_for
from tasks.scoring.fusing import with_fast_layers
from tasks.scoring.scorer import ViewScorer

EXAMPLES = 4
T = TypeVar("T")


@dataclass
class LoadedModel:
    """A model in evaluation mode, on its device, with all that its evaluations share."""

    model: nn.Module
    setup: ModelSetup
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

    @property
    def subject(self) -> ModelSetup:
        """Another name for `setup`, which plug-ins may use."""
        return self.setup

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def scorer(self, fill: MaskFill = "mean", precision: Precision = "fp32", colour: Fill = "mean") -> ViewScorer:
        """With the fill drop, `colour` is that of the masked pixels in tokens that stay."""
        drop = fill == "drop" or self.setup.model.anatomy.windowed
        paint = colour if fill == "drop" else fill

        def make() -> ViewScorer:
            value = self.setup.preprocess.fill_value(paint)
            scorer = scorer_for(self.model, value, drop, mixed=precision == "mixed", techniques=self.techniques)
            # Every replica checks and calibrates on the same images, whichever chunks it goes on to get.
            if len(sample := self.images.decode(np.arange(min(4, len(self.images)))).pixels):
                scorer.prepare(self.setup.preprocess.normalise(upload(sample, self.device)))
            return scorer

        return self.once(("scorer", paint, drop, precision), make)

    def batch_size(self, purpose: str, most: int | None = None) -> BatchSize:
        """One for each kind of pass, since one with gradients runs out of memory long before one without."""
        usual = batch_size_for(torch.empty(0, 3, *self.setup.size, device=self.device))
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

    def __init__(self, loaded: LoadedModel, decoded: Decoded) -> None:
        self.loaded, self.decoded = loaded, decoded
        self.keys, self.labels = decoded.keys, decoded.labels
        self.preprocess = loaded.setup.preprocess
        self.pixels = upload(decoded.pixels, loaded.device)
        self.images = self.preprocess.normalise(self.pixels)
        """The model's input, [N, 3, H, W]."""
        self.memo: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def bench(self) -> LoadedModel:
        """Another name for `loaded`, which plug-ins may use."""
        return self.loaded

    @property
    def size(self) -> Size:
        return self.loaded.setup.size

    def rngs(self, *condition: object) -> list[np.random.Generator]:
        """A generator for each image that depends on the seed, the image and the condition alone."""
        return image_rngs(self.loaded.seed, self.keys, *condition)

    def cells(self, draw: CellDraw) -> torch.Tensor:
        """Flags [N, h, w] on the device. The decoding workers have usually drawn them already."""
        packed = self.decoded.drawn.get(draw)
        packed = draw.packed(self.loaded.seed, self.keys) if packed is None else packed
        return upload(draw.unpack(packed), self.loaded.device)

    def examples(self, images: torch.Tensor) -> Arrays:
        return {"examples": self.preprocess.to_pixels(images[:EXAMPLES]).numpy()}
