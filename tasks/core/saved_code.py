"""Recording the user's code in a saved model and checking it on loading, so that the certified model is what runs.

A model's own architecture is recorded under `code` in its config.json, and a plug-in defence under `defence_code`. A
record has these parts:

- `files`: the SHA-256 of each of the user's files that the code can import, by path.
- `installed`: the SHA-256 of the module itself, if it belongs to an installed package. It is checked, but not copied.
- `sources`: the files' text. A model's folder keeps the text under code/ instead, where people can read it.
- `plugin`, for a class that is defined in a plug-in file: that file's SHA-256, by path.
- `class`, for a defence: the class's `name`, and its `module` unless it is in a plug-in file.
"""

import builtins
import importlib
import inspect
import json
import operator
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from tasks.core import user_code
from tasks.core.errors import InputError, some
from tasks.core.hashing import read_digest
from tasks.core.registry import PLUGIN_FILES, keeping_taken_kinds
from tasks.core.text import read_text
from tasks.core.user_files import import_roots, outside_sources, source_digest, top_of
from tasks.core.values import DEFENCE_CODE, CodeRecord

CONFIG_FILE = "config.json"
CODE_FOLDER = "code"
_STABLE_LIBRARIES = ("timm", "torchvision")  # their models stay the same when they are upgraded
_SAVED_PLUGIN = "masksweep_saved_plugin"
_SYS_MODULES_LOCK = threading.RLock()


@dataclass(frozen=True)
class CodeLookup:
    """Where to look for the user's code when a saved model is loaded, and whether the model's own copy may run."""

    near: tuple[Path, ...] = ()
    """Folders to look in before the import path, such as the sweep file's folder."""
    folder: Path | None = None
    """The saved model's folder, which holds the model's own copy of the code."""
    trust_code: bool = False


def _record(imported: list[str], defining: set[str]) -> CodeRecord:
    """Record the user's files that importing some modules can reach, and which of the `defining` ones are installed.

    Files beside the sweep file are recorded as they were read when the sweep was planned.
    """
    sources = user_code.reachable(imported, user_code.served().get) | outside_sources(imported)
    sources |= {file: user_code.read_source(path) for file, path in user_code.stray_files().items()}
    installed = {}
    for name in defining:
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and name.partition(".")[0] not in _STABLE_LIBRARIES and user_code.is_installed(Path(path)):
            installed[name] = read_digest(path).hex()
    digests = {file: source_digest(source) for file, source in sources.items()}
    return {"files": digests, "installed": dict(sorted(installed.items())), "sources": sources}


def record_code(arch: str) -> CodeRecord:
    """Return the digests and text of the user's code behind an architecture of the form `module:function`."""
    module, _, function_name = arch.partition(":")
    function = inspect.unwrap(getattr(importlib.import_module(module), function_name))
    return _record([module], {module, getattr(function, "__module__", None) or module})


def record_class(cls: type) -> CodeRecord:
    """Return the digests and text of the user's code behind a class in a plug-in, or in a module that it imports."""
    if cls.__module__ not in PLUGIN_FILES:
        where = {"module": cls.__module__, "name": cls.__qualname__}
        return _record([cls.__module__], {cls.__module__}) | {"class": where}
    written, source = PLUGIN_FILES[cls.__module__]
    path = PurePosixPath(written)
    file = path.name if _leads_outside(written) else path.as_posix()
    record = _record(list(user_code.imported_by(source)), set())
    text = record["sources"].setdefault(file, source)
    return record | {"plugin": {file: source_digest(text)}, "class": {"name": cls.__qualname__}}


def _leads_outside(file: str) -> bool:
    return PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts


def _checked_path(file: str) -> str:
    """Return the relative path of a saved model's source file, or raise `InputError` if it leads outside the model."""
    if _leads_outside(file):
        raise InputError(f"the model's record of its code names {file!r}, which is outside its folder. Save it again.")
    return file


def config_files(config: dict[str, Any]) -> dict[str, bytes]:
    """Return the bytes of config.json and of the user's source files, by their paths in a saved model's folder."""
    files = {}
    for key in ("code", DEFENCE_CODE):
        record = config.get(key)
        if record:
            for file, text in record.get("sources", {}).items():
                files[f"{CODE_FOLDER}/{_checked_path(file)}"] = user_code.file_bytes(text)
            config = config | {key: {part: value for part, value in record.items() if part != "sources"}}
    return files | {CONFIG_FILE: json.dumps(config, indent=1).encode()}


