"""A data set's settings."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, field_validator

from tasks.core.errors import MissingInput
from tasks.core.registry import DATASETS, Component
from tasks.core.settings import Positive, Settings, Share
from tasks.data.classes import ClassOrder
from tasks.data.decoding import Background, Decoding, White
from tasks.data.excluding import Exclusion
from tasks.data.layouts import source_at
from tasks.data.source import Source


class Limit(Settings):
    train: Positive | None = None
    eval: Positive | None = None


def _both(value: Any) -> Any:
    return value if isinstance(value, dict | Limit) else {"train": value, "eval": value}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


class Dataset(Component):
    """Images at `path`: class folders, a folder with a labels file, Parquet, Arrow, tar shards, npz, or PASCAL VOC."""

    registry = DATASETS
    kind = "files"
    default_patch: ClassVar[str] = "3%"
    paths: ClassVar[tuple[str, ...]] = ("path", "labels")
    """The settings that are paths, and so relative to the sweep file."""

    path: str | None = None
    """Where the data is."""
    split: str | None = None
    """The split to evaluate on. Default: val, else test."""
    labels: str | None = None
    """A CSV, list or JSON Lines file of image,label rows, for a folder without class folders."""
    exclude: Annotated[tuple[str, ...], BeforeValidator(_listed, json_schema_input_type=list[str] | str)] = ()
    """Files or folders to leave out: a pattern such as *_mask.png, or a list of patterns."""
    limit: Annotated[Limit, BeforeValidator(_both, json_schema_input_type=Limit | int)] = Limit()
    """A fixed, class-balanced subset: one number, or {train: N, eval: N}."""
    holdout: Share | None = None
    """Evaluate on this share of the training split, and train on the rest."""
    on_copies: Literal["error", "skip"] = "error"
    """skip leaves out the test images that are copies of training or holdout images, and counts them."""
    on_corrupt: Literal["error", "skip"] = "error"
    """skip leaves out unreadable images and counts them."""
    max_skipped: Share = 0.05
    """With on_corrupt: skip, the largest share of a split's images that may be left out."""
    exif: bool | None = None
    """Apply EXIF rotations. Default: on for your own images, and off for the named data sets, as published."""
    white: White | None = None
    """The pixel value that means white in 16-bit or floating-point images, such as 4095 for 12 bits."""
    background: Background | None = None
    """The colour that shows through transparent pixels; ignore drops the alpha channel."""
    class_order: ClassOrder = None
    """The order of a head's outputs: alphabetical (ImageFolder's), natural (timm's), numeric, or a list of names."""
    only_own_classes: bool = False
    """Of a head with more classes, only the outputs of this data set's can win, as for ImageNet-A and ImageNet-R."""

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
        """Whether this is a named data set, which is read as its published results were."""
        return False

    def decoding(self) -> Decoding:
        """The rules by which this data set's images become 8-bit RGB."""
        exif = not self.is_published() if self.exif is None else self.exif
        return Decoding(exif=exif, white=self.white, background=self.background)

    def source(self, download: bool) -> Source:
        """Where the images come from. Raises `MissingInput` if they are not here and `download` is false."""
        labels = Path(self.labels) if self.labels else None
        return source_at(self.existing_path(), labels, self.class_order, Exclusion(self.exclude))

    def existing_path(self) -> Path:
        if self.path is None:
            raise MissingInput("it needs path:, the folder that holds its images.")
        if not Path(self.path).exists():
            raise MissingInput(
                f"the path {self.path} does not exist. Paths are relative to the sweep file, or for a shipped sweep "
                "to this folder. Put the images there, or pass datasets.NAME.path=..."
            )
        return Path(self.path)
