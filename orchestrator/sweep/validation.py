"""Turns a sweep file's values into validated settings, and reports each error at its file and line."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import ValidationError

from orchestrator.sweep.values import Value
from tasks.core.errors import InputError, suggest
from tasks.core.settings import Count, Patch, Settings

MAX_CELLS = 100_000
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
