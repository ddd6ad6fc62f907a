"""Random augmentation of training images (crops, flips and timm's policies).

Each image's changes depend only on the seed, the epoch and the image's index, and not on which worker decodes it.
"""

import importlib.util
import random
import re
import threading
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tasks.core.settings import spelling
from tasks.core.sizes import Size
from tasks.data.preprocess import Preprocess

SIMPLE_AUGMENTS = ("none", "flip", "crop_flip")
SMALL_SIDE = 64  # images up to this size are cropped by a small shift, as for CIFAR, and not by a random zoom
_POLICY = re.compile(r"(rand|augmix|originalr?|v0r?|3a)(-[a-z]+\d[\d.]*)*")
ImageTransform = Callable[[Image.Image], Image.Image]


class _PrivateTimm(threading.local):
    """Per-thread copies of timm's augmentation modules, each with random generators of its own.

    timm draws from the process's global generators. Other threads use those too, so the results would not be
    repeatable.
    """

    def __init__(self) -> None:
        self._python = random.Random()
        self._numpy = np.random.RandomState()
        self.policies = self._copy("timm.data.auto_augment")
        self.transforms = self._copy("timm.data.transforms")

    def _copy(self, name: str) -> ModuleType:
        """Load a fresh copy of a module, and make it draw from this thread's random generators."""
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        vars(module).update(random=self._python, np=SimpleNamespace(**vars(np) | {"random": self._numpy}))
        return module

    def seed(self, seed: int) -> None:
        self._python.seed(seed)
        self._numpy.seed(seed)

    def policy(self, name: str, side: int, colour: tuple[int, ...]) -> ImageTransform:
        """Return the timm image transform (RandAugment, AugMix or AutoAugment) that the string `name` describes.

        `side` is the images' shorter side in pixels. `colour` fills the areas that a rotation or shift leaves empty.
        """
        makers = {"rand": self.policies.rand_augment_transform, "augmix": self.policies.augment_and_mix_transform}
        make = makers.get(name.partition("-")[0], self.policies.auto_augment_transform)
        return make(name, hparams={"translate_const": int(side * 0.45), "translate_pct": 0.3, "img_mean": colour})


def parse_augment(value: Any) -> str:
    """Validate the `train.augment` setting, and return it in its standard spelling.

    A timm policy is tried on a small image, so that a malformed one raises ValueError while the sweep file is read.
    """
    for simple in SIMPLE_AUGMENTS:
        if spelling(simple) == spelling(value):
            return simple
    name = str(value).strip().lower()
    try:
        assert _POLICY.fullmatch(name)
        _PrivateTimm().policy(name, 8, (0, 0, 0))(Image.new("RGB", (8, 8)))
    except (AssertionError, ValueError):
        raise ValueError(
            f"'{value}' is not an augmentation. Choose from: {', '.join(SIMPLE_AUGMENTS)}, or a timm policy such as "
            "rand-m9-mstd0.5, augmix-m5 or original."
        ) from None
    return name


class Augmentation:
    """A repeatable random augmentation of training images: a crop, a flip and then any timm policy.

    That is the order of timm's own training script.
    """

    def __init__(self, name: str, preprocess: Preprocess, size: Size, seed: int) -> None:
        self.name = name
        self.preprocess = preprocess
        self.size = size
        self.seed = seed
        self._timm = _PrivateTimm()

    def __call__(self, image: Image.Image, epoch: int, index: int) -> tuple[Image.Image, bool]:
        """Return the augmented image, and whether it already has the model's input size and must not be resized."""
        rng = np.random.default_rng([self.seed, 3, epoch, index])
        self._timm.seed(int(rng.integers(2**32)))
        zoomed = self.name != "flip" and max(image.size) > SMALL_SIDE
        if zoomed:
            zoom = self._timm.transforms.RandomResizedCropAndInterpolation
            image = zoom(self.size, interpolation=self.preprocess.interpolation)(image)
        elif self.name != "flip":
            image = _shifted(image, rng)
        if rng.random() < 0.5:
            image = ImageOps.mirror(image)
        if self.name not in SIMPLE_AUGMENTS:
            colour = self.preprocess.mean_colour
            image = self._timm.policy(self.name, min(image.size), colour)(image)
        return image, zoomed


def _shifted(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Shift an image at random by up to an eighth of its side (4 px for CIFAR), filling the gap with black."""
    reach = max(min(image.size) // 8, 1)
    left, top = rng.integers(-reach, reach + 1, 2).tolist()
    return image.crop((left, top, left + image.width, top + image.height))
