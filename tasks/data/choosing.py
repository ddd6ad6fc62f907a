"""From a data set's source to the images of one role, with their labels, fingerprint and notes."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.data.classes import reordered
from tasks.data.copies import HASH_COLUMNS
from tasks.data.dataset import Dataset
from tasks.data.excluding import Exclusion
from tasks.data.label_values import refuse_several_labels
from tasks.data.listing import composed
from tasks.data.pixel_checks import check_pixels, notes_on_pixels, rules_that_apply
from tasks.data.source import CorruptImage, Index, Source
from tasks.data.subsets import limited, take
from tasks.data.traits import TRAITS, hashes_alone, traits_of

TINY_SIDE = 32


@dataclass(frozen=True)
class Selection:
    """The images of one role.

    `index` has the columns `image` and `label`, those of `HASH_COLUMNS`, and for files their `digest`.
    """

    split: str
    fingerprint: str
    count: int
    index: pa.Table | None = field(compare=False, repr=False)
    content: str = ""
    """The source's part of the fingerprint."""
    only_class: str | None = None
    """If all the images that it was chosen from have the same."""


class Chooser:
    """Applies a data set's settings to its source, and collects notes on what they did."""

    def __init__(self, dataset: Dataset, source: Source) -> None:
        self.dataset, self.source = dataset, source
        self._exclusion = Exclusion(dataset.exclude)
        self._notes: list[str] = []
        self._chosen: dict[str, tuple[Sequence[str], np.ndarray]] = {}

    @cached_property
    def _order(self) -> tuple[list[str], list[int]]:
        """The classes in the order of `class_order`, and the place there of each of the source's."""
        own, order = self.source.classes(), self.dataset.class_order
        if not isinstance(order, tuple) and not self.dataset.is_published():
            refuse_several_labels(own)
        return reordered(own, order if self.source.labelled else None)

    @property
    def classes(self) -> list[str]:
        return self._order[0]

    def _classes_in_fingerprint(self) -> list[str]:
        classes, places = self._order
        spelled = dict(zip(places, self.source.classes_in_fingerprint(), strict=True))
        return [spelled.get(place, name) for place, name in enumerate(classes)]

    def index(self, split: str) -> Index:
        """A split's images, but for the excluded ones, with labels that count `classes`."""
        index, own = self.source.index(split), self.source.classes()
        if self.dataset.exclude:
            kept = np.flatnonzero([not self._exclusion.matches(split, key) for key in index.keys])
            if len(kept) < len(index.keys):
                self._notes.append(f"exclude leaves out {len(index.keys) - len(kept):,} images of split '{split}'")
                index = take(index, kept)
        if not self.source.labelled or not len(index.keys):
            return index
        if not 0 <= index.labels.min() <= index.labels.max() < len(own):
            raise InputError(f"split '{split}' has labels outside 0 to {len(own) - 1}, its classes.")
        labels = np.array(self._order[1])[index.labels]
        if labels.min() < 0:
            raise InputError(f"class_order lacks the class '{own[index.labels[labels.argmin()]]}'. List every class.")
        return Index(index.keys, labels)

    def traits(self, split: str, keys: Sequence[str]) -> np.ndarray:
        """The traits [N] of these images. The many large files of a named data set are not opened for that."""
        dataset = self.dataset
        if not keys:
            return np.zeros(0, TRAITS)
        is_read_as_published = dataset.is_published() and not (dataset.white or dataset.background)
        is_spared = is_read_as_published and self._has_a_large_image(split, keys[:1])
        if is_spared and (hashes := hashes_alone(self.source, split, keys)) is not None:
            return hashes
        return traits_of(self.source, split, keys, [dataset.code(), dataset.path and str(Path(dataset.path).resolve())])

    def _has_a_large_image(self, split: str, keys: Sequence[str]) -> bool:
        for key in keys:
            with suppress(CorruptImage):
                if max(self.source.read(split, key, self.dataset.decoding()).size) > TINY_SIDE:
                    return True
        return False

    def is_tiny(self, split: str) -> bool | None:
        """Whether all the split's images are at most 32 px, whichever are chosen. None if it has no readable one."""
        keys = (key for key in self.source.keys(split) if not self._exclusion.matches(split, key))
        if self._has_a_large_image(split, first := list(islice(keys, 1))):  # the usual answer, without listing them all
            return False
        sides = self.traits(split, [*first, *keys])["side"]
        return bool(sides.max() <= TINY_SIDE) if sides.any() else None

    def select(self, split: str, index: Index, role: str) -> Selection:
        """Apply the role's `limit` to some of a split's images, and fingerprint them. `role` is train or eval."""
        if not len(index.keys):
            place = f"split {split!r}" if split else self.dataset.path
            raise InputError(f"no images are left in {place}. Check path:, exclude: and holdout:.")
        only_class = self.classes[index.labels[0]] if self.source.labelled and not np.ptp(index.labels) else None
        limit = getattr(self.dataset.limit, role)
        if limit is not None and limit < len(index.keys):
            self._note_limit(role, limit, len(index.keys))
            index = limited(index, limit)
        return self.fingerprinted(split, index, role, only_class)

    def _note_limit(self, role: str, limit: int, available: int) -> None:
        images = f"{limit:,} of the {available:,} {'training' if role == 'train' else 'evaluation'} images"
        self._notes.append(f"limit keeps {images}" + (", balanced by class" if self.source.labelled else ""))
        if limit < len(self.classes):
            self._notes.append(f"limit.{role} is {limit}, so some of the {len(self.classes):,} classes have no image")

    def fingerprinted(self, split: str, index: Index, role: str, only_class: str | None) -> Selection:
        """The selection of exactly these images."""
        dataset, source, keys = self.dataset, self.source, index.keys
        listing = hashlib.sha256("\n".join(map(composed, keys)).encode() + index.labels.astype("<i8").tobytes())
        digests = source.image_digests(split, keys)
        content = source.digest(split, keys) if digests is None else hashlib.sha256(b"".join(digests)).hexdigest()
        traits = self.traits(split, keys)
        self._chosen[role] = keys, traits
        rules = rules_that_apply(dataset.decoding(), traits)
        rotates = rules.pop("exif", bool(dataset.exif))
        parts: list[object] = [self._classes_in_fingerprint(), listing.hexdigest(), content, rotates]
        if "plugin" in dataset.code():
            parts.append(dataset.code())
        if rules:
            parts.append(rules)
        columns = {"image": pa.array(keys, pa.string()), "label": index.labels}
        if digests is not None:
            columns["digest"] = pa.array(digests, pa.binary())
        table = pa.table(columns | {name: np.ascontiguousarray(traits[name]) for name in HASH_COLUMNS})
        return Selection(split, digest_of(parts), len(keys), table, content, only_class)

    def check_pixels(self) -> None:
        """Refuse the chosen images if they would be decoded wrongly."""
        keys = [key for own, _ in self._chosen.values() for key in own]
        traits = np.concatenate([own for _, own in self._chosen.values()])
        if not self.dataset.is_published():
            check_pixels(self.dataset.decoding(), keys, traits)
        self._notes += notes_on_pixels(self.dataset.decoding(), traits)

    def note_larger_images(self) -> None:
        """For a tiny data set: say how many evaluation images are larger than those that made it so."""
        if larger := (self._chosen["eval"][1]["side"] > TINY_SIDE).sum():
            self.note(f"{larger:,} evaluation images are over {TINY_SIDE} px, unlike all the training images")

    def note(self, text: str) -> None:
        self._notes.append(text)

    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self.source.notes, *self._notes]))
