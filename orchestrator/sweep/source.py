"""Which file a sweep's map came from, and whether what is asked for now is still what ran."""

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

HARMLESS_KEYS = ("name", "resources")  # they choose no cell and change no result


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((key, _in_order(item)) for key, item in value.items())
    return tuple(map(_in_order, value)) if isinstance(value, list) else value


def settings_of(document: Document, with_overrides: bool = True) -> dict[str, str]:
    """A digest for each top-level key. Digests, because a value may be a URL with a token in it."""
    top = (document.root if with_overrides else document.written).plain()
    bearing = {key: value for key, value in top.items() if key not in HARMLESS_KEYS and not key.startswith("x-")}
    return {key: _digest(ascii(_in_order(value)).encode()) for key, value in bearing.items()}


def _seen_from(store: Store, origin: str) -> str:
    return (
        os.path.relpath(origin, os.path.realpath(store.files.root)) if store.files.local and "/" in origin else origin
    )


def source_of(document: Document, store: Store) -> SweepSource:
    return SweepSource(
        document.origin,
        _seen_from(store, document.origin),
        settings_of(document, with_overrides=False),
        settings_of(document),
        {name: _digest(text.encode()) for name, text in document.plugins.items()},
        {name: _digest(file_bytes(text)) for name, text in document.modules.items()},
        user_name(),
    )


def _changed_code(source: SweepSource, base: str) -> list[str]:
    """Of the plug-ins and modules that are within reach: a result can be read without them."""
    plugins = {name: Path(base, os.path.expanduser(os.path.expandvars(name))) for name in source.plugins}
    now = {name: _digest(read_text(path).encode()) for name, path in plugins.items() if path.is_file()}
    now |= {name: _digest(path.read_bytes()) for name in source.modules if (path := Path(base, name)).is_file()}
    return [name for name, digest in now.items() if digest not in (source.plugins.get(name), source.modules.get(name))]


def differences(source: SweepSource, document: Document, store: Store) -> list[str]:
    """What a reader of the results should know. Another file's results are refused."""
    notes, same_text = [], settings_of(document, with_overrides=False) == source.written
    if document.origin != source.origin and _seen_from(store, document.origin) != source.from_store:
        if not same_text:
            raise InputError(
                f"the results of '{document.name}' in {store} are those of another file, {source.origin}. Run "
                f"{document.filename} again, which redoes no finished step, and give each file a name: of its own."
            )
        notes.append(f"these results were made from {source.origin}, and its paths are relative to that file.")
    if changed := [document.filename] * (not same_text) + _changed_code(source, document.base):
        verb = "has" if len(changed) == 1 else "have"
        notes.append(f"{some(changed)} {verb} changed since the sweep ran. These are the results of that run.")
    return notes
