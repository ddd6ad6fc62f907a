"""Puts an evaluation's settings into words for its title, such as "certify/39px/6x6".

MLflow's metric keys are made from titles, so this wording must not change.
"""

from collections.abc import Iterable
from typing import Any

from tasks.core.settings import percent
from tasks.evaluations.declarations import TitlePart


def _setting_in_words(key: str, value: Any) -> str:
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
    """Put one setting into words for an evaluation's title: masks=6 becomes "6x6", and band=19 becomes "band 19"."""
    return TitlePart(key, _setting_in_words(key, value))


def joined(kind: str, parts: Iterable[TitlePart]) -> str:
    """Join an evaluation's kind and the parts that describe its settings into a title, with slashes between."""
    return "/".join([kind, *(part.text for part in parts)])


def parts_of_custom_title(kind: str, title: str) -> list[TitlePart]:
    """Split a title from a plug-in's own `title` method at its slashes, and return the parts after the kind.

    The first word of each part is taken as the name of the setting that the part describes.
    """
    rest = title.removeprefix(kind).lstrip("/ ")
    if not rest:
        return []
    return [TitlePart(text.partition(" ")[0], text) for text in rest.split("/")]
