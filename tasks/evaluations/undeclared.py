"""What titles and columns stand for where nothing is declared: in an older release's map, or in a plug-in's title."""

from tasks.core.settings import pixels
from tasks.core.values import Columns, Identity
from tasks.defences.claims import describe_promise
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


def can_certify(kind: str, identity: Identity | None) -> bool:
    """Whether a step, with the identity in its manifest if it has finished, is one of our own certificates.

    Older maps took any plug-in with `masks`, `patch` and `fill` for double masking, whatever it measured.
    """
    return kind in ("certify", "attack", "detect", "smooth") and "plugin" not in (identity or {})


def defence_of(columns: Columns) -> CertifiedDefence | None:
    """The defence of a step in a map from before there was any other than double masking."""
    if not _is_defence(columns):
        return None
    patch = pixels((columns["patch_h"], columns["patch_w"]))
    settings = {"patch": patch, "masks": columns["masks"], "fill": columns["fill"]}
    return CertifiedDefence(settings, "certified_accuracy", describe_promise(settings))
