"""What a label that is stored beside an image means: one class, no class, or something that cannot be used."""

import math
import re
from collections.abc import Collection

from tasks.core.errors import InputError, some


def class_name(label: object, where: object) -> str | None:
    """The name of the class that a Parquet cell or a JSON value gives: '3' for 3, 3.0 and [3]. None if it is unset."""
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
    """Refuse classes such as 'ant|bee' that are really combinations of other classes."""
    known = {name.strip("[]'\" ").casefold() for name in classes}

    def parts(name: str, separators: str) -> list[str]:
        return [part.strip("[]'\" ").casefold() for part in re.split(separators, name) if part.strip()]

    listed = [name for name in classes if re.fullmatch(r"\[.+,.+\]", name)]
    listed += [name for name in classes if len(own := parts(name, "[|;]")) > 1 and known.intersection(own)]
    listed += [name for name in classes if len(own := parts(name, ",")) > 1 and known.issuperset(own)]
    # One such name, as 'orange juice' beside 'orange' and 'juice', may be a coincidence.
    spaced = [name for name in classes if len(own := parts(name, " ")) > 1 and known.issuperset(own)]
    if combined := dict.fromkeys(listed or (spaced if len(spaced) > 1 else [])):
        raise InputError(
            f"some images have several labels ({some(map(repr, combined), 3)}), and each combination would become a "
            "class. Give each image one class or, if these are the classes, list them all in class_order:."
        )
