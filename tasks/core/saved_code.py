"""The user's own code in a saved model, so that the model that is loaded is the one that was certified.

A record of it lies under `code` in the model's config.json:

- `files`: the SHA-256 of each of the user's files that the model's module can import, by path.
- `installed`: the same for the module itself, if it belongs to an installed package. That is checked, but not copied.
- `sources`: the files' text. In a model's folder it lies under code/ instead, where it can be read.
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
from tasks.core.own_files import import_roots, outside_sources, source_digest, top_of

CodeRecord = dict[str, dict[str, str]]
CONFIG_FILE, CODE_FOLDER = "config.json", "code"
_LIBRARIES = ("timm", "torchvision")  # a model of theirs stays the same when they are upgraded
_SWAPPING = threading.RLock()


@dataclass(frozen=True)
class CodeSearch:
    """Where to look for the user's code behind a model, and whether the model's own copy of it may run."""

    near: tuple[Path, ...] = ()
    """Folders to look in before the import path, such as the sweep file's."""
    folder: Path | None = None
    """The saved model's."""
    trust_code: bool = False


def record_code(arch: str) -> CodeRecord:
    """The code behind `module:function`, as the sweep that is being planned has read it."""
    module, _, name = arch.partition(":")
    sources = user_code.reachable([module], user_code.served().get) | outside_sources([module])
    sources |= {file: user_code.read_source(path) for file, path in user_code.stray_files().items()}
    home = getattr(inspect.unwrap(getattr(importlib.import_module(module), name)), "__module__", None) or module
    installed = {}
    for each in {module, home}:
        path, top = getattr(sys.modules.get(each), "__file__", None), each.partition(".")[0]
        if path and top not in _LIBRARIES and user_code.is_installed(Path(path)):
            installed[each] = read_digest(path).hex()
    digests = {file: source_digest(source) for file, source in sources.items()}
    return {"files": digests, "installed": dict(sorted(installed.items())), "sources": sources}


def _inside(file: str) -> str:
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise InputError(f"the model's record of its code names {file!r}, which is outside its folder. Save it again.")
    return file


def config_files(config: dict[str, Any]) -> dict[str, bytes]:
    """config.json and the copies of the user's code, by their paths in a model's folder."""
    files = {}
    if record := config.get("code"):
        sources = record.get("sources", {})
        files = {f"{CODE_FOLDER}/{_inside(file)}": user_code.file_bytes(text) for file, text in sources.items()}
        config = config | {"code": {key: value for key, value in record.items() if key != "sources"}}
    return files | {CONFIG_FILE: json.dumps(config, indent=1).encode()}


def _matching_copy(file: str, digest: str, folders: Sequence[Path]) -> Path | None:
    """The first of the folders that holds the file unchanged."""
    for folder in folders:
        if (path := folder / _inside(file)).is_file() and read_digest(path).hex() == digest:
            return folder
    return None


def _check_installed(record: CodeRecord, arch: str) -> None:
    for module, digest in record.get("installed", {}).items():
        stem = module.replace(".", "/")
        roots = import_roots(module.partition(".")[0])
        if not any(_matching_copy(file, digest, roots) for file in (f"{stem}.py", f"{stem}/__init__.py")):
            raise InputError(
                f"{arch} was certified with another version of the installed module {module}, so it may now be another "
                "model. Install that version, or run the sweep again and save the model anew."
            )


class SavedCode:
    """The modules that a record describes, run from their checked text and apart from any of the same names.

    They are taken from the user's own files if those are unchanged: near the sweep file, on the import path or in the
    current folder. Otherwise only `trust_code` lets the model's own copy run.
    """

    def __init__(self, arch: str, record: CodeRecord, search: CodeSearch) -> None:
        _check_installed(record, arch)
        self._modules: dict[str, ModuleType] = {}
        self._finder = user_code.SourceFinder(vars(builtins) | {"__import__": self._import})
        homes = {
            file: _matching_copy(file, digest, [*search.near, *import_roots(top_of(file)), Path.cwd()])
            for file, digest in record["files"].items()
        }
        self._unchanged = None not in homes.values()
        copies = [search.folder / CODE_FOLDER] if search.folder else []
        for file, home in homes.items():
            digest, text = record["files"][file], record.get("sources", {}).get(file)
            if place := home or _matching_copy(file, digest, copies):
                text = user_code.read_source(place / file)
            if text is None or source_digest(text) != digest:
                raise InputError(
                    f"{arch} was certified with a {file} that has changed or is missing, and the model holds no intact "
                    "copy of it. Restore the file, or run the sweep again and save the model anew."
                )
            self._finder.sources[file] = text
            self._finder.base = self._finder.base or str(place or "")
        if not self._unchanged and not search.trust_code:
            changed = some(file for file, home in homes.items() if home is None)
            where = f"in {copies[0]}" if copies else "in the store"
            raise InputError(
                f"{arch} was certified with other code than can be imported here: {changed} has changed or is missing. "
                f"Restore it, or run the saved copy {where} with load_model(..., trust_code=True), or for MLflow with "
                "MASKSWEEP_TRUST_CODE=1. Trust only code that you would run yourself."
            )
        self._tops = {top_of(file) for file in record["files"]}

    def _take_out(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._tops]
        return {name: sys.modules.pop(name) for name in names}

    @contextmanager
    def imported(self) -> Iterator[None]:
        """Within it, the modules' names stand for this code. Other modules of those names come back afterwards."""
        with _SWAPPING:
            if self._finder in sys.meta_path:
                yield
                return
            others = self._take_out()
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self._finder)
            try:
                yield
            finally:
                sys.meta_path.remove(self._finder)
                self._modules = self._take_out()
                sys.modules.update(others or (self._modules if self._unchanged else {}))  # as an import would leave it

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """The modules' own `import` statement, which may run long after loading, inside a forward pass."""
        if not level and name.partition(".")[0] not in self._tops:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.imported():
            return builtins.__import__(name, globals, locals, fromlist, level)
