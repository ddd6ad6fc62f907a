"""An evaluation's settings in words. MLflow's metric keys are made of titles, so their wording cannot change."""

from collections.abc import Iterable
from typing import Any

from tasks.core.settings import percent
from tasks.evaluations.declarations import TitlePart


def _words(key: str, value: Any) -> str:
    if value is None:
        return f"{key} none"
    if key in ("drop", "mass"):
        return percent(value)
    if key == "masks":
        return value if isinstance(value, str) else f"{value}x{value}"
    if key in ("patch", "grid", "region", "corner", "under", "precision"):
        return value
    return key if value is True else f"{key} {value}".replace("/", ":")


def title_part(key: str, value: Any) -> TitlePart:
    return TitlePart(key, _words(key, value))


def joined(kind: str, parts: Iterable[TitlePart]) -> str:
    return "/".join([kind, *(part.text for part in parts)])
