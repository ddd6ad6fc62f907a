"""A sweep file as plain values that remember their lines. Imports no science, so `status` starts at once."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from ruamel.yaml import YAML, YAMLError, events, nodes

from tasks.core.errors import InputError, suggest
from tasks.core.text import read_text

MAX_BYTES = 1 << 18
MAX_DEPTH = 20
MAX_VALUES = 100_000
KEYS = (
    *("name", "datasets", "models", "strategies", "seeds", "patch", "train", "tune", "evaluations"),
    *("preprocess", "exclude", "resources", "plugins", "published"),
)
_TAG = "tag:yaml.org,2002:"
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")
_NOT_A_SPACE = "this line has a no-break or other special space, as text copied from a page can. Type a plain one."
_TEXT_KEYS = ("name", "path", "split", "labels", "weights", "sweep", "cell")  # `name: 007` is not a number


@dataclass(frozen=True)
class Value:
    """A scalar, a list of values or a dict of values, and where it was written."""

    content: Any
    where: str
    key: str = ""
    """That it stands under, if it is in a dict."""

    def plain(self) -> Any:
        if isinstance(self.content, dict):
            return {key: value.plain() for key, value in self.content.items()}
        return [value.plain() for value in self.content] if isinstance(self.content, list) else self.content

    def refuse(self, message: object) -> NoReturn:
        raise InputError(f"{self.where}: {message}".rstrip())

    def each(self) -> list["Value"]:
        """The items of a list. A single value may stand for a list of one."""
        if self.content in (None, []):
            self.refuse(f"{self.key or 'this'} is empty. Give at least one value, or leave the key out.")
        return self.content if isinstance(self.content, list) else [self]

    def mapping(self, short_key: str | None = None) -> dict[str, "Value"]:
        """A copy of a dict's items. With `short_key`, a bare word stands for that key."""
        if isinstance(self.content, dict):
            return dict(self.content)
        if self.content is None and not short_key:
            return {}
        if not short_key or not isinstance(self.content, str):
            self.refuse(f"expected {'a name or ' if short_key else ''}key: value pairs here, not {self.plain()!r:.60}.")
        return {short_key: self}

    def path(self) -> str:
        """The text with `~` and `${VAR}` expanded."""
        if not isinstance(self.content, str) or not self.content:
            self.refuse("expected a path or a name here.")
        for name in re.findall(r"\$\{(\w+)\}", self.content):
            if name not in os.environ:
                self.refuse(f"the environment variable {name} is not set. Set it, or write the path out.")
        return os.path.expanduser(re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], self.content))


