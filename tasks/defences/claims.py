"""What a sweep has certified about a defence, in the form that a saved model states it.

The process that launches a run imports this module, so it must not import PyTorch.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Final, Literal

from tasks.core.values import DEFENCE_CODE, CodeRecord, DefenceSettings

Promise = Literal["right", "right or an alert"]
"""What a defence's certificate guarantees of its answer under any patch."""
RIGHT: Final = "right"
RIGHT_OR_ALERT: Final = "right or an alert"
DEFAULT_DEFENCE = "certify"
"""The kind of defence that is meant where none is named."""
BROKEN_CERTIFICATE = "AUDIT FAILED: certified image"
"""The opening words of the failure of an attack that has broken a certificate."""


class Preference(IntEnum):
    """The order in which `save-model` chooses among certified defences. The numbers are stored, so they must stay."""

    DOUBLE_MASKING = 0
    CASCADE = 1
    DETECTION = 2
    SMOOTHING = 3
    PLUG_IN = 4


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
    preference: int = Preference.DOUBLE_MASKING
    code: CodeRecord | None = None
    """For a plug-in defence: its code."""


def kind_of(defence: DefenceSettings) -> str:
    """Return the kind of defence that a saved model's settings belong to."""
    return str(defence.get("defence", DEFAULT_DEFENCE))


def own_settings(defence: DefenceSettings) -> dict[str, Any]:
    """Return the settings of the defence's own class, without the kind, patch and fill that are saved beside them."""
    return {key: value for key, value in defence.items() if key not in ("defence", "patch", "fill")}


def describe_rule(defence: DefenceSettings) -> str:
    """Name a defence and its settings, as in "the defence agree (side 3)". This needs none of its code."""
    settings = ", ".join(f"{key} {value}" for key, value in own_settings(defence).items())
    return f"the defence {kind_of(defence)} ({settings})" if settings else f"the defence {kind_of(defence)}"


def describe_threat(defence: DefenceSettings) -> str:
    """Describe the patches that a defence's settings guard against, as in "a 5 px patch"."""
    size = defence["patch"].replace("px", " px")
    count = defence.get("patches", 1)
    text = f"a {size} patch" if count == 1 else f"{count} patches of {size}"
    if defence.get("shape") == "any":
        text += " of any shape"
    return text


def describe_promise(defence: DefenceSettings, promise: Promise) -> str:
    """Describe what a defence's certificate guarantees, as in "certified against a 5 px patch".

    Reports compare defences only if this text is the same for them.
    """
    text = f"certified against {describe_threat(defence)}"
    if promise == RIGHT_OR_ALERT:
        text += " (correct label or alert)"
    return text


def best_first(claims: list[Claim]) -> list[Claim]:
    """Sort certified defences by how suitable they are to save with a model, the best first.

    In order of importance: the defence's `Preference`, fewer patches, a given shape before any shape, more masks,
    and float32 before half precision.
    """

    def rank(claim: Claim) -> tuple[int, ...]:
        defence = claim.defence
        masks = defence.get("masks")
        return (
            claim.preference,
            defence.get("patches", 1),
            defence.get("shape") == "any",
            -masks if isinstance(masks, int) else 0,
            claim.empirical,
        )

    return sorted(claims, key=rank)


def with_rule(config: dict[str, Any], defence: DefenceSettings, code: CodeRecord | None) -> dict[str, Any]:
    """Return a copy of a saved model's config.json that has this defence, and its `code` if it is a plug-in."""
    return config | {"defence": defence} | ({DEFENCE_CODE: code} if code else {})


def with_claim(config: dict[str, Any], claim: Claim | None) -> dict[str, Any]:
    """Return a copy of a saved model's config.json that states the defence and certified accuracy in `claim`.

    Without a claim, the copy keeps its defence and states no accuracy.
    """
    if claim is None:
        return config | {"certified_accuracy": None, "certificate": None}
    if claim.probe is not None:
        config = config | {"probe": claim.probe}
    config = with_rule(config, claim.defence, claim.code)
    return config | {"certified_accuracy": claim.accuracy, "certificate": claim.sentences}
