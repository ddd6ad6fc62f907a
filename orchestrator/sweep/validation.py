"""Turns a sweep file's values into validated settings, and reports each error at its file and line."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from orchestrator.sweep.values import Value
from tasks.core.errors import InputError, suggest
from tasks.core.registry import DEFENCES, EVALUATIONS
from tasks.core.settings import Count, Patch, Settings
from tasks.evaluations.base import Evaluation
from tasks.evaluations.defence_settings import WithDefence

MAX_CELLS = 100_000
MAX_EVALUATIONS = 2_000
MAX_MODELS = 1_000  # from one grid of args, each of which planning builds and inspects
S = TypeVar("S", bound=Settings)
Pairs = dict[str, Value]
"""The keys and values of one YAML mapping."""


class Scalars(Settings):
    """The types of a sweep file's patch size and seed, which belong to no other class of settings."""

    patch: Patch | None = None
    seeds: Count = 0


@contextmanager
def located(at: Value, about: str = "") -> Iterator[None]:
    """Add a sweep file's name and line number to any `InputError` that is raised inside the `with` block."""
    try:
        yield
    except InputError as error:
        at.refuse(f"{about}: {error}" if about else error)


def validated(cls: type[S], pairs: Pairs, at: Value, also: tuple[str, ...] = ()) -> S:
    """Build settings of class `cls` from a YAML mapping, or raise an `InputError` at the line of the faulty value.

    `at` locates errors that belong to no single key. `also` lists keys that the caller handles itself, so that they
    can be suggested for a typo.
    """
    try:
        return cls(**{key: value.plain() for key, value in pairs.items()})
    except ValidationError as failure:
        # An unknown key is reported first, since a typo may also be why another key is missing.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        culprit = pairs.get(str(error["loc"][0]), at) if error["loc"] else at
        if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
            known = [*cls.setting_fields(), *also]
            culprit.refuse(f"unknown key '{error['loc'][0]}'. {suggest(error['loc'][0], known)}")
        culprit.refuse(cls.explain(error))


def combinations(pairs: Pairs, at: Value, most: int) -> Iterator[Pairs]:
    """Expand a mapping whose values may be lists into every combination of single values, up to a limit of `most`."""
    axes = [value.each() if isinstance(value.content, list) else [value] for value in pairs.values()]
    count = math.prod(map(len, axes))
    if count > most:
        at.refuse(f"these lists make {count:,} combinations, over the limit of {most:,}. Split the sweep.")
    return (dict(zip(pairs, values, strict=True)) for values in itertools.product(*axes))


def take_patch(pairs: Pairs) -> str | None:
    """Remove the `patch` key from a mapping, and return its validated patch size, or None if the key is absent."""
    value = pairs.pop("patch", None)
    return validated(Scalars, {"patch": value}, value).patch if value else None


def _each_component(components: Value) -> Value:
    """Expand the lists among the settings under a key such as `defence`, into a list of single components."""
    expanded = []
    for written in components.each():
        if isinstance(written.content, dict):
            expanded += [
                Value(pairs, written.where) for pairs in combinations(written.content, written, MAX_EVALUATIONS)
            ]
        else:
            expanded.append(written)
    return Value(expanded, components.where)


def _evaluation_class(kind: Value) -> type[Evaluation]:
    defence = DEFENCES.get(kind.content)
    if defence and not defence.certifies and not EVALUATIONS.get(kind.content):
        kind.refuse(f"{defence.kind} certifies nothing, so attack it: {{kind: attack, defence: {defence.kind}}}.")
    with located(kind):
        return EVALUATIONS.find(kind.content)


def read_evaluations(values: Value, folder: Path) -> list[tuple[Evaluation, Value]]:
    """Read a sweep file's `evaluations:`, and return each evaluation with the entry that it came from.

    An entry whose settings are lists gives one evaluation for each combination of their values. Relative paths start
    from `folder`.
    """
    found = []
    for at in values.each():
        pairs = at.mapping("kind")
        kind = pairs.pop("kind", None) or pairs.pop("name", None)
        if kind is None:
            at.refuse(f"an evaluation needs a kind:. {suggest('', EVALUATIONS.all())}")
        cls = _evaluation_class(kind)
        default_lists = {
            key: Value([Value(level, at.where) for level in levels], at.where) for key, levels in cls.levels.items()
        }
        if issubclass(cls, WithDefence):
            pairs |= {key: _each_component(pairs[key]) for key in cls.held_components() if key in pairs}
        for combination in combinations(default_lists | pairs, at, MAX_EVALUATIONS):
            found.append((validated(cls, combination, at).in_folder(folder), at))
        if len(found) > MAX_EVALUATIONS:
            at.refuse(f"a sweep may have at most {MAX_EVALUATIONS:,} evaluations. Split it.")
    return found
