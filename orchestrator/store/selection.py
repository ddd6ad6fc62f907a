"""Selectors, by which users choose cells and steps: words joined with commas, as in `greedy,lr=1e-3,seed=1`.

A cell or step matches a selector if it has every one of the words.
"""

import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation

from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import ARGS_PREFIX, CellRecord, EvaluationRecord, SweepMap
from tasks.core.errors import InputError, some, suggest
from tasks.core.settings import spelling
from tasks.core.values import setting_word

SHORTEST_ID = 8  # a shorter word is never taken for the beginning of a step id


def _selector_words(selector: str) -> set[str]:
    return {word.strip() for word in selector.split(",") if word.strip()}


def _normalised(word: str) -> Hashable:
    """Normalise a word that selects cells, so that lr=1e-3 equals lr=0.001, and Greedy equals greedy."""
    key, _, value = word.partition("=")
    with suppress(InvalidOperation):
        number = Decimal(value)
        if number.is_finite():
            return spelling(key), number
    return spelling(word)


def _all_match(asked: Iterable[str], words: Iterable[str]) -> bool:
    return set(map(_normalised, asked)) <= set(map(_normalised, words))


def _cell_words(cell: CellRecord) -> set[str]:
    """Return the words that select a cell: its whole label, its names, and its settings as `key=value`."""
    names = {cell.names["dataset"], cell.names["model"], cell.names["strategy"], f"seed={cell.names['seed']}"}
    labelled_settings = {word for word in cell.label.split() if "=" in word}
    settings = {setting_word(key, value) for key, value in (cell.args | cell.settings).items()}
    return {cell.label, *names, *labelled_settings, *settings}


def select_cell(states: list[CellState], selector: str) -> CellState:
    """Return the one cell that a selector such as `greedy,seed=1` matches, or raise `InputError`.

    Differences in spelling, such as upper and lower case, are ignored only if no cell matches exactly. Tuning
    candidates are considered only if no other cell matches.
    """
    asked = _selector_words(selector)
    cells = [
        (state, {*_cell_words(state.record), *state.record.label.split(), str(state.record.names["seed"])})
        for state in states
    ]
    matches = [state for state, words in cells if asked <= words]
    if not matches:
        matches = [state for state, words in cells if _all_match(asked, words)]
    matches = [state for state in matches if not state.record.candidate] or matches
    if len(matches) != 1:
        labels = some((f"'{state.record.label}'" for state in matches or states), 8)
        raise InputError(
            f"'{selector}' fits {len(matches)} cells. Choose one by words of its label, joined by commas: {labels}."
        )
    return matches[0]


def _axis_of(word: str, cells: list[CellRecord]) -> str:
    """Return what a selector's word chooses by: a setting's name, or "dataset", "model" or "strategy"."""
    if "=" in word:
        return spelling(word.partition("=")[0].removeprefix(ARGS_PREFIX))
    for axis in ("strategy", "model", "dataset"):
        names = {str(cell.names.get(axis)) for cell in cells}
        if any(_all_match([word], [name, *name.split()]) for name in names):
            return axis
    return "label"


def select_cells(cells: list[CellRecord], selector: str, option: str) -> list[CellRecord]:
    """Return the cells that a selector matches, or raise `InputError` about the command's `option` if there are none.

    Words of one sort are alternatives, so `digits,greedy,rand` selects both strategies on digits. A word
    that is no whole name may be one word of a longer name.
    """
    words = [_cell_words(cell) for cell in cells]
    known = set().union(*words)
    by_axis: dict[str, set[int]] = {}
    for word in sorted(_selector_words(selector)):
        matches = [word in own if word in known else _all_match([word], own) for own in words]
        if not any(matches):
            matches = [_all_match([word], cell.label.split()) for cell in cells]
        if not any(matches):
            names = known - {cell.label for cell in cells}
            raise InputError(f"{option}: no cell has '{word}'. {suggest(word, names)}")
        by_axis.setdefault(_axis_of(word, cells), set()).update(row for row, match in enumerate(matches) if match)
    chosen = set.intersection(*by_axis.values()) if by_axis else set()
    if not chosen:
        labels = some((f"'{cell.label}'" for cell in cells), 8)
        raise InputError(f"{option} '{selector}' fits no cell. Use words from the cells' labels: {labels}.")
    return [cells[row] for row in sorted(chosen)]


def _evaluation_words(step: EvaluationRecord) -> set[str]:
    return {*step.shown.split("/"), *(f"{key}={value}" for key, value in step.columns.items())}


def select_certification(steps: list[EvaluationRecord], selector: str) -> EvaluationRecord:
    """Return the one of a cell's finished certifications that a selector matches, or raise `InputError`.

    The selector is a whole title, or else parts of one: `detect,rule hicert` or `detect,threshold=0.8`.
    """
    matches = [step for step in steps if step.title == selector]
    if not matches:
        asked = _selector_words(selector.replace("/", ","))
        matches = [step for step in steps if _all_match(asked, _evaluation_words(step))]
        matches = matches or [step for step in steps if _all_match(asked, re.split("[/ ]", step.shown))]
        matches = [step for step in matches if not step.dataset] or matches
    if len(matches) != 1:
        titles = some((step.title for step in matches or steps), 12)
        remedy = f"Choose from: {titles}." if steps else "Run the sweep first."
        raise InputError(f"'{selector}' fits {len(matches)} of the cell's finished certificates. {remedy}")
    return matches[0]


def _redoable_steps(cell: CellRecord) -> list[tuple[str, set[str], list[str]]]:
    """List the things that `--redo` can select in a cell: its training and each of its evaluations.

    Each item is a tuple of its id, the selector words that match it, and the ids to discard if it is selected.
    """
    shared = {"all", *_cell_words(cell)}
    steps = []
    if cell.training:
        whole_cell = [step for step in (cell.training, cell.unmasked, *cell.step_ids) if step]
        steps.append((cell.training, shared | {"training"}, whole_cell))
    for evaluation in cell.evaluations:
        if evaluation.id:
            steps.append((evaluation.id, shared | {evaluation.kind, evaluation.title}, [evaluation.id]))
    return steps


def steps_to_redo(sweep: SweepMap, selector: str) -> set[str]:
    """Return the ids of the trainings and evaluations that `--redo SELECTOR` discards.

    One is selected if every word of the selector matches it. A word can be a name or setting of its cell, its kind, its
    title, the beginning of its id, or `all`. Names must match in full: `rand` does not match `rand long`. Selecting a
    training also selects the evaluations of that cell.
    """
    asked = _selector_words(selector)
    chosen: set[str] = set()
    known_words: set[str] = set()
    for cell in sweep.cells:
        for step, words, redone in _redoable_steps(cell):
            known_words |= words
            id_prefixes = {word for word in asked if len(word) >= SHORTEST_ID and step.startswith(word.lower())}
            if asked and _all_match(asked - id_prefixes, words):
                chosen.update(redone)
    if not chosen:
        raise InputError(f"--redo {selector} matches no step. {suggest(selector, known_words)}")
    return chosen
