"""What an evaluation is given: a model that is ready to run, and a chunk of decoded images."""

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
from tasks.evaluations.draws import TileDraw, image_rngs
from tasks.models.model import ModelInfo
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import Techniques, batch_size_for
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.token_scorers import scorer_for
from tasks.scoring.twins import with_fast_layers

EXAMPLES = 4
"""The number of images in an evaluation's example pictures."""
T = TypeVar("T")


@dataclass
class LoadedModel:
    """A model on its device, in evaluation mode, with the data and caches that its evaluations share.

    Attributes:
        model: The classifier, with gradients off for its weights. It maps images [N, 3, H, W] to logits.
        setup: What planning knows of the model and data set, such as the input size and the preprocessing.
        images: All the evaluation images, not yet decoded.
        seed: The sweep's random seed for this model.
        training_images: A function that opens the training images, if the data set has any.
        auxiliary_models: The auxiliary models that `Evaluation.auxiliary_models` asked for, by name.
        shared: `shared(key, compute)` returns the arrays from `compute()`, cached so that other models can reuse them.
            The key must be plain JSON.
        pulse: A heartbeat that long loops should call often. It raises an exception when the run is to stop.
        techniques: Which speed-ups may be used in running the model on masked images.
        device: The device that the model is on.
    """

    model: nn.Module
    setup: ModelSetup
    images: Images
    seed: int = 0
    training_images: Callable[[], Images] | None = None
    auxiliary_models: dict[str, ModelInfo] = field(default_factory=dict)
    shared: Callable[[Any, Callable[[], Arrays]], Arrays] = lambda key, compute: compute()
    pulse: Callable[[], None] = lambda: None
    techniques: Techniques = field(default_factory=Techniques)
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)
        self.device = next(self.model.parameters()).device

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the result of `make()`, calling it only the first time that this model is asked for this key."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def scorer(self, fill: MaskFill = "mean", precision: Precision = "fp32", colour: Fill = "mean") -> ViewScorer:
        """Return a cached `ViewScorer`, which computes the model's logits quickly for images with or without masks.

        Args:
            fill: The colour of a mask, "mean" or "black", or "drop" to remove a ViT's masked tokens.
            precision: "fp32", or "mixed" for half precision with close calls repeated in float32.
            colour: With the fill "drop", the colour of masked pixels in tokens that are only partly masked.
        """
        drop_tokens = fill == "drop" or self.setup.model.anatomy.windowed
        pixel_fill = colour if fill == "drop" else fill

        def make() -> ViewScorer:
            value = self.setup.preprocess.fill_value(pixel_fill)
            scorer = scorer_for(self.model, value, drop_tokens, mixed=precision == "mixed", techniques=self.techniques)
            # Every replica checks and calibrates on the same images, whichever chunks it goes on to get.
            sample = self.images.decode(np.arange(min(4, len(self.images)))).pixels
            if len(sample):
                scorer.prepare(self.setup.preprocess.normalise(upload(sample, self.device)))
            return scorer

        return self.once(("scorer", pixel_fill, drop_tokens, precision), make)

    def batch_size(self, purpose: str, most: int | None = None) -> BatchSize:
        """Return a batch size that shrinks whenever memory runs out, and stays shrunk for later calls.

        Args:
            purpose: A name for the kind of pass, such as "gradients". Each name has its own size, since a pass with
                gradients runs out of memory long before one without.
            most: The size to start from. Default: one that suits the device and the input size.
        """
        usual = batch_size_for(torch.empty(0, 3, *self.setup.size, device=self.device))
        return self.once(("batch size", purpose), lambda: BatchSize(most or usual))

    def infer(self, precision: Precision, work: Callable[[int, bool], list[torch.Tensor]]) -> list[torch.Tensor]:
        """Run code that calls the model directly, without gradients and in the given precision.

        Args:
            precision: "fp32", or "mixed" for half precision.
            work: A function of the batch size and of whether half precision is on. It is called again with a smaller
                batch size if memory runs out, and in float32 if half precision overflows.

        Returns:
            The tensors that `work` returned.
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
        """A copy of the model with faster layers but the same module tree, for evaluations that look inside it."""
        return with_fast_layers(self.model)


class Chunk:
    """A slice of the evaluation images, decoded and on the model's device. `len()` gives their number, N.

    All of a model's evaluations get the same chunk, so do not change its tensors in place.

    Attributes:
        images: The model's input [N, 3, H, W], normalised.
        pixels: The same images [N, 3, H, W] as bytes from 0 to 255, resized and cropped but not normalised.
        labels: The true class numbers [N], negative for an image without a label.
        keys: Each image's name in the results.
        loaded: The model that is being evaluated.
        preprocess: The model's preprocessing, whose `normalise` turns pixels into its input.
        decoded: The images as the loader gave them, with their `indices` in the split.
        memo: A cache in which evaluations share work on this chunk.
    """

    def __init__(self, loaded: LoadedModel, decoded: Decoded) -> None:
        self.loaded = loaded
        self.decoded = decoded
        self.keys = decoded.keys
        self.labels = decoded.labels
        self.preprocess = loaded.setup.preprocess
        self.pixels = upload(decoded.pixels, loaded.device)
        self.images = self.preprocess.normalise(self.pixels)
        self.memo: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def size(self) -> Size:
        """The height and width of the model's input."""
        return self.loaded.setup.size

    def rngs(self, *condition: object) -> list[np.random.Generator]:
        """Return a random generator for each image, which gives the same draws for every model and batch size.

        Args:
            *condition: Values that tell these draws from others, such as the evaluation's kind and settings. They enter
                the generator's seed by their `repr`, together with the sweep's seed and the image's name.
        """
        return image_rngs(self.loaded.seed, self.keys, *condition)

    def cells(self, draw: TileDraw) -> torch.Tensor:
        """Return flags [N, h, w], on the device, for a random share of a grid's tiles in each image.

        The decoding workers have already drawn them if `Evaluation.cell_draws_ahead` listed this `draw`.
        """
        packed = self.decoded.drawn.get(draw)
        if packed is None:
            packed = draw.packed(self.loaded.seed, self.keys)
        return upload(draw.unpack(packed), self.loaded.device)

    def examples(self, images: torch.Tensor) -> Arrays:
        """Turn the first few of some model inputs [N, 3, H, W] back into pictures, for `Outcome.examples`."""
        return {"examples": self.preprocess.to_pixels(images[:EXAMPLES]).numpy()}
