"""Reads and validates the entries of a sweep file's `datasets:`, `models:` and `strategies:` lists."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from orchestrator.store.steps import Store
from orchestrator.sweep.parents import Parent, read_parents
from orchestrator.sweep.setting_space import SettingSpace, grid_of
from orchestrator.sweep.train_section import take_train
from orchestrator.sweep.validation import MAX_MODELS, Pairs, combinations, located, take_patch, validated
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
    seed: int | None = None
    """For a model that stands for one seed of an earlier sweep, that seed, which is the only one that it runs with."""
    group: str = ""
    """For a model, the name that the sweep file gives it, which may stand for many models of an earlier sweep."""
    variants: "tuple[Entry[S], ...]" = ()
    """For a model with `{grid: [...]}` among its `args`, an entry for each combination of those values."""
    grid_args: dict[str, Any] = field(default_factory=dict)
    """The values that those arguments have in this entry's settings."""
    space: SettingSpace | None = None
    """For a strategy, its settings with their lists and ranges."""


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


def _with_variants(model: Entry[Model], pairs: Pairs) -> Entry[Model]:
    """Expand each `{grid: [...]}` among a model's `args`. The result has the settings of the first combination."""
    args = pairs["args"].mapping() if "args" in pairs else {}
    grids = {key: Value(grid_of(value), value.where) for key, value in args.items() if grid_of(value)}
    if not grids:
        return model
    variants = []
    for chosen in combinations(grids, pairs["args"], MAX_MODELS):
        values = {key: value.plain() for key, value in chosen.items()}
        settings = model.settings.model_copy(update={"args": model.settings.args | values})
        variants.append(replace(model, settings=settings, grid_args=values))
    return replace(variants[0], variants=tuple(variants))


def read_models(
    at: Value, sweep: str, datasets: Collection[str], store: Store | None, inherits_seeds: bool
) -> list[Entry[Model]]:
    """Read one entry of a sweep file's `models:`, looking in the store for any earlier trainings that it starts from.

    `weights: {sweep: ...}` can stand for many models. With `inherits_seeds`, those that differ only in their seed
    share a name, and each keeps its seed. `sweep` and `datasets` are the names of this sweep and of its datasets.
    """
    pairs = at.mapping("name")
    name = _take_name(pairs, at, "arch")
    overrides = _take_overrides(pairs)
    parents: list[Parent] = []
    if "weights" in pairs and isinstance(pairs["weights"].content, dict):
        parents = read_parents(pairs.pop("weights"), sweep, datasets, store)
    for key in {"arch", "weights"} & pairs.keys():
        pairs[key] = Value(pairs[key].path(), pairs[key].where)

    def entry(own_name: str, parent: Parent | None, seed: int | None = None) -> Entry[Model]:
        arch = Value(parent.config["architecture"] if parent else Value(name, at.where).path(), at.where)
        settings = validated(Model, {"arch": arch} | pairs, at, ("name", "train", "patch", "preprocess"))
        model = Entry(own_name, settings, at, **overrides, parent=parent, seed=seed, group=name)
        return _with_variants(model, pairs)

    if len(parents) < 2:
        return [entry(name, parents[0] if parents else None)]
    if inherits_seeds:
        return [entry(" ".join([name, *parent.words]), parent, parent.names["seed"]) for parent in parents]
    seeds = {parent.names["seed"] for parent in parents}
    seed_words = {seed: [f"seed-{seed}"] if len(seeds) > 1 else [] for seed in seeds}
    return [entry(" ".join([name, *parent.words, *seed_words[parent.names["seed"]]]), parent) for parent in parents]


def read_strategy(at: Value) -> Entry[Strategy]:
    """Read one entry of a sweep file's `strategies:`. Its `settings` take the first value of any list or range."""
    pairs = at.mapping("name")
    name = _take_name(pairs, at, "kind")
    train = take_train(pairs)
    kind = pairs.pop("kind", Value(name, at.where))
    with located(kind):
        cls = STRATEGIES.find(kind.content)
    space = SettingSpace(cls, pairs, at, ("name", "kind", "train"))
    return Entry(_respelled(name, cls.kind), space.settings(next(space.corners())), at, train, space=space)


def with_distinct_names(entries: Iterable[Entry[S]]) -> list[Entry[S]]:
    """Return a sweep file's datasets, models or strategies as a list, refusing any name that is repeated."""
    found = list(entries)
    written_at: dict[str, Value] = {}
    for entry in found:
        if written_at.setdefault(entry.name, entry.at) is not entry.at:
            entry.at.refuse(f"'{entry.name}' is listed twice. Remove one, or give it another name:.")
    return found
