"""Interpreting stored label values as class names, and refusing those that do not give an image exactly one class."""

import math
import re
from collections.abc import Callable, Collection

from tasks.core.errors import InputError, some


def class_name(label: object, where: object) -> str | None:
    """Return the class name for a label from Parquet or JSON: "3" for 3, 3.0 and [3]. A missing label or -1 gives None.

    Raises `InputError`, naming the file `where`, if the value cannot be a single class.
    """
    if isinstance(label, list):
        if len(label) > 1:
            raise InputError(f"{where} gives an image several labels ({some(label)}). Give each image one class.")
        return class_name(label[0], where) if label else None
    if isinstance(label, dict | bytes):
        raise InputError(f"{where} has labels that are neither names nor numbers. Give each image one class.")
    if label is None or (isinstance(label, float) and math.isnan(label)):
        return None
    if isinstance(label, float) and not label.is_integer():
        raise InputError(f"{where} has the label {label}, which is no class. Give class names or whole numbers.")
    name = re.sub(r"^(-?\d+)\.0+$", r"\1", str(label))
    return None if name == "-1" else name


def refuse_several_labels(classes: Collection[str]) -> None:
    """Raise `InputError` if some class names, such as "ant|bee", are really combinations of other classes."""
    known = {_bare(name) for name in classes}

    def combining(separators: str, are_known: Callable[[list[str]], object]) -> list[str]:
        """Return the class names that seem to be lists of several labels.

        Each name is split at the regular expression `separators`. It counts as a list if that gives several parts, and
        `are_known(parts)` is true.
        """
        parts = {name: [_bare(part) for part in re.split(separators, name) if part.strip()] for name in classes}
        return [name for name in classes if len(parts[name]) > 1 and are_known(parts[name])]

    combined = [name for name in classes if re.fullmatch(r"\[.+,.+\]", name)]
    combined += combining("[|;]", known.intersection)
    combined += combining(",", known.issuperset)
    # A single name with spaces, such as "orange juice" beside "orange" and "juice", may be a coincidence.
    spaced = combining(" ", known.issuperset)
    if not combined and len(spaced) > 1:
        combined = spaced
    if combined:
        examples = some(map(repr, dict.fromkeys(combined)), 3)
        raise InputError(
            f"some images have several labels ({examples}), and each combination would become a "
            "class. Give each image one class or, if these are the classes, list them all in class_order:."
        )


def _bare(name: str) -> str:
    return name.strip("[]'\" ").casefold()
