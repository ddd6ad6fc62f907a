"""What a sweep has certified about a defence, in the form that a saved model states it.

The process that launches a run imports this module, so it must not import PyTorch.
"""

from dataclasses import dataclass
from typing import Any

from tasks.core.values import DefenceSettings

_PREFERRED_DEFENCES = ("certify", "detect", "smooth")


@dataclass(frozen=True)
class Claim:
    """The certified accuracy that a sweep measured for one model behind one defence, with its conditions."""

    defence: DefenceSettings
    accuracy: float
    sentences: list[str]
    """A sentence that states the accuracy, and then one for each condition under which it holds."""
    empirical: bool = False
    """Whether it was measured in half precision, and so is no proof for the saved float32 model."""
    probe: list[float] | None = None
    """For a model made by the user's own code: the logits that it gave a fixed image when it was certified."""


def describe_threat(defence: DefenceSettings) -> str:
    """Describe the patches that a defence's settings guard against, as in "a 5 px patch"."""
    size = defence["patch"].replace("px", " px")
    count = defence.get("patches", 1)
    text = f"a {size} patch" if count == 1 else f"{count} patches of {size}"
    if defence.get("shape") == "any":
        text += " of any shape"
    return text


def describe_promise(defence: DefenceSettings) -> str:
    """Describe what a defence's certificate guarantees, as in "certified against a 5 px patch".

    Reports compare defences only if this text is the same for them.
    """
    text = f"certified against {describe_threat(defence)}"
    if defence.get("defence") == "detect":
        text += " (correct label or alert)"
    return text


def best_first(claims: list[Claim]) -> list[Claim]:
    """Sort certified defences by how suitable they are to save with a model, the best first.

    In order of importance: double masking before other defences, fewer patches, a given shape before any shape, more
    masks, and float32 before half precision.
    """

    def rank(claim: Claim) -> tuple[int, ...]:
        defence = claim.defence
        return (
            _PREFERRED_DEFENCES.index(defence.get("defence", "certify")),
            defence.get("patches", 1),
            defence.get("shape") == "any",
            -defence.get("masks", 0),
            claim.empirical,
        )

    return sorted(claims, key=rank)


def with_claim(config: dict[str, Any], claim: Claim | None) -> dict[str, Any]:
    """Return a copy of a saved model's config.json that states the defence and certified accuracy in `claim`.

    Without a claim, the copy keeps its defence and states no accuracy.
    """
    if claim is None:
        return config | {"certified_accuracy": None, "certificate": None}
    if claim.probe is not None:
        config = config | {"probe": claim.probe}
    return config | {"defence": claim.defence, "certified_accuracy": claim.accuracy, "certificate": claim.sentences}
