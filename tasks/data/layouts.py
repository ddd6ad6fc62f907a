"""Which reader a path needs."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from tasks.core.errors import InputError, some
from tasks.data.classes import ClassOrder
from tasks.data.excluding import Exclusion
from tasks.data.folders import LABEL_FILES, FolderSource
from tasks.data.listing import IMAGE_ENDINGS, entries, files_under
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
_MOST_ILLUSTRATIONS = 3  # such as a README's, beside the shards


def _holds_parquet(root: Path) -> bool:
    """Looks only where a hub download puts its files, so as not to walk a million images."""
    folders = [Path(entry.path) for entry in entries(root) if entry.is_dir()]
    if any(entry.name.lower().endswith(".parquet") for place in (root, *folders[:8]) for entry in entries(place)):
        return True
    return len(folders) == 1 and next(files_under(root, (".parquet", ".jpg", ".jpeg", ".png")), "").endswith(".parquet")


def _packed(root: Path, exclusion: Exclusion) -> Source | None:
    """Only for a folder without images of its own, since an archive often stays beside what was unpacked from it."""
    images = list(islice(files_under(root, IMAGE_ENDINGS), _MOST_ILLUSTRATIONS + 1))
    if len(images) > _MOST_ILLUSTRATIONS or any("/" in key for key in images):
        return None
    if any((root / name).is_file() for name in LABEL_FILES):
        return None
    files = sorted(name for name in files_under(root, (*_READERS, *_ARCHIVES)) if not exclusion.matches(name))
    for ending, reader in _READERS.items():
        if own := [name for name in files if name.lower().endswith(ending)]:
            if ending == ".npz" and len(own) > 1:
                raise InputError(f"{root} holds several npz files ({some(own, 3)}). Point path: at one.")
            return reader(root / own[0] if ending == ".npz" else root, exclusion)
    if files and not images:
        raise _compressed(root / files[0])
    return None


def _compressed(path: Path) -> InputError:
    return InputError(f"{path} is compressed. Unpack it; WebDataset shards can stay as plain .tar files.")


def source_at(root: Path, labels: Path | None, class_order: ClassOrder, exclusion: Exclusion) -> Source:
    """The source that reads this file or folder."""
    if root.is_file():
        if root.suffix.lower() in _ARCHIVES:
            raise _compressed(root)
        return _READERS.get(root.suffix.lower(), ParquetSource)(root, exclusion)
    for folder in (root, root / "VOC2012", root / "VOCdevkit" / "VOC2012"):
        if VocSource.holds(folder):
            return VocSource(folder)
    if _holds_parquet(root) and (parquet := ParquetSource(root, exclusion)).splits():
        return parquet
    return (None if labels else _packed(root, exclusion)) or FolderSource(root, labels, class_order, exclusion)
