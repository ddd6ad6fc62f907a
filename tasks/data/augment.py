"""Random changes to a training image, from timm's parts. They depend on the seed, the epoch and the image alone."""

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

PLAIN = ("none", "flip", "crop_flip")
SMALL_SIDE = 64  # up to this, a crop is CIFAR's shift and not ImageNet's zoom
_POLICY = re.compile(r"(rand|augmix|originalr?|v0r?|3a)(-[a-z]+\d[\d.]*)*")
Change = Callable[[Image.Image], Image.Image]


class _PrivateTimm(threading.local):
    """timm draws from the process's generators, which other threads use too. These copies have their own."""

    def __init__(self) -> None:
        self._python, self._numpy = random.Random(), np.random.RandomState()
        self.policies, self.transforms = self._copy("timm.data.auto_augment"), self._copy("timm.data.transforms")

    def _copy(self, name: str) -> ModuleType:
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        vars(module).update(random=self._python, np=SimpleNamespace(**vars(np) | {"random": self._numpy}))
        return module

    def seed(self, seed: int) -> None:
        self._python.seed(seed)
        self._numpy.seed(seed)

    def policy(self, name: str, side: int, colour: tuple[int, ...]) -> Change:
        makers = {"rand": self.policies.rand_augment_transform, "augmix": self.policies.augment_and_mix_transform}
        make = makers.get(name.partition("-")[0], self.policies.auto_augment_transform)
        return make(name, hparams={"translate_const": int(side * 0.45), "translate_pct": 0.3, "img_mean": colour})


def checked_augment(value: Any) -> str:
    """The setting in its one spelling."""
    if plain := {spelling(name): name for name in PLAIN}.get(spelling(value)):
        return plain
    name = str(value).strip().lower()
    try:
        assert _POLICY.fullmatch(name)
        _PrivateTimm().policy(name, 8, (0, 0, 0))(Image.new("RGB", (8, 8)))
    except (AssertionError, ValueError):
        raise ValueError(
            f"'{value}' is not an augmentation. Choose from: {', '.join(PLAIN)}, or a timm policy such as "
            "rand-m9-mstd0.5, augmix-m5 or original."
        ) from None
    return name


class Augmentation:
    """A policy comes after the crop and the flip, as in timm's own training."""

    def __init__(self, name: str, preprocess: Preprocess, size: Size, seed: int) -> None:
        self.name, self.preprocess, self.size, self.seed = name, preprocess, size, seed
        self._timm = _PrivateTimm()

    def __call__(self, image: Image.Image, epoch: int, index: int) -> tuple[Image.Image, bool]:
        """The changed image, and whether it is now the model's input, which is not to be resized or cropped again."""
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
        if self.name not in PLAIN:
            colour = self.preprocess.mean_colour
            image = self._timm.policy(self.name, min(image.size), colour)(image)
        return image, zoomed


def _shifted(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """By up to an eighth of its side, onto black: 4 px for CIFAR."""
    reach = max(min(image.size) // 8, 1)
    left, top = rng.integers(-reach, reach + 1, 2).tolist()
    return image.crop((left, top, left + image.width, top + image.height))
