"""What a sweep found of a defence, as a saved model states it. This imports no PyTorch, which a launcher never does."""

from dataclasses import dataclass
from typing import Any

from tasks.core.values import DefenceSettings

_ORDER = ("certify", "detect", "smooth")


@dataclass(frozen=True)
class Claim:
    """A finished certification of one defence with a cell's weights."""

    defence: DefenceSettings
    accuracy: float
    sentences: list[str]
    """The number in words, and then each condition that it holds under."""
    empirical: bool = False
    """It was measured in half precision."""
    probe: list[float] | None = None
    """For a user's own code: the logits that the certified model gave a fixed image."""


def best_first(claims: list[Claim]) -> list[Claim]:
    """Double masking first, one patch before more, then the finest masks, and float32 before half precision."""

    def rank(claim: Claim) -> tuple[int, ...]:
        defence = claim.defence
        kind, any_shape = _ORDER.index(defence.get("defence", "certify")), defence.get("shape") == "any"
        return kind, defence.get("patches", 1), any_shape, -defence.get("masks", 0), claim.empirical

    return sorted(claims, key=rank)


def with_claim(config: dict[str, Any], claim: Claim | None) -> dict[str, Any]:
    """A saved model's config.json with this defence and its number, or with its own defence and no number."""
    if claim is None:
        return config | {"certified_accuracy": None, "certificate": None}
    if claim.probe is not None:
        config = config | {"probe": claim.probe}
    return config | {"defence": claim.defence, "certified_accuracy": claim.accuracy, "certificate": claim.sentences}
