"""The data sets that have a name: the embedded digits, and the five of the Greedy Cutout paper."""

import contextlib
import io
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torchvision import datasets

from tasks.core.cache import cache_folder
from tasks.core.downloads import download_once
from tasks.core.errors import InputError, MissingInput
from tasks.core.registry import register
from tasks.data.dataset import Dataset
from tasks.data.excluding import Exclusion
from tasks.data.folders import FolderSource
from tasks.data.source import ArraySource, Source

register(Dataset)


@register
class Digits(Dataset):
    """scikit-learn's handwritten digits, 8x8 px. Every fifth image is for testing: 1,437 to 360."""

    kind = "digits"
    default_patch = "2.4%"

    def is_published(self) -> bool:
        """These digits come with masksweep, so images at a `path` are the user's own."""
        return self.path is None

    def source(self, download: bool) -> Source:
        if self.path is not None:
            return super().source(download)
        # The file is read directly, because importing scikit-learn takes every process nearly two seconds.
        file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        rows = np.loadtxt(str(file), dtype=np.int64, delimiter=",")
        images, labels = np.rint(rows[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8), rows[:, -1]
        test = np.arange(len(images)) % 5 == 0
        return ArraySource(
            [str(digit) for digit in range(10)],
            {
                "train": lambda: (images[~test], labels[~test]),
                "test": lambda: (images[test], labels[test]),
            },
        )


@register
class ImageNet(Dataset):
    """ImageNet-1k, from a copy at `path`."""

    kind = "imagenet"

    def is_published(self) -> bool:
        return True

    def source(self, download: bool) -> Source:
        if self.path is None or not Path(self.path).exists():
            raise MissingInput(
                f"{f'the path {self.path} does not exist' if self.path else 'it needs path:'}, and ImageNet cannot be "
                "downloaded for you. Lay it out as PATH/train/n01440764/*.JPEG and PATH/val/n01440764/*.JPEG. "
                "A flat val folder with Kaggle's LOC_val_solution.csv, or Parquet shards, will do too."
            )
        kaggle = Path(self.path, "ILSVRC", "Data", "CLS-LOC")
        return Dataset.source(self.model_copy(update={"path": str(kaggle)}) if kaggle.is_dir() else self, download)


class _Downloaded(Dataset):
    """torchvision downloads it and checks its checksums. `path` may hold that copy, or any other layout."""

    marker: ClassVar[str]
    """What torchvision puts in its root folder."""

    def is_published(self) -> bool:
        return True

    def fetch(self, root: Path) -> None:
        raise NotImplementedError

    def at(self, root: Path) -> Source:
        raise NotImplementedError

    def source(self, download: bool) -> Source:
        if self.path is not None:
            path = self.existing_path()
            for root in (path, path.parent) if path.name == self.marker else (path,):
                if (root / self.marker).exists():
                    return self.at(root)
            return super().source(download)
        root = cache_folder() / "datasets" / self.kind
        if not root.exists() and not download:
            raise MissingInput(f"not downloaded yet; run will fetch it into {root}.", fetchable=True)
        return self.at(download_once(root, self.fetch, self.kind))

    def _load(self, loader: Any, root: Path, **options: Any) -> Any:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return loader(str(root), **options)
        except RuntimeError as error:
            if options.get("download"):
                raise
            raise InputError(
                f"the files in {root} are incomplete or fail their checksums. Delete or replace them."
            ) from error


@register
class Imagenette(_Downloaded):
    """Ten easy ImageNet classes, at full size."""

    kind, marker = "imagenette", "imagenette2"

    def fetch(self, root: Path) -> None:
        self._load(datasets.Imagenette, root, download=True)
        (root / "imagenette2.tgz").unlink(missing_ok=True)

    def at(self, root: Path) -> Source:
        return FolderSource(root / self.marker, exclusion=Exclusion(self.exclude))


@register
class Cifar10(_Downloaded):
    """CIFAR-10."""

    kind, marker, default_patch = "cifar10", "cifar-10-batches-py", "2.4%"
    loader: ClassVar[Any] = datasets.CIFAR10

    def fetch(self, root: Path) -> None:
        self._load(self.loader, root, download=True)

    def at(self, root: Path) -> Source:
        def training() -> tuple[Any, Any]:
            loaded = self._load(self.loader, root, train=True)
            return loaded.data, loaded.targets

        test = self._load(self.loader, root, train=False)
        return ArraySource(test.classes, {"train": training, "test": lambda: (test.data, test.targets)})


@register
class Cifar100(Cifar10):
    """CIFAR-100, with its 100 fine labels."""

    kind, marker, loader = "cifar100", "cifar-100-python", datasets.CIFAR100


@register
class Svhn(_Downloaded):
    """Street View House Numbers, without the extra split. The files' label 10 is the digit 0."""

    kind, marker, default_patch = "svhn", "test_32x32.mat", "2.4%"

    def fetch(self, root: Path) -> None:
        for split in ("train", "test"):
            self._load(datasets.SVHN, root, split=split, download=True)

    def at(self, root: Path) -> Source:
        def load(split: str) -> tuple[Any, Any]:
            loaded = self._load(datasets.SVHN, root, split=split)
            return loaded.data.transpose(0, 2, 3, 1), loaded.labels

        return ArraySource([str(digit) for digit in range(10)], {s: partial(load, s) for s in ("train", "test")})
