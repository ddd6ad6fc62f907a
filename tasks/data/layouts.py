"""Recognising a data set's layout (image folders, Parquet, tar shards and so on) and choosing its reader."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from tasks.core.errors import InputError, some
from tasks.data.classes import ClassOrder
from tasks.data.exclusion import Exclusion
from tasks.data.file_listing import IMAGE_ENDINGS, files_under, visible_entries
from tasks.data.folders import LABEL_FILES, FolderSource
from tasks.data.npz import npz_source
from tasks.data.parquet import ArrowSource, ParquetSource
from tasks.data.source import Source
from tasks.data.tars import TarSource
from tasks.data.voc import VocSource

_READERS: dict[str, Callable[[Path, Exclusion], Source]] = {
    ".arrow": ArrowSource,
    ".tar": TarSource,
    ".npz": lambda path, _: npz_source(path),
}
_ARCHIVES = (".zip", ".tgz", ".gz", ".bz2", ".xz", ".zst")
_MAX_ILLUSTRATIONS = 3  # loose images that may lie beside shards without being data, such as a README's pictures


def _holds_parquet(root: Path) -> bool:
    """Return whether a folder holds Parquet files.

    Only the places where a Hugging Face download puts them are checked, to avoid walking through a million images.
    """
    folders = [Path(entry.path) for entry in visible_entries(root) if entry.is_dir()]
    if any(
        entry.name.lower().endswith(".parquet") for place in (root, *folders[:8]) for entry in visible_entries(place)
    ):
        return True
    return len(folders) == 1 and next(files_under(root, (".parquet", ".jpg", ".jpeg", ".png")), "").endswith(".parquet")


def _packed_source(root: Path, exclusion: Exclusion) -> Source | None:
    """Return a reader for the Arrow, tar or npz files in a folder, or None if the folder should be read as images.

    A folder that holds both kinds of file is read as images, because an archive often stays beside the images that were
    unpacked from it. A few loose images, such as a README's pictures, do not count.
    """
    images = list(islice(files_under(root, IMAGE_ENDINGS), _MAX_ILLUSTRATIONS + 1))
    if len(images) > _MAX_ILLUSTRATIONS or any("/" in key for key in images):
        return None
    if any((root / name).is_file() for name in LABEL_FILES):
        return None
    files = sorted(name for name in files_under(root, (*_READERS, *_ARCHIVES)) if not exclusion.matches(name))
    for ending, reader in _READERS.items():
        matching = [name for name in files if name.lower().endswith(ending)]
        if not matching:
            continue
        if ending != ".npz":
            return reader(root, exclusion)
        if len(matching) > 1:
            raise InputError(f"{root} holds several npz files ({some(matching, 3)}). Point path: at one.")
        return reader(root / matching[0], exclusion)
    if files and not images:
        raise _compressed_error(root / files[0])
    return None


def _compressed_error(path: Path) -> InputError:
    return InputError(f"{path} is compressed. Unpack it; WebDataset shards can stay as plain .tar files.")


def source_at(root: Path, labels: Path | None, class_order: ClassOrder, exclusion: Exclusion) -> Source:
    """Recognise the layout of a data set's file or folder, and return the `Source` that reads it."""
    if root.is_file():
        if root.suffix.lower() in _ARCHIVES:
            raise _compressed_error(root)
        return _READERS.get(root.suffix.lower(), ParquetSource)(root, exclusion)
    for folder in (root, root / "VOC2012", root / "VOCdevkit" / "VOC2012"):
        if VocSource.holds(folder):
            return VocSource(folder)
    if _holds_parquet(root):
        parquet = ParquetSource(root, exclusion)
        if parquet.splits():
            return parquet
    packed = None if labels else _packed_source(root, exclusion)
    return packed or FolderSource(root, labels, class_order, exclusion)
