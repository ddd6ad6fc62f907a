"""Reads the entries of a sweep file's `evaluations:`."""

from pathlib import Path
from typing import NamedTuple

from orchestrator.sweep.entries import Entry, read_dataset
from orchestrator.sweep.validation import combinations, located, validated
from orchestrator.sweep.values import Value
from tasks.core.errors import suggest
from tasks.core.registry import DEFENCES, EVALUATIONS
from tasks.data.dataset import Dataset
from tasks.evaluations.base import Evaluation
from tasks.evaluations.defence_settings import WithDefence

MAX_EVALUATIONS = 2_000


class WrittenEvaluation(NamedTuple):
    """An evaluation as the sweep file asks for it, with one value for each setting."""

    evaluation: Evaluation
    at: Value
    """The entry that it came from, which locates error messages."""
    dataset: Entry[Dataset] | None = None
    """The dataset to evaluate on, if it is not the cell's own."""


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


def _other_dataset(at: Value, folder: Path, known: dict[str, Entry[Dataset]]) -> Entry[Dataset]:
    """Read an evaluation's `dataset`. `known` holds those of earlier evaluations, which a bare name can refer to."""
    if isinstance(at.content, str) and at.content in known:
        return known[at.content]
    entry = read_dataset(at, folder)
    for key in {"train", "patch", "preprocess"} & at.mapping("name").keys():
        at.content[key].refuse(f"an evaluation's dataset takes no {key}:, since the model keeps its own. Remove it.")
    first = known.setdefault(entry.name, entry)
    if first.settings != entry.settings:
        at.refuse(
            f"another dataset is already called '{entry.name}', at {first.at.where}. Give this one another name:."
        )
    return first


def read_evaluations(values: Value, folder: Path) -> list[WrittenEvaluation]:
    """Read a sweep file's `evaluations:`. An entry with lists gives an evaluation for each combination of their values.

    Relative paths start from `folder`.
    """
    found = []
    other_datasets: dict[str, Entry[Dataset]] = {}
    for at in values.each():
        pairs = at.mapping("kind")
        kind = pairs.pop("kind", None) or pairs.pop("name", None)
        if kind is None:
            at.refuse(f"an evaluation needs a kind:. {suggest('', EVALUATIONS.all())}")
        cls = _evaluation_class(kind)
        datasets = [
            None if value.content is None else _other_dataset(value, folder, other_datasets)
            for value in (pairs.pop("dataset").each() if "dataset" in pairs else [Value(None, at.where)])
        ]
        default_lists = {
            key: Value([Value(level, at.where) for level in levels], at.where) for key, levels in cls.levels.items()
        }
        if issubclass(cls, WithDefence):
            pairs |= {key: _each_component(pairs[key]) for key in cls.held_components() if key in pairs}
        for combination in combinations(default_lists | pairs, at, MAX_EVALUATIONS):
            evaluation = validated(cls, combination, at, ("dataset",)).in_folder(folder)
            found += [WrittenEvaluation(evaluation, at, dataset) for dataset in datasets]
            if len(found) > MAX_EVALUATIONS:
                at.refuse(f"a sweep may have at most {MAX_EVALUATIONS:,} evaluations. Split it.")
    return found
