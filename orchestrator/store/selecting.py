"""Choosing cells and steps by words joined with commas, all of which must fit: `greedy,lr=1e-3,seed=1`."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation

from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import CellRecord, EvaluationRecord, SweepMap
from tasks.core.errors import InputError, some, suggest
from tasks.core.settings import spelling

SHORTEST_ID = 8


def _asked(selector: str) -> set[str]:
    return {word.strip() for word in selector.split(",") if word.strip()}


def _meaning(word: str) -> Hashable:
    """The same however the word is spelled: lr=1e-3 is lr=0.001, and Greedy-3x3 is greedy_3x3."""
    key, _, value = word.partition("=")
    with suppress(InvalidOperation):
        if (number := Decimal(value)).is_finite():
            return spelling(key), number
    return spelling(word)


def _fit(asked: Iterable[str], words: Iterable[str]) -> bool:
    return set(map(_meaning, asked)) <= set(map(_meaning, words))


def _words_of(cell: CellRecord) -> set[str]:
    names = {cell.names["dataset"], cell.names["model"], cell.names["strategy"], f"seed={cell.names['seed']}"}
    settings = {word for word in cell.label.split() if "=" in word} | {f"{k}={v}" for k, v in cell.train.items()}
    return {cell.label, *names, *settings}


def one_cell(states: list[CellState], selector: str) -> CellState:
    """Words as they are written come first, since two names may differ in nothing but their spelling."""
    asked = _asked(selector)
    cells = [(s, {*_words_of(s.record), *s.record.label.split(), str(s.record.names["seed"])}) for s in states]
    hits = [state for state, words in cells if asked <= words] or [
        state for state, words in cells if _fit(asked, words)
    ]
    hits = [state for state in hits if not state.record.candidate] or hits  # a search's winner, before its candidates
    if len(hits) != 1:
        labels = some((f"'{state.record.label}'" for state in hits or states), 8)
        raise InputError(
            f"'{selector}' fits {len(hits)} cells. Choose one by words of its label, joined by commas: {labels}."
        )
    return hits[0]


def one_evaluation(steps: list[EvaluationRecord], selector: str) -> EvaluationRecord:
    """By a whole title, or else by its parts: `detect,rule hicert`, or `detect,threshold=0.8`."""

    def words(step: EvaluationRecord) -> set[str]:
        return {*step.shown.split("/"), *(f"{key}={value}" for key, value in step.columns.items())}

    asked = _asked(selector.replace("/", ","))
    hits = [step for step in steps if step.title == selector] or [step for step in steps if _fit(asked, words(step))]
    if len(hits) != 1:
        known = f"Choose from: {some((step.title for step in hits or steps), 12)}." if steps else "Run the sweep first."
        raise InputError(f"'{selector}' fits {len(hits)} of the cell's finished certificates. {known}")
    return hits[0]


def steps_to_redo(sweep: SweepMap, selector: str) -> set[str]:
    """A step's words are its cell's, all, its kind, its title and its id. A training takes its evaluations along.

    This discards results, so a name counts only as a whole: `rand` does not redo a strategy named `rand long`.
    """
    asked, chosen, known = _asked(selector), set[str](), set[str]()
    for cell in sweep.cells:
        whole = [step for step in (cell.training, cell.unmasked, *cell.step_ids) if step]
        steps = [(cell.training, {"training"}, whole)] if cell.training else []
        steps += [(step.id, {step.kind, step.title}, [step.id]) for step in cell.evaluations if step.id]
        shared = {"all", *_words_of(cell)}
        for step, own, redone in steps:
            known |= shared | own
            not_its_id = [word for word in asked if len(word) < SHORTEST_ID or not step.startswith(word.lower())]
            if asked and _fit(not_its_id, shared | own):
                chosen.update(redone)
    if not chosen:
        raise InputError(f"--redo {selector} matches no step. {suggest(selector, known)}")
    return chosen
