"""Reading, hashing and importing the user's own Python modules that lie beside a sweep file.

Each file is read once. Its text is hashed into step ids and sent to the workers, where it is "served": imported from
that text instead of from disk. So the code that runs is always the code that was hashed.
"""

import ast
import hashlib
import importlib.util
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from tasks.core.errors import InputError

Sources = dict[str, str]
"""The text of source files, by their paths under the sweep file's folder, as `read_source` returns it."""
OURS = ("masksweep", "orchestrator", "tasks")


def file_bytes(source: str) -> bytes:
    """Return the exact bytes of a source file, given the text that `read_source` returned for it."""
    return source.encode(errors="surrogateescape")


def read_source(path: Path) -> str:
    """Return a source file's content as text from which `file_bytes` can recover the exact bytes.

    Line endings and any byte-order mark are kept, because the ids of stored results and saved models' records depend on
    a hash of the exact bytes.
    """
    return path.read_bytes().decode(errors="surrogateescape")


def imported_by(source: str, package: str = "") -> Iterator[str]:
    """Yield the name of every module that some source code may import, including imports inside functions.

    Relative imports are resolved against `package`. `from a import b` yields `a.b`, since `b` may be a module.
    """
    try:
        tree = ast.parse(file_bytes(source))
    except (SyntaxError, ValueError):  # importing the file will report the error with its line
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = package.split(".")
            parents = parts[: len(parts) + 1 - node.level] if node.level else []
            module = ".".join(filter(None, [*parents, node.module]))
            yield from (module if alias.name == "*" else f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = [arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
            yield from (package + name if name.startswith(".") else name for name in names)


def _files_for(name: str) -> list[str]:
    """Return the paths of the files that importing a dotted name may run, including those of its parent packages."""
    parts = name.split(".")
    if not all(map(str.isidentifier, parts)):
        return []
    stems = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return [file for stem in stems for file in (f"{stem}/__init__.py", f"{stem}.py")]


def reachable(names: Iterable[str], read: Callable[[str], str | None]) -> Sources:
    """Follow the imports from the modules `names`, and return the text of every file that they can reach.

    `read(file)` returns a file's text, or None for a file that does not exist or should not be followed.
    """
    found: Sources = {}
    waiting = list(names)
    seen: set[str] = set()
    while waiting:
        for file in set(_files_for(waiting.pop())) - seen:
            seen.add(file)
            if (source := read(file)) is not None:
                found[file] = source
                waiting += imported_by(source, ".".join(PurePosixPath(file).parent.parts))
    return dict(sorted(found.items()))


def _comes_from(base: str, top: str) -> bool:
    """Return whether Python would import the top-level module `top` from the folder `base`.

    An installed module of the same name takes precedence over one in that folder.
    """
    if top in OURS or top in sys.stdlib_module_names:
        return False
    spec = PathFinder.find_spec(top, [*sys.path, base])
    if spec is None:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(os.path.realpath(os.path.dirname(place)) == os.path.realpath(base) for place in places)


def gather(base: str, names: Iterable[str], known: Sources) -> Sources:
    """Follow the imports from the modules `names`, and return the text, by path, of each file reached in `base`.

    `base` is a folder. `known` holds the text of files that were read earlier, which are not read again.
    """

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
    """An import hook that loads modules from text in memory, so that later edits to their files have no effect.

    `sources` holds the text by path, and `base` is the folder that tracebacks show. `own_builtins`, if given, replaces
    the modules' built-in names.
    """

    def __init__(self, own_builtins: dict[str, Any] | None = None) -> None:
        self.base = ""
        self.sources: Sources = {}
        self._builtins = own_builtins

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Return the import specification of a module or package in `sources`, or None to let other finders try."""
        stem = name.replace(".", "/")
        file = next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in self.sources), None)
        is_package = file != f"{stem}.py"
        if file is None and not any(other.startswith(f"{stem}/") for other in self.sources):
            return None
        origin = None if file is None else os.path.join(self.base, file)  # a namespace package has no file
        spec = ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = file is not None
        spec.loader_state = file
        spec.submodule_search_locations = [os.path.join(self.base, stem)] if is_package else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which asks Python to create the module object in the usual way."""
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Run a module's source text, and make that text available to tracebacks."""
        spec = module.__spec__
        if spec and spec.origin:
            data = file_bytes(self.sources[spec.loader_state])
            lines = importlib.util.decode_source(data).splitlines(keepends=True)
            linecache.cache[spec.origin] = (len(data), None, lines, spec.origin)
            if self._builtins is not None:
                module.__dict__["__builtins__"] = self._builtins
            exec(compile(data, spec.origin, "exec", dont_inherit=True), module.__dict__)


class _SweepModules(SourceFinder):
    """The import hook for the modules beside the sweep file that this process most recently planned or ran."""

    _added_path = False
    older_modules: frozenset[str] = frozenset()
    """The modules that were imported before this sweep's folder was served, and so are not the sweep's own."""

    def serve(self, base: str, sources: Sources) -> None:
        """Make `sources` importable as the modules of the folder `base`, in place of an earlier sweep's modules."""
        _strays.cache_clear()
        if base != self.base:
            self.older_modules = frozenset(sys.modules)
        is_outdated = base != self.base or not self.sources.items() <= sources.items()
        for name, module in list(sys.modules.items()):
            loader = vars(module).get("__loader__") if isinstance(module, ModuleType) else None
            # Any other SourceFinder is a saved model's, whose modules must not stand in for the sweep's.
            if isinstance(loader, SourceFinder) and (is_outdated or loader is not self):
                del sys.modules[name]
                self.older_modules -= {name}
        if self._added_path and self.base in sys.path:
            sys.path.remove(self.base)
        self.base = base
        self.sources = dict(sources)
        self._added_path = base not in sys.path
        if self._added_path:  # for modules that are imported by a computed name
            sys.path.append(base)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)


_SWEEP_MODULES = _SweepModules()
serve = _SWEEP_MODULES.serve


def served() -> Sources:
    """Return the source text, by path, of the user's modules beside the current sweep file, as read during planning."""
    return _SWEEP_MODULES.sources


def digests(names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of each file beside the sweep file that importing `names` can reach.

    Empty files are left out, because they do nothing.
    """
    reached = reachable(names, _SWEEP_MODULES.sources.get)
    return {file: hashlib.sha256(file_bytes(source)).hexdigest() for file, source in reached.items() if source.strip()}


def stray_digests() -> dict[str, str]:
    """Return the SHA-256, by module name, of the modules in the sweep file's folder that were imported indirectly.

    Such a "stray" module is named by no import statement. It may have been loaded with `importlib`, for example. There
    is no telling which code depends on it, so its digest goes into the id of every result that uses the user's code.
    """
    return {name: digest for name, (_, digest) in _strays(len(sys.modules)).items()}


def stray_files() -> dict[str, Path]:
    """Return the files, by path, of the modules in the sweep's folder that no visible import statement loaded."""
    return {path.relative_to(_SWEEP_MODULES.base).as_posix(): path for path, _ in _strays(len(sys.modules)).values()}


@cache
def _strays(loaded_modules: int) -> dict[str, tuple[Path, str]]:
    """Return the file and SHA-256, by module name, of each module that was imported from disk in the sweep's folder.

    Modules that import statements name are loaded from text in memory instead, so this finds only indirect imports. The
    result is memoised. Pass `len(sys.modules)` as `loaded_modules`, so that any new import causes a new scan.
    """
    found = {}
    for name, module in sorted(sys.modules.copy().items()):
        attributes = vars(module) if isinstance(module, ModuleType) else {}
        is_served = attributes.get("__loader__") is _SWEEP_MODULES
        if name in _SWEEP_MODULES.older_modules or name.partition(".")[0] in OURS or is_served:
            continue
        file = attributes.get("__file__")
        if isinstance(file, str) and _is_in_sweep_folder(Path(file).absolute()):
            found[name] = Path(file).absolute(), hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return found


def is_installed(path: Path) -> bool:
    """Return whether a file or folder belongs to Python itself or to an installed package."""
    is_in_a_package_folder = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_in_a_package_folder or path.is_relative_to(sysconfig.get_path("stdlib"))


def _is_in_sweep_folder(file: Path) -> bool:
    base = _SWEEP_MODULES.base
    return bool(base) and not is_installed(file) and file.is_relative_to(base) and file.is_file()
