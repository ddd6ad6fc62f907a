"""Which of a cell's certified defences goes with its weights. It imports no PyTorch, which a launcher never does."""

from tasks.core.values import DefenceSettings

_ORDER = ("certify", "detect", "smooth")


def preference(defence: DefenceSettings) -> tuple[int, ...]:
    """The lowest is taken: double masking first, one patch before more, and then the finest masks."""
    kind = _ORDER.index(defence.get("defence", "certify"))
    return kind, defence.get("patches", 1), defence.get("shape") == "any", -defence.get("masks", 0)
