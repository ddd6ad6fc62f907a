"""Reads and validates the entries of a sweep file's `datasets:`, `models:` and `strategies:` lists."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from orchestrator.store.steps import Store
from orchestrator.sweep.parents import Parent, read_parent
from orchestrator.sweep.recipe_space import RecipeSpace
from orchestrator.sweep.validation import Pairs, located, take_patch, validated
from orchestrator.sweep.values import Value
from tasks.core.errors import suggest
from tasks.core.registry import DATASETS, STRATEGIES
from tasks.core.settings import Settings, spelling
from tasks.data.dataset import Dataset
from tasks.data.preprocess import Preprocess
from tasks.models.model import Model
from tasks.training.base import Strategy

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True, eq=False)
class Entry(Generic[S]):
    """One dataset, model or strategy listed in a sweep file, with any sweep-wide settings that it overrides."""

    name: str
    settings: S
    at: Value
    """The entry as written, which locates error messages."""
    train: Pairs = field(default_factory=dict)
    patch: str | None = None
    preprocess: dict[str, Any] = field(default_factory=dict)
    parent: Parent | None = None
    """For a model, the earlier training whose weights it starts from."""


def _take_name(pairs: Pairs, at: Value, fallback: str) -> str:
    """Remove the `name` key from a sweep file's dataset, model or strategy, and return its value.

    If the entry has no `name`, return the value of the key that `fallback` names.
    """
    value = pairs.pop("name", None) or pairs.get(fallback)
    if value is None:
        at.refuse("this entry needs a name:.")
    name = value.content.strip() if isinstance(value.content, str) else ""
    if not name or not name.isprintable():
        value.refuse("a name must be one line of text.")
    return name


def take_train(pairs: Pairs) -> Pairs:
    """Remove the `train` key from a mapping, check the training settings under it, and return them."""
    if "train" not in pairs:
        return {}
    value = pairs.pop("train")
    RecipeSpace(value.mapping(), value)  # checks the settings, so that a typo is found even if it is overridden
    return value.mapping()


def take_preprocess(pairs: Pairs) -> dict[str, Any]:
    """Remove the `preprocess` key from a mapping, and return the validated settings that were written under it."""
    if "preprocess" not in pairs:
        return {}
    value = pairs.pop("preprocess")
    valid = validated(Preprocess, value.mapping(), value)
    return {key: getattr(valid, key) for key in valid.model_fields_set}


def _take_overrides(pairs: Pairs) -> dict[str, Any]:
    return {"preprocess": take_preprocess(pairs), "train": take_train(pairs), "patch": take_patch(pairs)}


def _respelled(name: str, kind: str) -> str:
    """Return the standard spelling of a name such as CIFAR-10, or the name unchanged if it is the user's own."""
    return kind if spelling(name) == spelling(kind) else name


def read_dataset(at: Value, base: Path) -> Entry[Dataset]:
    """Validate one entry of a sweep file's `datasets:`, and return its name and settings as an `Entry`.

    Relative paths in it are taken to start from the folder `base`.
    """
    pairs = at.mapping("name")
    name = _take_name(pairs, at, "kind")
    overrides = _take_overrides(pairs)
    kind = pairs.pop("kind", None)
    if kind:
        with located(kind):
            cls = DATASETS.find(kind.content)
    else:
        cls = DATASETS.get(name) or Dataset
    for key in set(cls.paths) & pairs.keys():
        pairs[key] = Value(str(base / pairs[key].path()), pairs[key].where)
    settings = validated(cls, pairs, at, ("name", "kind", "train", "patch", "preprocess"))
    if cls is Dataset and "path" not in pairs:
        suggestion = suggest(name, DATASETS.all().keys() - {cls.kind})
        at.refuse(f"unknown dataset '{name}'. {suggestion} For your own images, add path:.")
    return Entry(_respelled(name, cls.kind), settings, at, **overrides)


def read_model(at: Value, sweep: str, store: Store | None) -> Entry[Model]:
    """Read one entry of a sweep file's `models:`, looking in the store for any earlier training that it starts from."""
    pairs = at.mapping("name")
    name = _take_name(pairs, at, "arch")
    overrides = _take_overrides(pairs)
    parent = None
    if "weights" in pairs and isinstance(pairs["weights"].content, dict):
        parent = read_parent(pairs.pop("weights"), sweep, store)
    pairs.setdefault("arch", Value(parent.config["architecture"] if parent else name, at.where))
    for key in {"arch", "weights"} & pairs.keys():
        pairs[key] = Value(pairs[key].path(), pairs[key].where)
    settings = validated(Model, pairs, at, ("name", "train", "patch", "preprocess"))
    return Entry(name, settings, at, **overrides, parent=parent)


def read_strategy(at: Value) -> Entry[Strategy]:
    """Read one entry of a sweep file's `strategies:`."""
    pairs = at.mapping("name")
    name = _take_name(pairs, at, "kind")
    train = take_train(pairs)
    kind = pairs.pop("kind", Value(name, at.where))
    with located(kind):
        cls = STRATEGIES.find(kind.content)
    settings = validated(cls, pairs, at, ("name", "kind", "train"))
    return Entry(_respelled(name, cls.kind), settings, at, train)


def read_entries(values: Value, read: Callable[[Value], Entry[S]]) -> list[Entry[S]]:
    """Read a sweep file's list of datasets, models or strategies with `read`, refusing any name that is repeated."""
    entries: dict[str, Entry[S]] = {}
    for value in values.each():
        entry = read(value)
        if entry.name in entries:
            value.refuse(f"'{entry.name}' is listed twice. Remove one, or give it another name:.")
        entries[entry.name] = entry
    return list(entries.values())