def _text_of(path: Path, digest: str) -> str | None:
    """Return a file's text if it has the given SHA-256, either byte for byte or as a plug-in's text is read."""
    for read in (user_code.read_source, read_text):
        with suppress(OSError, InputError):
            text = read(path)
            if source_digest(text) == digest:
                return text
    return None


def _folder_with(file: str, digest: str, folders: Sequence[Path]) -> Path | None:
    """Return the first of the folders that holds `file` with the given SHA-256, or None if none does."""
    paths = {folder: folder / _checked_path(file) for folder in folders}
    return next(
        (folder for folder, path in paths.items() if path.is_file() and _text_of(path, digest) is not None), None
    )


def _home_of(file: str, digest: str, lookup: CodeLookup) -> Path | None:
    """Return the folder that holds the user's unchanged original of a saved model's file, or None.

    A file inside the model's own folder is never taken for an original, or a stranger's model could run without trust.
    """
    folders = [*lookup.near, *import_roots(top_of(file)), Path.cwd()]
    if lookup.folder:
        own = lookup.folder.resolve()
        folders = [folder for folder in folders if not (folder / file).resolve().is_relative_to(own)]
    return _folder_with(file, digest, folders)


def _check_installed(record: CodeRecord, owner: str) -> None:
    """Raise `InputError` if an installed module differs from the version with which the model was certified."""
    for module, digest in record.get("installed", {}).items():
        stem = module.replace(".", "/")
        roots = import_roots(module.partition(".")[0])
        if not any(_folder_with(file, digest, roots) for file in (f"{stem}.py", f"{stem}/__init__.py")):
            raise InputError(
                f"{owner} was certified with another version of the installed module {module}, so it may now "
                "behave differently. Install that version, or run the sweep again and save the model anew."
            )


class SavedCode:
    """Imports the user's modules that define a saved model's architecture or defence, as they were when it was saved.

    Each file is checked against the digest that the model records for it. The user's own file is used if an unchanged
    one is found near the sweep file, on the import path or in the current folder. Otherwise the copy that was saved
    with the model is used, but only with `trust_code`. Other modules with the same names are not disturbed.
    """

    def __init__(self, owner: str, record: CodeRecord, lookup: CodeLookup) -> None:
        _check_installed(record, owner)
        self._modules: dict[str, ModuleType] = {}
        self._finder = user_code.SourceFinder(vars(builtins) | {"__import__": self._import})
        self._record = record
        digests = record["files"] | record.get("plugin", {})
        homes = {file: _home_of(file, digest, lookup) for file, digest in digests.items()}
        self._unchanged = None not in homes.values()
        copies = [lookup.folder / CODE_FOLDER] if lookup.folder else []
        for file, home in homes.items():
            digest = digests[file]
            place = home or _folder_with(file, digest, copies)
            text = _text_of(place / file, digest) if place else record.get("sources", {}).get(file)
            if text is None or source_digest(text) != digest:
                raise InputError(
                    f"{owner} was certified with a {file} that has changed or is missing, and the model holds no "
                    "intact copy of it. Restore the file, or run the sweep again and save the model anew."
                )
            if file in record["files"]:
                self._finder.sources[file] = text
            if file in record.get("plugin", {}):  # its name need not be one that Python could import
                self._finder.sources[f"{_SAVED_PLUGIN}.py"] = text
            self._finder.base = self._finder.base or str(place or "")
        if not self._unchanged and not lookup.trust_code:
            changed = some(file for file, home in homes.items() if home is None)
            where = f"in {copies[0]}" if copies else "in the store"
            raise InputError(
                f"{owner} was certified with other code than can be imported here: {changed} has changed or is "
                f"missing. Restore it, or run the saved copy {where} with load_model(..., trust_code=True), or for "
                "MLflow with MASKSWEEP_TRUST_CODE=1. Trust only code that you would run yourself."
            )
        self._top_level_names = {top_of(file) for file in record["files"]}

    def saved_class(self) -> Any:
        """Run the code that `record_class` recorded, and return its class. No class that is registered is replaced."""
        where = self._record["class"]
        stem = where.get("module", _SAVED_PLUGIN).replace(".", "/")
        is_checked = {f"{stem}.py", f"{stem}/__init__.py"} & self._finder.sources.keys()
        if not is_checked and where.get("module") not in self._record["installed"]:
            raise InputError(f"the model holds no record of the code of {where['name']}. Save it again.")
        with self.imported(), keeping_taken_kinds():
            try:
                module = importlib.import_module(where.get("module", _SAVED_PLUGIN))
            finally:
                sys.modules.pop(_SAVED_PLUGIN, None)
        return operator.attrgetter(where["name"])(module)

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
