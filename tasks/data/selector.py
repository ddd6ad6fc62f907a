"""Selecting the images of one split for training or evaluation, with their labels and a fingerprint of them."""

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
from tasks.data.classes import apply_class_order
from tasks.data.copies import HASH_COLUMNS
from tasks.data.dataset import Dataset
from tasks.data.exclusion import Exclusion
from tasks.data.file_listing import composed
from tasks.data.label_values import refuse_several_labels
from tasks.data.pixel_checks import check_pixels, notes_on_pixels, rules_that_apply
from tasks.data.source import CorruptImage, Index, Source
from tasks.data.subsets import balanced_subset, take
from tasks.data.traits import TRAITS, hash_only_traits, traits_of

TINY_SIDE = 32  # a data set whose images are no larger than this is resized without a crop


@dataclass(frozen=True)
class Selection:
    """The images chosen from one split for training or for evaluation.

    `fingerprint` is a digest of their names, labels and content, and goes into the ids of stored results. `index` is a
    table with a row per image. Its columns are `image` (the name), `label`, `file_hash`, `pixel_hash` and, for images
    that are files, `digest`.
    """

    split: str
    fingerprint: str
    count: int
    index: pa.Table | None = field(compare=False, repr=False)
    content: str = ""
    """The digest of the images' content alone, which is one part of the fingerprint."""
    only_class: str | None = None
    """The class of all the images, if they had only one between them before `limit` was applied."""


