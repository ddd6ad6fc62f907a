"""Finding the user's own Python files anywhere on the import path, as distinct from those of installed libraries."""

import hashlib
import importlib.util
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from tasks.core import user_code


def source_digest(source: str) -> str:
    """Return the SHA-256, in hexadecimal, of the source file that has this text."""
    return hashlib.sha256(user_code.file_bytes(source)).hexdigest()


def import_roots(top: str) -> list[Path]:
    """Return the folders from which Python would import a top-level module or package, without importing it."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        if spec and spec.submodule_search_locations:
            return [Path(package).absolute().parent for package in spec.submodule_search_locations]
        if spec and spec.has_location:
            return [Path(str(spec.origin)).absolute().parent]
    return []


def top_of(file: str) -> str:
    """Return the top-level module or package that a file belongs to: `nets` for `nets/blocks.py`."""
    return file.partition("/")[0].removesuffix(".py")


def outside_sources(names: Iterable[str]) -> user_code.Sources:
    """Return the text of the user's files that importing `names` can reach, other than those beside the sweep file.

    Such files are on PYTHONPATH or in an editable install. They count towards the ids of stored results, but they are
    not sent to workers, which import their own copies.
    """
    served = user_code.served()
    own_roots = cache(_own_roots)

    def read(file: str) -> str | None:
        if file in served:
            return served[file]
        path = next((root / file for root in own_roots(top_of(file)) if (root / file).is_file()), None)
        return None if path is None else user_code.read_source(path)

    reached = user_code.reachable(names, read)
    return {file: source for file, source in reached.items() if file not in served}


def outside_digests(names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of each of the user's files that `names` import from outside the sweep file's folder.

    Empty files are left out, because they do nothing.
    """
    return {file: source_digest(source) for file, source in outside_sources(names).items() if source.strip()}


def _own_roots(top: str) -> list[Path]:
    """Return the folders from which a top-level module would be imported, except installed packages and masksweep."""
    return [] if top in user_code.OURS else [root for root in import_roots(top) if not user_code.is_installed(root)]
