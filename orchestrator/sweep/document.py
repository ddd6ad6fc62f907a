"""Reads a sweep file and applies the command line's overrides to it.

This module imports nothing slow, such as PyTorch, so that commands like `status` start at once.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.sweep.values import OVERRIDE, Value, ValueParser
from tasks.core.errors import InputError, suggest
from tasks.core.text import read_text

MAX_BYTES = 1 << 18
KEYS = (
    *("name", "datasets", "models", "strategies", "seeds", "patch", "train", "tune", "evaluations"),
    *("preprocess", "exclude", "resources", "plugins", "published"),
)


def entry_name(entry: Value) -> str:
    """Return the name of an entry in one of a sweep file's lists, as it is written."""
    plain = entry.plain()
    return str(plain.get("name", plain.get("kind")) if isinstance(plain, dict) else plain)


def _with_override(value: Value, keys: Sequence[str], new: Value) -> Value:
    """Return a copy of `value` in which `new` replaces the item that the path `keys` leads to.

    Within a list, a key is an entry's name or its position.
    """
    if not keys:
        return new
    key, *rest = keys
    if isinstance(value.content, list):
        names = [entry_name(item) for item in value.content]
        if key not in names and not (key.isdecimal() and int(key) < len(names)):
            new.refuse(f"the list has no entry '{key}'. Use its position from 0, or its name. {suggest(key, names)}")
        index = names.index(key) if key in names else int(key)
        items = list(value.content)
        items[index] = _with_override(items[index], rest, new)
        return Value(items, value.where)
    if not rest:
        new = Value(new.content, new.where, key)
    # If the value has no keys to override, the error points at the override rather than at the file.
    pairs = value.mapping("name") if isinstance(value.content, str) else Value(value.content, new.where).mapping()
    pairs[key] = _with_override(pairs.get(key, Value(None, new.where)), rest, new)
    return Value(pairs, value.where)


def overridden_keys(overrides: Sequence[str]) -> list[str]:
    """Return the sweep file's top-level keys that `key=value` overrides change, such as `train` for `train.lr=1`."""
    return list(dict.fromkeys(override.partition("=")[0].split(".")[0] for override in overrides))


def shipped_sweeps() -> dict[str, Path]:
    """Return the paths of the example sweep files that come with masksweep, by name."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "shipped" if (package / "shipped").is_dir() else package.parent / "sweeps"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@dataclass
class Document:
    """A sweep file with its overrides and the user's code, all held as text so that they can be sent to a cluster.

    `written` is the parsed file, and `root` is the same with the overrides applied.
    """

    filename: str
    text: str
    base: str
    """The folder that paths are relative to."""
    overrides: list[str] = field(default_factory=list)
    plugins: dict[str, str] = field(default_factory=dict)
    """The source code of each plug-in, by its path as written in the file."""
    modules: dict[str, str] = field(default_factory=dict)
    """The source code that the plug-ins and `arch:` functions import from beside the file, by path."""
    origin: str = ""
    """The file's real path, or the name of a shipped sweep."""

    @classmethod
    def read(cls, file: str | Path, overrides: Sequence[str] = ()) -> "Document":
        """Read a sweep file, given its path or the name of a shipped sweep.

        Paths inside the file are relative to the file's folder, or to the current folder for a shipped sweep.
        """
        path = Path(file).expanduser()
        is_shipped = not path.is_file()
        if is_shipped:
            shipped = shipped_sweeps()
            if str(file) not in shipped:
                nearby = [*shipped, *(str(other) for other in path.parent.glob("*.y*ml"))]
                raise InputError(f"there is no sweep file '{file}'. {suggest(file, nearby)}")
            path = shipped[str(file)]
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}:1: a sweep file may have at most {MAX_BYTES // 1024} KiB. Split the sweep.")
        if is_shipped:
            return cls(path.name, read_text(path), str(Path.cwd()), list(overrides), origin=path.stem)
        return cls(str(path), read_text(path), str(path.absolute().parent), list(overrides), origin=str(path.resolve()))

    def __post_init__(self) -> None:
        root = ValueParser(self.filename, numbered=True).parse(self.text)
        if not isinstance(root.content, dict):
            root.refuse("a sweep file holds keys such as datasets: and models:. masksweep init writes a starter.")
        self.written = root
        for override in self.overrides:
            key, equals, text = override.partition("=")
            parser = ValueParser(f"{OVERRIDE}{key}=...'" if equals else f"{OVERRIDE}{key}'", numbered=False)
            if not equals or not all(key.split(".")):
                parser.at(None).refuse("write an override as key=value, like train.lr=1e-4.")
            root = _with_override(root, key.split("."), parser.parse(text, key.rpartition(".")[2]))
        self.root = root

    @property
    def name(self) -> str:
        """The sweep's name, from its `name:` key or else its file name, checked to be usable as a folder name."""
        value = self.root.content.get("name") or Value(Path(self.filename).stem, f"{self.filename}:1")
        name = "" if value.content is None else str(value.content).strip()
        if not name:
            value.refuse("name is empty. Give one, or leave the key out to use the file's name.")
        if (
            not isinstance(value.content, str)
            or not re.fullmatch(r"[^\x00-\x1f/\\.~][^\x00-\x1f/\\]*", name)
            or len(name.encode()) > 120
        ):
            simple = re.sub(r"[^\w-]+", "-", name).strip("-")[-40:] or "sweep"
            value.refuse(f"the sweep's name '{name:.130}' must be a short word, not a path. Try name: {simple}")
        return name

    def check(self) -> tuple[str, dict[str, Value]]:
        """Check the sweep file's name and top-level keys, and return the name and the top-level values.

        The check needs no slow import, so a typo is reported at once.
        """
        name = self.name
        # Keys that start with x- exist only to hold YAML anchors.
        top = {key: value for key, value in self.root.mapping().items() if not key.startswith("x-")}
        for key, value in top.items():
            if key not in KEYS:
                value.refuse(f"unknown key '{key}'. {suggest(key, KEYS)}")
        for key, example in (("datasets", "digits"), ("models", "resnet18.a1_in1k")):
            if key not in top:
                self.root.refuse(f"the sweep needs {key}:, such as {key}: [{example}]")
        return name, top

    def plugin_sources(self) -> Iterator[tuple[str, str]]:
        """Yield the path and source code of each plug-in that the sweep file lists, reading each file only once."""
        if "plugins" not in self.root.content:
            return
        for value in self.root.content["plugins"].each():
            written = str(value.content)
            if written not in self.plugins:
                try:
                    self.plugins[written] = read_text(Path(self.base, value.path()))
                except InputError as error:
                    value.refuse(error)
            yield written, self.plugins[written]