class ImageSelector:
    """Selects images from a data set's reader, by applying the settings `exclude`, `class_order` and `limit`.

    It also collects messages for the user on what those settings did.
    """

    def __init__(self, dataset: Dataset, source: Source) -> None:
        self.dataset = dataset
        self.source = source
        self._exclusion = Exclusion(dataset.exclude)
        self._notes: list[str] = []
        self._chosen: dict[str, tuple[Sequence[str], np.ndarray]] = {}  # each role's image keys and traits

    @cached_property
    def _order(self) -> tuple[list[str], list[int]]:
        """The class names in the order that `class_order` asks for, and a list from each old label to its new one."""
        source_classes = self.source.classes()
        order = self.dataset.class_order
        if not isinstance(order, tuple) and not self.dataset.is_published():
            refuse_several_labels(source_classes)
        return apply_class_order(source_classes, order if self.source.labelled else None)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their labels."""
        return self._order[0]

    def _classes_in_fingerprint(self) -> list[str]:
        """Return the class names in label order, in the spelling that is hashed into the data's fingerprint."""
        classes, places = self._order
        spelled = dict(zip(places, self.source.classes_in_fingerprint(), strict=True))
        return [spelled.get(place, name) for place, name in enumerate(classes)]

    def index(self, split: str) -> Index:
        """Return a split's images without the excluded ones, with labels that are positions in `classes`."""
        index = self.source.index(split)
        source_classes = self.source.classes()
        if self.dataset.exclude:
            kept = np.flatnonzero([not self._exclusion.matches(split, key) for key in index.keys])
            if len(kept) < len(index.keys):
                self._notes.append(f"exclude leaves out {len(index.keys) - len(kept):,} images of split '{split}'")
                index = take(index, kept)
        if not self.source.labelled or not len(index.keys):
            return index
        if not 0 <= index.labels.min() <= index.labels.max() < len(source_classes):
            raise InputError(f"split '{split}' has labels outside 0 to {len(source_classes) - 1}, its classes.")
        labels = np.array(self._order[1])[index.labels]
        if labels.min() < 0:
            missing = source_classes[index.labels[labels.argmin()]]
            raise InputError(f"class_order lacks the class '{missing}'. List every class.")
        return Index(index.keys, labels)

    def traits(self, split: str, keys: Sequence[str]) -> np.ndarray:
        """Return the size, hashes and other properties of these images, as a structured array [N] of `TRAITS`.

        A published data set of large images, such as ImageNet, would take too long to decode, so it gets only hashes.
        """
        dataset = self.dataset
        if not keys:
            return np.zeros(0, TRAITS)
        is_read_as_published = dataset.is_published() and not (dataset.white or dataset.background)
        if is_read_as_published and self._has_a_large_image(split, keys[:1]):
            traits = hash_only_traits(self.source, split, keys)
            if traits is not None:
                return traits
        cache_key = [dataset.code(), dataset.path and str(Path(dataset.path).resolve())]
        return traits_of(self.source, split, keys, cache_key)

    def _has_a_large_image(self, split: str, keys: Sequence[str]) -> bool:
        for key in keys:
            with suppress(CorruptImage):
                if max(self.source.read(split, key, self.dataset.decoding()).size) > TINY_SIDE:
                    return True
        return False

    def is_tiny(self, split: str) -> bool | None:
        """Return whether all of a split's images are at most 32 px, or None if none of them can be read."""
        keys = (key for key in self.source.keys(split) if not self._exclusion.matches(split, key))
        first = list(islice(keys, 1))
        if self._has_a_large_image(split, first):  # the usual case, which needs no listing of the other images
            return False
        sides = self.traits(split, [*first, *keys])["side"]
        return bool(sides.max() <= TINY_SIDE) if sides.any() else None

    def select(self, split: str, index: Index, role: str) -> Selection:
        """Return a `Selection` of the images that `index` lists, cut down to the data set's `limit` setting.

        `role` is "train" or "eval", and says which of the two limits applies.
        """
        if not len(index.keys):
            place = f"split {split!r}" if split else self.dataset.path
            raise InputError(f"no images are left in {place}. Check path:, exclude: and holdout:.")
        only_class = self.classes[index.labels[0]] if self.source.labelled and not np.ptp(index.labels) else None
        limit = getattr(self.dataset.limit, role)
        if limit is not None and limit < len(index.keys):
            self._note_limit(role, limit, len(index.keys))
            index = balanced_subset(index, limit)
        return self.fingerprinted(split, index, role, only_class)

    def _note_limit(self, role: str, limit: int, available: int) -> None:
        images = f"{limit:,} of the {available:,} {'training' if role == 'train' else 'evaluation'} images"
        if self.source.labelled:
            images += ", balanced by class"
        self._notes.append(f"only {images}, are used" if self.source.labelled else f"only {images} are used")
        if limit < len(self.classes):
            self._notes.append(f"limit.{role} is {limit}, so some of the {len(self.classes):,} classes have no image")

    def fingerprinted(self, split: str, index: Index, role: str, only_class: str | None) -> Selection:
        """Hash the images that `index` lists, and return them all as a `Selection`, without applying `limit`.

        `role` is "train" or "eval". `only_class` is the images' class if they all have the same one.
        """
        dataset = self.dataset
        source = self.source
        keys = index.keys
        listing = hashlib.sha256("\n".join(map(composed, keys)).encode() + index.labels.astype("<i8").tobytes())
        digests = source.image_digests(split, keys)
        content = source.digest(split, keys) if digests is None else hashlib.sha256(b"".join(digests)).hexdigest()
        traits = self.traits(split, keys)
        self._chosen[role] = keys, traits
        rules = rules_that_apply(dataset.decoding(), traits)
        # The EXIF rule has a fixed place in the fingerprint. The others are added only where they change some pixels.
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
        """Raise `InputError` if a selected image would be decoded wrongly, and tell the user what decoding loses."""
        keys = [key for role_keys, _ in self._chosen.values() for key in role_keys]
        traits = np.concatenate([role_traits for _, role_traits in self._chosen.values()])
        if not self.dataset.is_published():
            check_pixels(self.dataset.decoding(), keys, traits)
        self._notes += notes_on_pixels(self.dataset.decoding(), traits)

    def note_larger_images(self) -> None:
        """Tell the user how many evaluation images are over 32 px. Call this if no training image is that large."""
        _, traits = self._chosen["eval"]
        larger = (traits["side"] > TINY_SIDE).sum()
        if larger:
            self.note(f"{larger:,} evaluation images are over {TINY_SIDE} px, unlike all the training images")

    def note(self, text: str) -> None:
        """Add a message for the user, which will be shown with the data set's results."""
        self._notes.append(text)

    def notes(self) -> list[str]:
        """Return the messages for the user on how the images were read and selected, without repeats."""
        return list(dict.fromkeys([*self.source.notes, *self._notes]))
