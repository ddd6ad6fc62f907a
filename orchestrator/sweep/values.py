"""Parses YAML into values that remember their file and line, so that an error message can point at them."""

import os
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

from ruamel.yaml import YAML, YAMLError, events, nodes

from tasks.core.errors import InputError

OVERRIDE = "argument '"
"""How the location of a value from the command line begins."""
MAX_DEPTH = 20
MAX_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")
_NOT_A_SPACE = "this line has a no-break or other special space, perhaps copied from a web page. Type a plain space."
_TEXT_KEYS = ("name", "path", "split", "labels", "weights", "sweep", "cell")  # `name: 007` is not a number


@dataclass(frozen=True)
class Value:
    """A value from a sweep file, together with the place where it was written."""

    content: Any
    """A scalar, a list of `Value`s or a dict of `Value`s."""
    where: str
    """The file and line, such as "sweep.yaml:12", or the command-line argument that gave the value."""
    key: str = ""
    """The value's key, if the value is in a dict."""

    @property
    def is_override(self) -> bool:
        """Whether the value comes from the command line, and not from the file."""
        return self.where.startswith(OVERRIDE)

    def plain(self) -> Any:
        """Return the value as ordinary dicts, lists and scalars, without line numbers."""
        if isinstance(self.content, dict):
            return {key: value.plain() for key, value in self.content.items()}
        return [value.plain() for value in self.content] if isinstance(self.content, list) else self.content

    def refuse(self, message: object) -> NoReturn:
        """Raise an `InputError` whose message starts with the file and line where the value was written."""
        raise InputError(f"{self.where}: {message}".rstrip())

    def each(self) -> list["Value"]:
        """Return the items of a YAML list, treating a single value as a list of one, and refusing an empty list."""
        if self.content in (None, []):
            self.refuse(f"{self.key or 'this'} is empty. Give at least one value, or leave the key out.")
        return self.content if isinstance(self.content, list) else [self]

    def mapping(self, short_key: str | None = None) -> dict[str, "Value"]:
        """Return a copy of a YAML mapping's items, refusing any other kind of value.

        If `short_key` is given, a bare word is short for `{short_key: word}`, as `digits` is for `{name: digits}`.
        """
        if isinstance(self.content, dict):
            return dict(self.content)
        if self.content is None and not short_key:
            return {}
        if not short_key or not isinstance(self.content, str):
            self.refuse(f"expected {'a name or ' if short_key else ''}key: value pairs here, not {self.plain()!r:.60}.")
        return {short_key: self}

    def path(self) -> str:
        """Return the value as a path, with `~` and `${VARIABLE}` expanded."""
        if not isinstance(self.content, str) or not self.content:
            self.refuse("expected a path or a name here.")
        for name in re.findall(r"\$\{(\w+)\}", self.content):
            if name not in os.environ:
                self.refuse(f"the environment variable {name} is not set. Set it, or write the path out.")
        return os.path.expanduser(re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], self.content))


class ValueParser:
    """A YAML parser that records where each value was written, and limits how deep and large a document may be.

    `source` names the text in error messages, and `numbered` adds line numbers to that name.
    """

    def __init__(self, source: str, numbered: bool) -> None:
        self.source = source
        self.numbered = numbered
        self.value_count = 0
        self.yaml = YAML(typ="safe", pure=True)

    def at(self, mark: Any) -> Value:
        """Return an empty value located at a position in the YAML text, with which to report an error there."""
        if not self.numbered:
            return Value(None, self.source)
        line = mark.line + 1 if mark else 1
        return Value(None, f"{self.source}:{line}")

    def parse(self, text: str, key: str = "") -> Value:
        """Parse YAML text into a `Value`. For an override, `key` is the key that the text is the value of."""
        try:
            depth = 0
            for event in self.yaml.parse(text):  # composing recurses, so depth is checked first
                if isinstance(event, events.CollectionStartEvent):
                    depth += 1
                elif isinstance(event, events.CollectionEndEvent):
                    depth -= 1
                self._check_size(event.start_mark, depth)
            root = self.yaml.compose(text)
        except YAMLError as error:
            self._refuse_syntax(text, error)
        return self.at(None) if root is None else self._convert(root, 0, key)

    def _refuse_syntax(self, text: str, error: YAMLError) -> NoReturn:
        """Report a YAML syntax error, naming a tab or an invisible special space where that is the likely cause."""
        mark = getattr(error, "problem_mark", None)
        if mark:
            lines = text.split("\n")
            for number, line in enumerate(lines[: mark.line + 1]):
                if _ODD_SPACE.search(line.partition("#")[0]):
                    self.at(SimpleNamespace(line=number)).refuse(_NOT_A_SPACE)
            if "\t" in lines[mark.line]:
                self.at(mark).refuse("YAML does not allow a tab here. Use spaces.")
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        self.at(mark).refuse(f"this is not valid YAML: {problem}. Check the indentation, brackets and quotes.")

    def _check_size(self, mark: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.at(mark).refuse(
                f"values are nested more than {MAX_DEPTH} deep. Flatten them; an alias may not contain itself."
            )
        if self.value_count > MAX_VALUES:
            self.at(mark).refuse(f"the file expands to more than {MAX_VALUES:,} values. Use fewer aliases.")

    def _convert(self, node: Any, depth: int, key: str = "") -> Value:
        self.value_count += 1
        self._check_size(node.start_mark, depth)
        here = self.at(node.start_mark)
        tag = str(node.tag).removeprefix(_TAG)
        if tag not in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp"):
            here.refuse(f"the YAML tag {tag} is not supported. Remove it, or put the value in quotes.")
        if isinstance(node, nodes.SequenceNode):
            return Value([self._convert(item, depth + 1) for item in node.value], here.where)
        if isinstance(node, nodes.MappingNode):
            return Value(self._convert_mapping(node, depth), here.where)
        if tag in ("str", "timestamp") or (key in _TEXT_KEYS and tag != "null"):
            return Value(node.value, here.where)
        try:
            return Value(self.yaml.constructor.construct_object(node), here.where)
        except (ValueError, KeyError):
            here.refuse(f"{node.value:.40} is not a valid {tag}. Put it in quotes if it is text.")

    def _convert_mapping(self, node: Any, depth: int) -> dict[str, Value]:
        """Convert a YAML mapping node to a dict, applying `<<` merges and refusing duplicate keys."""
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
