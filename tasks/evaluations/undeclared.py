"""What titles and columns stand for where nothing is declared: in an older release's map, or by a plug-in."""

from tasks.core.settings import pixels
from tasks.core.values import Columns
from tasks.evaluations.declarations import CertifiedDefence, TitlePart


def _is_defence(columns: Columns) -> bool:
    sizes = (columns.get(key) for key in ("masks", "patch_h", "patch_w"))
    return all(isinstance(size, int) for size in sizes) and columns.get("fill") in ("mean", "black")


def parts_of(title: str, columns: Columns) -> list[TitlePart]:
    """A defence's title began with its patch and its masks. A drop was a bare percentage."""
    parts, leading = [], ["patch", "masks"] if _is_defence(columns) else []
    for text in title.split("/")[1:]:
        setting = leading.pop(0) if leading else "drop" if text.endswith("%") else text.partition(" ")[0]
        parts.append(TitlePart(setting, text))
    return parts


def defence_of(columns: Columns) -> CertifiedDefence | None:
    if not _is_defence(columns):
        return None
    patch = pixels((columns["patch_h"], columns["patch_w"]))
    settings = {"patch": patch, "masks": columns["masks"], "fill": columns["fill"]}
    return CertifiedDefence(settings, "certified_accuracy", f"right under a {patch} patch")
