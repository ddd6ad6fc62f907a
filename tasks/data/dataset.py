"""The settings of a data set in a sweep file, which are also the base class of data set plug-ins."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, field_validator

from tasks.core.errors import MissingInput
from tasks.core.registry import DATASETS, Component
from tasks.core.settings import Positive, Settings, Share
from tasks.data.classes import ClassOrder
from tasks.data.decoding import Background, Decoding, White
from tasks.data.exclusion import Exclusion
from tasks.data.layouts import source_at
from tasks.data.source import Source


class Limit(Settings):
    """The most images to use for training and for evaluation. By default, all are used."""

    train: Positive | None = None
    eval: Positive | None = None


def _limit_for_both(value: Any) -> Any:
    """Expand a single number into the same limit for training and for evaluation."""
    return value if isinstance(value, dict | Limit) else {"train": value, "eval": value}


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


class Dataset(Component):
    """Images at `path`: class folders, a folder with a labels file, Parquet, Arrow, tar shards, npz, or PASCAL VOC.

    To add another kind of data set, extend this class, set `kind`, override `source` and apply `masksweep.register`.
    The settings below, such as `limit` and `holdout`, then work for it too.
    """

    registry = DATASETS
    kind = "files"
    default_patch: ClassVar[str] = "3%"
    """The patch size that is used if the sweep file gives none."""
    paths: ClassVar[tuple[str, ...]] = ("path", "labels")
    """The names of the settings that are paths, which are resolved against the sweep file's folder."""

    path: str | None = None
    """The folder or file that holds the data."""
    split: str | None = None
    """The split to evaluate on. Default: val, else test."""
    labels: str | None = None
    """A CSV, list or JSON Lines file of image,label rows, for a folder without class folders."""
    exclude: Annotated[tuple[str, ...], BeforeValidator(_as_list, json_schema_input_type=list[str] | str)] = ()
    """Files or folders to leave out: a pattern such as *_mask.png, or a list of patterns."""
    limit: Annotated[Limit, BeforeValidator(_limit_for_both, json_schema_input_type=Limit | int)] = Limit()
    """Use only a fixed, class-balanced subset of this many images: one number, or {train: N, eval: N}."""
    holdout: Share | None = None
    """Evaluate on this share of the training split, and train on the rest."""
    on_copies: Literal["error", "skip"] = "error"
    """What to do with test images that are copies of training or holdout images. skip leaves them out, with a note."""
    on_corrupt: Literal["error", "skip"] = "error"
    """What to do with unreadable images. skip leaves them out and counts them."""
    max_skipped: Share = 0.05
    """With on_corrupt: skip, the largest share of a split's images that may be left out."""
    exif: bool | None = None
    """Apply EXIF rotations. Default: on for your own images, and off for the named data sets, as published."""
    white: White | None = None
    """The pixel value that means white in 16-bit or floating-point images, such as 4095 for 12 bits."""
    background: Background | None = None
    """The colour that shows through transparent pixels; ignore drops the alpha channel."""
    class_order: ClassOrder = None
    """The order of the classes: alphabetical (as in ImageFolder), natural (as in timm), numeric, or a list of names."""
    only_own_classes: bool = False
    """If the model has more classes than this data set, predict only among the data set's, as for ImageNet-A and -R."""

    @field_validator("holdout")
    @classmethod
    def _leaves_both(cls, share: float | None) -> float | None:
        if share in (0, 1):
            raise ValueError("it must be above 0% and below 100%.")
        return share

    @field_validator("class_order")
    @classmethod
    def _names_each_class_once(cls, order: ClassOrder) -> ClassOrder:
        if isinstance(order, tuple) and (not order or len(set(order)) < len(order)):
            raise ValueError("a list must name each class exactly once.")
        return order

    def is_published(self) -> bool:
        """Return whether this is a standard benchmark data set, such as CIFAR-10, rather than the user's own images.

        A benchmark is read in the usual way, so that results on it can be compared with those in papers.
        """
        return False

    def decoding(self) -> Decoding:
        """Return the rules by which this data set's image files become 8-bit RGB."""
        exif = not self.is_published() if self.exif is None else self.exif
        return Decoding(exif=exif, white=self.white, background=self.background)

    def source(self, download: bool) -> Source:
        """Return the `Source` that reads this data set's images and labels.

        This is called during planning and again on every worker, and must give the same images each time.

        Args:
            download: Whether data that is missing may be downloaded now.

        Raises:
            InputError: If the data is not on this machine and cannot, or may not, be downloaded. This is the subclass
                `MissingInput`.
        """
        labels = Path(self.labels) if self.labels else None
        return source_at(self.existing_path(), labels, self.class_order, Exclusion(self.exclude))

    def existing_path(self) -> Path:
        """Return the `path` setting as a `Path`.

        Raises:
            InputError: If `path` is not set or does not exist. This is the subclass `MissingInput`.
        """
        if self.path is None:
            raise MissingInput("it needs path:, the folder that holds its images.")
        if not Path(self.path).exists():
            raise MissingInput(
                f"the path {self.path} does not exist. Paths are relative to the sweep file, or for a shipped sweep "
                "to this folder. Put the images there, or pass datasets.NAME.path=..."
            )
        return Path(self.path)
