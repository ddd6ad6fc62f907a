"""Finding the user's own Python files, wherever they are imported from, as opposed to installed libraries'."""

import hashlib
import importlib.util
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from tasks.core import user_code


def source_digest(source: str) -> str:
    """The SHA-256 of the file that has this text."""
    return hashlib.sha256(user_code.file_bytes(source)).hexdigest()


def import_roots(top: str) -> list[Path]:
    """The folders from which Python would import a top-level module or package. Nothing is imported."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
            return [Path(place).absolute().parent for place in places]
    return []


def top_of(file: str) -> str:
    """The top-level module or package of a file such as `nets/blocks.py`."""
    return file.partition("/")[0].removesuffix(".py")


def outside_sources(names: Iterable[str]) -> user_code.Sources:
    """The user's files that importing `names` can reach, but that do not lie beside the sweep file.

    They are on PYTHONPATH or in an editable install. They enter step ids too, but workers import their own copies.
    """
    served, own_roots = user_code.served(), cache(_own_roots)

    def read(file: str) -> str | None:
        if file in served:
            return served[file]
        path = next((root / file for root in own_roots(top_of(file)) if (root / file).is_file()), None)
        return None if path is None else user_code.read_source(path)

    reached = user_code.reachable(names, read)
    return {file: source for file, source in reached.items() if file not in served}


def outside_digests(names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each of the `outside_sources`. An empty file does nothing, and is left out."""
    return {file: source_digest(source) for file, source in outside_sources(names).items() if source.strip()}


def _own_roots(top: str) -> list[Path]:
    return [] if top in user_code.OURS else [root for root in import_roots(top) if not user_code.is_installed(root)]
