"""The user's own modules beside a sweep file. They are read once, enter step ids, and travel to workers as text."""

import ast
import hashlib
import importlib.util
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from tasks.core.errors import InputError

Sources = dict[str, str]
"""Text by path under the sweep file's folder. Bytes that are not UTF-8 are kept as surrogates."""
OURS = ("masksweep", "orchestrator", "tasks")


def file_bytes(source: str) -> bytes:
    return source.encode(errors="surrogateescape")


def read_source(path: Path) -> str:
    """A file's text, from which `file_bytes` gives the same bytes back."""
    return path.read_bytes().decode(errors="surrogateescape")


def imported_by(source: str, package: str = "") -> Iterator[str]:
    """Every module that the code may import by name, wherever the statement stands."""
    try:
        tree = ast.parse(file_bytes(source))
    except (SyntaxError, ValueError):  # importing it will say where
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
            module = ".".join(filter(None, [*above, node.module]))
            yield from (module if alias.name == "*" else f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = [arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
            yield from (package + name if name.startswith(".") else name for name in names)


def _files_for(name: str) -> list[str]:
    """The files that importing a dotted name may run."""
    parts = name.split(".")
    stems = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)] if all(map(str.isidentifier, parts)) else []
    return [file for stem in stems for file in (f"{stem}/__init__.py", f"{stem}.py")]


def reachable(names: Iterable[str], read: Any) -> Sources:
    """The files that importing `names` can run, of those for which `read(file)` gives a text."""
    found: Sources = {}
    waiting, seen = list(names), set[str]()
    while waiting:
        for file in set(_files_for(waiting.pop())) - seen:
            seen.add(file)
            if (source := read(file)) is not None:
                found[file] = source
                waiting += imported_by(source, ".".join(PurePosixPath(file).parent.parts))
    return dict(sorted(found.items()))


def _comes_from(base: str, top: str) -> bool:
    """An installed module wins over one beside the sweep file."""
    if top in OURS or top in sys.stdlib_module_names:
        return False
    spec = PathFinder.find_spec(top, [*sys.path, base])
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return any(os.path.realpath(os.path.dirname(place)) == os.path.realpath(base) for place in places)


def gather(base: str, names: Iterable[str], known: Sources) -> Sources:
    """The modules under `base` that importing `names` can reach. Those in `known` are not read again."""

    def read(file: str) -> str | None:
        path = Path(base, file)
        if file in known or not path.is_file() or not _comes_from(base, file.partition("/")[0].removesuffix(".py")):
            return known.get(file)
        try:
            return read_source(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error

    importlib.invalidate_caches()
    return reachable(names, read)


class SourceFinder:
    """Imports modules from their text, so that what runs is what was hashed, whatever has become of the files."""

    def __init__(self, own_builtins: dict[str, Any] | None = None) -> None:
        self.base, self.sources, self._builtins = "", Sources(), own_builtins

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        file = next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in self.sources), None)
        is_package = file != f"{stem}.py"
        if file is None and not any(other.startswith(f"{stem}/") for other in self.sources):
            return None
        spec = ModuleSpec(name, self, origin=file and os.path.join(self.base, file), is_package=is_package)  # type: ignore[arg-type]
        spec.has_location, spec.loader_state = file is not None, file
        spec.submodule_search_locations = [os.path.join(self.base, stem)] if is_package else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if (spec := module.__spec__) and spec.origin:
            data = file_bytes(self.sources[spec.loader_state])
            lines = importlib.util.decode_source(data).splitlines(keepends=True)
            linecache.cache[spec.origin] = (len(data), None, lines, spec.origin)
            if self._builtins is not None:
                module.__dict__["__builtins__"] = self._builtins
            exec(compile(data, spec.origin, "exec", dont_inherit=True), module.__dict__)


class _Server(SourceFinder):
    """The finder of the modules beside the sweep file that this process last planned or ran."""

    _added_path = False
    older_modules: frozenset[str] = frozenset()

    def serve(self, base: str, sources: Sources) -> None:
        _strays.cache_clear()
        if base != self.base:
            self.older_modules = frozenset(sys.modules)
        outdated = base != self.base or not self.sources.items() <= sources.items()
        for name, module in list(sys.modules.items()):
            loader = vars(module).get("__loader__") if isinstance(module, ModuleType) else None
            if isinstance(loader, SourceFinder) and (outdated or loader is not self):  # the other is a saved model's
                del sys.modules[name]
                self.older_modules -= {name}
        if self._added_path and self.base in sys.path:
            sys.path.remove(self.base)
        self.base, self.sources, self._added_path = base, dict(sources), base not in sys.path
        if self._added_path:  # for modules that are imported by a computed name
            sys.path.append(base)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)


_SERVER = _Server()
serve = _SERVER.serve


def served() -> Sources:
    """The modules beside the sweep file, as they were read."""
    return _SERVER.sources


def digests(names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each served file that importing `names` can reach. An empty file does nothing, and is left out."""
    reached = reachable(names, _SERVER.sources.get)
    return {file: hashlib.sha256(file_bytes(source)).hexdigest() for file, source in reached.items() if source.strip()}


def stray_digests() -> dict[str, str]:
    """Of the files under the sweep's folder that have been imported some other way, as by a computed name.

    Nobody knows whose they are, so they enter the id of all the user's code.
    """
    return {name: digest for name, (_, digest) in _strays(len(sys.modules)).items()}


def stray_files() -> dict[str, Path]:
    """The files of `stray_digests`, by their paths under the sweep's folder."""
    return {path.relative_to(_SERVER.base).as_posix(): path for path, _ in _strays(len(sys.modules)).values()}


@cache
def _strays(loaded_modules: int) -> dict[str, tuple[Path, str]]:
    found = {}
    for name, module in sorted(sys.modules.copy().items()):
        values = vars(module) if isinstance(module, ModuleType) else {}
        if name in _SERVER.older_modules or name.partition(".")[0] in OURS or values.get("__loader__") is _SERVER:
            continue
        if isinstance(file := values.get("__file__"), str) and _is_the_users(Path(file).absolute()):
            found[name] = Path(file).absolute(), hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return found


def is_installed(path: Path) -> bool:
    """Whether a file or folder belongs to Python itself or to an installed package."""
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def _is_the_users(file: Path) -> bool:
    return bool(_SERVER.base) and not is_installed(file) and file.is_relative_to(_SERVER.base) and file.is_file()
