"""Recording the user's code in a saved model and checking it on loading, so that the certified model is what runs.

The record lies under `code` in the model's config.json, and has three parts:

- `files`: the SHA-256 of each of the user's files that the model's module can import, by path.
- `installed`: the SHA-256 of the module itself, if it belongs to an installed package. It is checked, but not copied.
- `sources`: the files' text. A model's folder keeps the text under code/ instead, where people can read it.
"""

import builtins
import importlib
import inspect
import json
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from tasks.core import user_code
from tasks.core.errors import InputError, some
from tasks.core.hashing import read_digest
from tasks.core.user_files import import_roots, outside_sources, source_digest, top_of

CodeRecord = dict[str, dict[str, str]]
CONFIG_FILE = "config.json"
CODE_FOLDER = "code"
_STABLE_LIBRARIES = ("timm", "torchvision")  # their models stay the same when they are upgraded
_SYS_MODULES_LOCK = threading.RLock()


@dataclass(frozen=True)
class CodeLookup:
    """Where to look for the user's code when a saved model is loaded, and whether the model's own copy may run."""

    near: tuple[Path, ...] = ()
    """Folders to look in before the import path, such as the sweep file's folder."""
    folder: Path | None = None
    """The saved model's folder, which holds the model's own copy of the code."""
    trust_code: bool = False


def record_code(arch: str) -> CodeRecord:
    """Return the digests and text of the user's code behind an architecture of the form `module:function`.

    Files beside the sweep file are recorded as they were read when the sweep was planned.
    """
    module, _, function_name = arch.partition(":")
    sources = user_code.reachable([module], user_code.served().get) | outside_sources([module])
    sources |= {file: user_code.read_source(path) for file, path in user_code.stray_files().items()}
    function = inspect.unwrap(getattr(importlib.import_module(module), function_name))
    defining_module = getattr(function, "__module__", None) or module
    installed = {}
    for name in {module, defining_module}:
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and name.partition(".")[0] not in _STABLE_LIBRARIES and user_code.is_installed(Path(path)):
            installed[name] = read_digest(path).hex()
    digests = {file: source_digest(source) for file, source in sources.items()}
    return {"files": digests, "installed": dict(sorted(installed.items())), "sources": sources}


def _checked_path(file: str) -> str:
    """Return the relative path of a saved model's source file, or raise `InputError` if it leads outside the model."""
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise InputError(f"the model's record of its code names {file!r}, which is outside its folder. Save it again.")
    return file


def config_files(config: dict[str, Any]) -> dict[str, bytes]:
    """Return the bytes of config.json and of the user's source files, by their paths in a saved model's folder."""
    files = {}
    record = config.get("code")
    if record:
        sources = record.get("sources", {})
        files = {f"{CODE_FOLDER}/{_checked_path(file)}": user_code.file_bytes(text) for file, text in sources.items()}
        config = config | {"code": {key: value for key, value in record.items() if key != "sources"}}
    return files | {CONFIG_FILE: json.dumps(config, indent=1).encode()}


def _folder_with(file: str, digest: str, folders: Sequence[Path]) -> Path | None:
    """Return the first of the folders that holds `file` with the given SHA-256, or None if none does."""
    for folder in folders:
        path = folder / _checked_path(file)
        if path.is_file() and read_digest(path).hex() == digest:
            return folder
    return None


def _check_installed(record: CodeRecord, arch: str) -> None:
    """Raise `InputError` if an installed module differs from the version with which the model was certified."""
    for module, digest in record.get("installed", {}).items():
        stem = module.replace(".", "/")
        roots = import_roots(module.partition(".")[0])
        if not any(_folder_with(file, digest, roots) for file in (f"{stem}.py", f"{stem}/__init__.py")):
            raise InputError(
                f"{arch} was certified with another version of the installed module {module}, so it may now be another "
                "model. Install that version, or run the sweep again and save the model anew."
            )


class SavedCode:
    """Imports the user's modules that define a saved model's architecture, as they were when the model was saved.

    Each file is checked against the digest that the model records for it. The user's own file is used if an unchanged
    one is found near the sweep file, on the import path or in the current folder. Otherwise the copy that was saved
    with the model is used, but only with `trust_code`. Other modules with the same names are not disturbed.
    """

    def __init__(self, arch: str, record: CodeRecord, lookup: CodeLookup) -> None:
        _check_installed(record, arch)
        self._modules: dict[str, ModuleType] = {}
        self._finder = user_code.SourceFinder(vars(builtins) | {"__import__": self._import})
        # For each file, the folder that holds the user's unchanged original, or None.
        homes = {
            file: _folder_with(file, digest, [*lookup.near, *import_roots(top_of(file)), Path.cwd()])
            for file, digest in record["files"].items()
        }
        self._unchanged = None not in homes.values()
        copies = [lookup.folder / CODE_FOLDER] if lookup.folder else []
        for file, home in homes.items():
            digest = record["files"][file]
            place = home or _folder_with(file, digest, copies)
            text = user_code.read_source(place / file) if place else record.get("sources", {}).get(file)
            if text is None or source_digest(text) != digest:
                raise InputError(
                    f"{arch} was certified with a {file} that has changed or is missing, and the model holds no intact "
                    "copy of it. Restore the file, or run the sweep again and save the model anew."
                )
            self._finder.sources[file] = text
            self._finder.base = self._finder.base or str(place or "")
        if not self._unchanged and not lookup.trust_code:
            changed = some(file for file, home in homes.items() if home is None)
            where = f"in {copies[0]}" if copies else "in the store"
            raise InputError(
                f"{arch} was certified with other code than can be imported here: {changed} has changed or is missing. "
                f"Restore it, or run the saved copy {where} with load_model(..., trust_code=True), or for MLflow with "
                "MASKSWEEP_TRUST_CODE=1. Trust only code that you would run yourself."
            )
        self._top_level_names = {top_of(file) for file in record["files"]}

    def _pop_modules(self) -> dict[str, ModuleType]:
        """Remove from `sys.modules` the modules named like the saved ones, with their submodules, and return them."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._top_level_names]
        return {name: sys.modules.pop(name) for name in names}

    @contextmanager
    def imported(self) -> Iterator[None]:
        """Make the saved modules importable inside the block, and afterwards restore any others of the same names."""
        with _SYS_MODULES_LOCK:
            if self._finder in sys.meta_path:
                yield
                return
            others = self._pop_modules()
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self._finder)
            try:
                yield
            finally:
                sys.meta_path.remove(self._finder)
                self._modules = self._pop_modules()
                if others:
                    sys.modules.update(others)
                elif self._unchanged:  # leave the modules imported, as an ordinary import would
                    sys.modules.update(self._modules)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """Carry out an `import` statement in the saved code, so that it finds the other saved modules.

        Such a statement may run long after loading, for example inside a forward pass.
        """
        if not level and name.partition(".")[0] not in self._top_level_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.imported():
            return builtins.__import__(name, globals, locals, fromlist, level)
