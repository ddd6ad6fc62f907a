"""The `target` setting of the attacks: finds the class that it names, or chooses one for each image."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, WithJsonSchema

from tasks.core.errors import InputError, suggest
from tasks.core.settings import spelling
from tasks.data.classes import synset_words
from tasks.models.setup import ModelSetup

RANDOM = "random"
LEAST_LIKELY = "least_likely"


def _target(value: Any) -> str:
    """Parse a target, and return it as text: a rule in its standard spelling, or a class's name or number."""
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{value!r} is not a target. Write {RANDOM}, {LEAST_LIKELY}, or a class's name or number.")
    return {spelling(rule): rule for rule in (RANDOM, LEAST_LIKELY)}.get(spelling(value), str(value).strip())


Target = Annotated[str, BeforeValidator(_target), WithJsonSchema({"type": ["string", "integer"]})]
"""The class that an attack aims at: "random", "least_likely", or a class's name or number."""


def _names_of_outputs(setup: ModelSetup) -> dict[int, list[str]]:
    """Return the names by which each of the model's outputs is known, the most readable first."""
    names = setup.output_names()
    words = synset_words(list(names.values()))
    found = {output: [words[name], name] if name in words else [name] for output, name in names.items()}
    for listed in found.values():
        listed += [name.strip() for name in listed[0].split(",") if name.strip() != listed[0]]
    return found


def find_class(target: str, setup: ModelSetup) -> tuple[int, str]:
    """Return the model's output for a class's name or number, and the one way in which results write that class.

    A number is the class of that name if there is one, and otherwise the index of an output.
    """
    names = _names_of_outputs(setup)

    def outputs_called(text: str) -> list[int]:
        exact = [output for output, known in names.items() if text in known]
        return exact or [output for output, known in names.items() if spelling(text) in map(spelling, known)]

    matches = outputs_called(target) if not target.startswith("-") else []
    if not matches and target.isdecimal() and int(target) < setup.outputs:
        matches = [int(target)]
    if len(matches) > 1:
        raise InputError(f"the target '{target}' fits the outputs {', '.join(map(str, matches))}. Give one number.")
    if not matches:
        hint = suggest(target, {known[0] for known in names.values()})
        raise InputError(
            f"the model has no class '{target}'. {hint} A target may also be {RANDOM}, {LEAST_LIKELY}, or an output "
            f"from 0 to {setup.outputs - 1}."
        )
    (output,) = matches
    name = names.get(output, [target])[0]
    is_clear = outputs_called(name) == [output] and _target(name) not in (RANDOM, LEAST_LIKELY)
    return output, name if is_clear else target


def random_wrong_classes(labels: np.ndarray, classes: int, rngs: Sequence[np.random.Generator]) -> np.ndarray:
    """Draw a class for each image from its own generator, evenly among all but its true label."""
    return np.asarray((labels + [rng.integers(1, classes) for rng in rngs]) % classes)


def least_likely_classes(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the wrong class with the lowest of each image's logits [N, classes]."""
    is_true = np.arange(logits.shape[1]) == labels[:, None]
    return np.asarray(np.where(is_true, np.inf, logits).argmin(axis=1))