class _Parser:
    def __init__(self, source: str, numbered: bool) -> None:
        self.source, self.numbered, self.values = source, numbered, 0
        self.yaml = YAML(typ="safe", pure=True)

    def at(self, mark: Any) -> Value:
        return Value(None, f"{self.source}:{mark.line + 1 if mark else 1}" if self.numbered else self.source)

    def parse(self, text: str, key: str = "") -> Value:
        try:
            depth = 0
            for event in self.yaml.parse(text):  # composing recurses, so depth is checked first
                depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
                self._check_size(event.start_mark, depth)
            root = self.yaml.compose(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
            for number, line in enumerate(text.split("\n")[: mark.line + 1] if mark else ()):
                if _ODD_SPACE.search(line.partition("#")[0]):
                    self.at(SimpleNamespace(line=number)).refuse(_NOT_A_SPACE)
            if mark and "\t" in text.split("\n")[mark.line]:
                self.at(mark).refuse("YAML does not allow a tab here. Use spaces.")
            self.at(mark).refuse(f"this is not valid YAML: {problem}. Check the indentation, brackets and quotes.")
        return self.at(None) if root is None else self._convert(root, 0, key)

    def _check_size(self, mark: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.at(mark).refuse(
                f"values are nested more than {MAX_DEPTH} deep. Flatten them; an alias may not hold itself."
            )
        if self.values > MAX_VALUES:
            self.at(mark).refuse(f"the file expands to more than {MAX_VALUES:,} values. Use fewer aliases.")

    def _convert(self, node: Any, depth: int, key: str = "") -> Value:
        self.values += 1
        self._check_size(node.start_mark, depth)
        here, tag = self.at(node.start_mark), str(node.tag).removeprefix(_TAG)
        if tag not in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp"):
            here.refuse(f"the YAML tag {tag} is not supported. Remove it, or put the value in quotes.")
        if isinstance(node, nodes.SequenceNode):
            return Value([self._convert(item, depth + 1) for item in node.value], here.where)
        if isinstance(node, nodes.MappingNode):
            return Value(self._pairs(node, depth), here.where)
        if tag in ("str", "timestamp") or (key in _TEXT_KEYS and tag != "null"):
            return Value(node.value, here.where)
        try:
            return Value(self.yaml.constructor.construct_object(node), here.where)
        except (ValueError, KeyError):
            here.refuse(f"{node.value:.40} is not a valid {tag}. Put it in quotes if it is text.")

    def _pairs(self, node: Any, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, item in node.value:
            at = self.at(key.start_mark)
            if not isinstance(key, nodes.ScalarNode):
                at.refuse("a key must be a plain word.")
            if _ODD_SPACE.search(key.value):
                at.refuse(_NOT_A_SPACE)
            value = self._convert(item, depth + 1, key.value)
            if str(key.tag) == f"{_TAG}merge":
                for source in value.each():
                    merged = source.mapping() | merged
            elif key.value in own:
                at.refuse(f"the key '{key.value}' is given twice (first at {own[key.value].where}). Keep one.")
            else:
                own[key.value] = Value(value.content, at.where, key.value)
        return merged | own


def _entry_name(entry: Value) -> str:
    plain = entry.plain()
    return str(plain.get("name", plain.get("kind")) if isinstance(plain, dict) else plain)


def _replace(value: Value, keys: Sequence[str], new: Value) -> Value:
    if not keys:
        return new
    key, rest = keys[0], keys[1:]
    if isinstance(value.content, list):
        names = [_entry_name(item) for item in value.content]
        if key not in names and not (key.isdecimal() and int(key) < len(names)):
            new.refuse(f"the list has no entry '{key}'. Use its position from 0, or its name. {suggest(key, names)}")
        index, items = names.index(key) if key in names else int(key), list(value.content)
        items[index] = _replace(items[index], rest, new)
        return Value(items, value.where)
    new = new if rest else Value(new.content, new.where, key)
    pairs = value.mapping("name") if isinstance(value.content, str) else Value(value.content, new.where).mapping()
    return Value(pairs | {key: _replace(pairs.get(key, Value(None, new.where)), rest, new)}, value.where)


def overridden_keys(overrides: Sequence[str]) -> list[str]:
    """The top-level keys that these overrides touch, each once, in order."""
    return list(dict.fromkeys(override.partition("=")[0].split(".")[0] for override in overrides))


def shipped_sweeps() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    folder = package / "shipped" if (package / "shipped").is_dir() else package.parent / "sweeps"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@dataclass
class Document:
    """All that defines a sweep, as text, so that it can travel to a cluster."""

    filename: str
    text: str
    base: str
    """The folder that paths are relative to."""
    overrides: list[str] = field(default_factory=list)
    plugins: dict[str, str] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    """What the plug-ins and `arch:` functions import from beside the file, by path."""
    origin: str = ""
    """Which file it is: its real path, or a shipped sweep's name."""

    @classmethod
    def read(cls, file: str | Path, overrides: Sequence[str] = ()) -> "Document":
        """A path, or the name of a shipped sweep; a shipped sweep's paths are relative to the current folder."""
        path, base = Path(file).expanduser(), None
        if not path.is_file():
            shipped = shipped_sweeps()
            if str(file) not in shipped:
                nearby = [*shipped, *(str(other) for other in path.parent.glob("*.y*ml"))]
                raise InputError(f"there is no sweep file '{file}'. {suggest(file, nearby)}")
            path, base = shipped[str(file)], Path.cwd()
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}:1: a sweep file may have at most {MAX_BYTES // 1024} KiB. Split the sweep.")
        if base:
            return cls(path.name, read_text(path), str(base), list(overrides), origin=path.stem)
        return cls(str(path), read_text(path), str(path.absolute().parent), list(overrides), origin=str(path.resolve()))

    def __post_init__(self) -> None:
        root = _Parser(self.filename, numbered=True).parse(self.text)
        if not isinstance(root.content, dict):
            root.refuse("a sweep file holds keys such as datasets: and models:. masksweep init writes a starter.")
        self.written = root
        for override in self.overrides:
            key, equals, text = override.partition("=")
            parser = _Parser(f"argument '{key}=...'" if equals else f"argument '{key}'", numbered=False)
            if not equals or not all(key.split(".")):
                parser.at(None).refuse("write an override as key=value, like train.lr=1e-4.")
            root = _replace(root, key.split("."), parser.parse(text, key.rpartition(".")[2]))
        self.root = root

    @property
    def name(self) -> str:
        value = self.root.content.get("name") or Value(Path(self.filename).stem, f"{self.filename}:1")
        if not (name := str("" if value.content is None else value.content).strip()):
            value.refuse("name is empty. Give one, or leave the key out to use the file's.")
        if (
            not isinstance(value.content, str)
            or not re.fullmatch(r"[^\x00-\x1f/\\.~][^\x00-\x1f/\\]*", name)
            or len(name.encode()) > 120
        ):
            simple = re.sub(r"[^\w-]+", "-", name).strip("-")[-40:] or "study"
            value.refuse(f"the sweep's name '{name:.130}' must be a short word, not a path. Try name: {simple}")
        return name

    def check(self) -> tuple[str, dict[str, Value]]:
        """The name and the top-level values. Checking them needs no science, so a typo is reported at once."""
        name = self.name
        top = {key: value for key, value in self.root.mapping().items() if not key.startswith("x-")}  # for anchors
        for key, value in top.items():
            if key not in KEYS:
                value.refuse(f"unknown key '{key}'. {suggest(key, KEYS)}")
        for key, example in (("datasets", "digits"), ("models", "resnet18.a1_in1k")):
            if key not in top:
                self.root.refuse(f"the sweep needs {key}:, such as {key}: [{example}]")
        return name, top

    def plugin_sources(self) -> Iterator[tuple[str, str]]:
        for value in self.root.content["plugins"].each() if "plugins" in self.root.content else ():
            if (written := str(value.content)) not in self.plugins:
                try:
                    self.plugins[written] = read_text(Path(self.base, value.path()))
                except InputError as error:
                    value.refuse(error)
            yield written, self.plugins[written]
