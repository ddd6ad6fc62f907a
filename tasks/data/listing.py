"""Listing a data set's files."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tasks.core.errors import InputError

IMAGE_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")


def composed(name: str) -> str:
    """One spelling for accents, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's content, without what editors and operating systems leave there."""
    try:
        with os.scandir(folder) as found:
            return [
                e for e in found if not e.name.startswith(".") and e.name not in ("__MACOSX", "__pycache__", "@eaDir")
            ]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def files_under(
    folder: Path | str, endings: tuple[str, ...], above: tuple[str, ...] = (), others: bool = False
) -> Iterator[str]:
    """The files with these endings, and with `others` all the rest too, as paths relative to `folder`.

    Links are followed, except back into a folder on the way here.
    """
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in entries(folder):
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
