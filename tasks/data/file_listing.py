"""Listing the files in a data set's folders, without hidden files and the clutter that operating systems leave."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tasks.core.errors import InputError

IMAGE_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


def composed(name: str) -> str:
    """Return a name in Unicode's composed form (NFC), since macOS and Linux store accented letters differently."""
    return unicodedata.normalize("NFC", name)


def visible_entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """List a folder, leaving out hidden files and the folders that operating systems and tools create."""
    try:
        with os.scandir(folder) as found:
            return [entry for entry in found if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def files_under(
    folder: Path | str, endings: tuple[str, ...], above: tuple[str, ...] = (), others: bool = False
) -> Iterator[str]:
    """Yield the relative paths of the files at any depth under `folder` whose names have one of these `endings`.

    If `others` is true, files with other endings are yielded too. Symbolic links are followed. `above` holds the real
    paths of the enclosing folders, so that a link back into one of them does not cause an endless loop.
    """
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in files_under(entry.path, endings, (*above, real), others))
        elif entry.name.lower().endswith(endings):
            if not entry.path.isascii() and any("\ud800" <= letter <= "\udfff" for letter in entry.path):
                raise InputError(f"the name of {entry.path!a} is not UTF-8. Rename it.")
            yield entry.name
        elif entry.is_symlink() and not os.path.exists(entry.path):
            raise InputError(f"{entry.path} is a link to nothing. Mount what it points to, or remove it.")
        elif others:
            yield entry.name.encode(errors="replace").decode()
