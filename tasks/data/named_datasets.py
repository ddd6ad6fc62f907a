"""The built-in data sets: digits, ImageNet, Imagenette, CIFAR-10, CIFAR-100 and SVHN.

The last five are those of the Greedy Cutout paper.
"""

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
from tasks.data.exclusion import Exclusion
from tasks.data.folders import FolderSource
from tasks.data.source import ArraySource, Source

register(Dataset)


@register
class Digits(Dataset):
    """scikit-learn's handwritten digits, 8x8 px: 1,437 for training, and every fifth image (360) for testing."""

    kind = "digits"
    default_patch = "2.4%"

    def is_published(self) -> bool:
        """Return True unless `path` is set. The digits come with masksweep, so images at a path are the user's own."""
        return self.path is None

    def source(self, download: bool) -> Source:
        if self.path is not None:
            return super().source(download)
        # The file is read directly, because importing scikit-learn takes every process nearly two seconds.
        file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        rows = np.loadtxt(str(file), dtype=np.int64, delimiter=",")
        images = np.rint(rows[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8)
        labels = rows[:, -1]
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
    """ImageNet-1k, read from your own copy at `path`."""

    kind = "imagenet"

    def is_published(self) -> bool:
        return True

    def source(self, download: bool) -> Source:
        if self.path is None or not Path(self.path).exists():
            cause = f"the path {self.path} does not exist" if self.path else "it needs path:"
            raise MissingInput(
                f"{cause}, and ImageNet cannot be downloaded for you. "
                "Lay it out as PATH/train/n01440764/*.JPEG and PATH/val/n01440764/*.JPEG. "
                "A flat val folder with Kaggle's LOC_val_solution.csv, or Parquet shards, will do too."
            )
        kaggle = Path(self.path, "ILSVRC", "Data", "CLS-LOC")
        return Dataset.source(self.model_copy(update={"path": str(kaggle)}) if kaggle.is_dir() else self, download)


class _TorchvisionDataset(Dataset):
    """The base class of the data sets that torchvision downloads and verifies by checksum.

    If `path` is set, it may hold torchvision's copy or the same data in any other supported layout.
    """

    marker: ClassVar[str]
    """The name of a file or folder that torchvision's download creates, by which its copy is recognised."""

    def is_published(self) -> bool:
        return True

    def fetch(self, root: Path) -> None:
        """Download the data set into the folder `root`."""
        raise NotImplementedError

    def source_in(self, root: Path) -> Source:
        """Return the `Source` for torchvision's copy of the data set in the folder `root`."""
        raise NotImplementedError

    def source(self, download: bool) -> Source:
        if self.path is not None:
            path = self.existing_path()
            for root in (path, path.parent) if path.name == self.marker else (path,):
                if (root / self.marker).exists():
                    return self.source_in(root)
            return super().source(download)
        root = cache_folder() / "datasets" / self.kind
        if not root.exists() and not download:
            raise MissingInput(f"not downloaded yet; run will fetch it into {root}.", fetchable=True)
        return self.source_in(download_once(root, self.fetch, self.kind))

    def _load(self, loader: Any, root: Path, **options: Any) -> Any:
        """Construct a torchvision data set without its printing, and turn a failed checksum into an `InputError`."""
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
class Imagenette(_TorchvisionDataset):
    """Imagenette: ten easily distinguished ImageNet classes, at full size."""

    kind = "imagenette"
    marker = "imagenette2"

    def fetch(self, root: Path) -> None:
        self._load(datasets.Imagenette, root, download=True)
        (root / "imagenette2.tgz").unlink(missing_ok=True)

    def source_in(self, root: Path) -> Source:
        return FolderSource(root / self.marker, exclusion=Exclusion(self.exclude))


@register
class Cifar10(_TorchvisionDataset):
    """CIFAR-10: 32x32 px photographs in 10 classes."""

    kind = "cifar10"
    marker = "cifar-10-batches-py"
    default_patch = "2.4%"
    loader: ClassVar[Any] = datasets.CIFAR10

    def fetch(self, root: Path) -> None:
        self._load(self.loader, root, download=True)

    def source_in(self, root: Path) -> Source:
        def training() -> tuple[Any, Any]:
            loaded = self._load(self.loader, root, train=True)
            return loaded.data, loaded.targets

        test = self._load(self.loader, root, train=False)
        return ArraySource(test.classes, {"train": training, "test": lambda: (test.data, test.targets)})


@register
class Cifar100(Cifar10):
    """CIFAR-100: 32x32 px photographs, with the 100 fine labels."""

    kind = "cifar100"
    marker = "cifar-100-python"
    loader = datasets.CIFAR100


@register
class Svhn(_TorchvisionDataset):
    """Street View House Numbers, without the extra split. The files' label 10 is read as the digit 0."""

    kind = "svhn"
    marker = "test_32x32.mat"
    default_patch = "2.4%"

    def fetch(self, root: Path) -> None:
        for split in ("train", "test"):
            self._load(datasets.SVHN, root, split=split, download=True)

    def source_in(self, root: Path) -> Source:
        def load(split: str) -> tuple[Any, Any]:
            loaded = self._load(datasets.SVHN, root, split=split)
            return loaded.data.transpose(0, 2, 3, 1), loaded.labels

        splits = {split: partial(load, split) for split in ("train", "test")}
        return ArraySource([str(digit) for digit in range(10)], splits)
