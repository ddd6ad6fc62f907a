"""Records which sweep file produced a sweep's stored results, and detects later changes to the file or its code."""

import hashlib
import os
from pathlib import Path
from typing import Any

from orchestrator.store.provenance import user_name
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepSource
from orchestrator.sweep.document import Document
from tasks.core.errors import InputError, some
from tasks.core.text import read_text
from tasks.core.user_code import file_bytes

KEYS_WITHOUT_EFFECT = ("name", "resources")  # they choose no cell and change no result


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _canonical(value: Any) -> Any:
    """Return nested dicts and lists in a form that does not depend on the order of the dicts' keys."""
    if isinstance(value, dict):
        return sorted((key, _canonical(item)) for key, item in value.items())
    return tuple(map(_canonical, value)) if isinstance(value, list) else value


def setting_digests(document: Document, with_overrides: bool = True) -> dict[str, str]:
    """Return a digest of each top-level setting of a sweep file that can affect the results.

    Digests are stored instead of values, because a value may be a URL with a token in it.
    """
    top = (document.root if with_overrides else document.written).plain()
    relevant = {key: value for key, value in top.items() if key not in KEYS_WITHOUT_EFFECT and not key.startswith("x-")}
    return {key: _digest(ascii(_canonical(value)).encode()) for key, value in relevant.items()}


def _relative_to_store(store: Store, origin: str) -> str:
    """Return a sweep file's path relative to a local store, which stays the same when both are moved together."""
    if store.files.local and "/" in origin:
        return os.path.relpath(origin, os.path.realpath(store.files.root))
    return origin


def source_of(document: Document, store: Store) -> SweepSource:
    """Return the record of a sweep file that is stored with its results: its path, and digests of its contents."""
    return SweepSource(
        document.origin,
        _relative_to_store(store, document.origin),
        setting_digests(document, with_overrides=False),
        setting_digests(document),
        {name: _digest(text.encode()) for name, text in document.plugins.items()},
        {name: _digest(file_bytes(text)) for name, text in document.modules.items()},
        user_name(),
    )


def _changed_code(source: SweepSource, base: str) -> list[str]:
    """Return the user's plug-in and module files that have been edited since the sweep ran.

    Missing files are not listed, because results can be read without them.
    """
    current = {}
    for name in source.plugins:
        path = Path(base, os.path.expanduser(os.path.expandvars(name)))
        if path.is_file():
            current[name] = _digest(read_text(path).encode())
    for name in source.modules:
        path = Path(base, name)
        if path.is_file():
            current[name] = _digest(path.read_bytes())
    return [
        name for name, digest in current.items() if digest not in (source.plugins.get(name), source.modules.get(name))
    ]


def differences(source: SweepSource, document: Document, store: Store) -> list[str]:
    """Return a warning for each way in which a sweep file differs from the one that produced the stored results.

    Raises `InputError` if the results belong to a different sweep of the same name: another file, with other settings.
    """
    notes = []
    same_settings = setting_digests(document, with_overrides=False) == source.written
    same_file = document.origin == source.origin or _relative_to_store(store, document.origin) == source.from_store
    if not same_file:
        if not same_settings:
            raise InputError(
                f"the results of '{document.name}' in {store} are those of another file, {source.origin}. Run "
                f"{document.filename} again, which redoes no finished step, and give each file its own name: key."
            )
        notes.append(f"these results were made from {source.origin}, and its paths are relative to that file.")
    changed = _changed_code(source, document.base)
    if not same_settings:
        changed.insert(0, document.filename)
    if changed:
        verb = "has" if len(changed) == 1 else "have"
        notes.append(f"{some(changed)} {verb} changed since the sweep ran. These are the results of that run.")
    return notes
