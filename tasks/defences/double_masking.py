"""PatchCleanser's double masking: the defended prediction and its certificate.

`table[i, j]` is the prediction with masks i and j applied. The rules are generators that yield the pairs which
they need next, so that one image's logic reads straight through while many images share each batch. What an
image asks for depends on that image alone, never on the batch size or on its neighbours.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from tasks.core.boxes import NO_MASK
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.defences.mask_sets import MaskSet
from tasks.scoring.group import Group
from tasks.scoring.scorer import ViewScorer

UNKNOWN = -1
T = TypeVar("T")
Rule = Generator[np.ndarray, None, T]
Pair = tuple[int, int]


@dataclass(frozen=True)
class Certificate:
    """One image's verdict. `table` [M, M] holds -1 for the pairs that were not needed."""

    undefended: int
    defended: int
    certified: bool
    failing_pair: Pair | None
    table: np.ndarray

    @property
    def one_mask(self) -> np.ndarray:
        return self.table.diagonal()

    @property
    def passes(self) -> int:
        """The masked views that were scored."""
        return int(np.triu(self.table != UNKNOWN).sum())


def _rounds(pairs: np.ndarray) -> Iterator[np.ndarray]:
    """Short rounds first, where a wrong view is likeliest, and longer ones as an image holds."""
    done = 0
    while done < len(pairs):
        size = min(max(done // 2, 2), 128)
        yield pairs[done : done + size]
        done += size


def first_other(table: np.ndarray, pairs: np.ndarray, label: int) -> Rule[Pair | None]:
    """The first of pairs [P, 2] whose prediction is not `label`, looking at those already scored first."""
    scored = table[pairs[:, 0], pairs[:, 1]] != UNKNOWN
    for number, batch in enumerate([pairs[scored], *_rounds(pairs[~scored])]):
        if number:
            yield batch
        wrong = batch[table[batch[:, 0], batch[:, 1]] != label]
        if len(wrong):
            return int(wrong[0, 0]), int(wrong[0, 1])
    return None


def defended_label(table: np.ndarray) -> Rule[int]:
    """The first dissenting mask whose whole row is one label wins; failing that, the majority."""
    one_mask = table.diagonal()
    labels, counts = np.unique(one_mask, return_counts=True)
    majority = int(labels[counts == counts.max()].max())
    for mask in np.flatnonzero(one_mask != majority):
        partners = np.argsort(one_mask == one_mask[mask], kind="stable")  # those who disagree end a row soonest
        row = np.stack([np.full(len(partners), mask), partners], axis=1)
        if (yield from first_other(table, row, one_mask[mask])) is None:
            return int(one_mask[mask])
    return majority


def verdict(table: np.ndarray, label: int, margins: np.ndarray, exhaustive: bool) -> Rule[tuple[int, Pair | None]]:
    """The defended label, and a failing pair unless the image is certified."""
    pairs = np.transpose(np.triu_indices(len(table)))
    pairs = pairs[np.argsort(margins[pairs].sum(axis=1), kind="stable")]
    if exhaustive and len(table) > 1:
        yield pairs[pairs[:, 0] != pairs[:, 1]]
    failing = yield from first_other(table, pairs, label)
    return (yield from defended_label(table)), failing


def _top_class(logits: torch.Tensor, image: np.ndarray | None = None) -> torch.Tensor:
    return torch.where(logits.isfinite().all(dim=1), logits.argmax(dim=1), UNKNOWN)


def _known(top: np.ndarray) -> np.ndarray:
    """A NaN would otherwise pass for a prediction."""
    if (top == UNKNOWN).any():
        raise InputError("the model gave NaN or infinite logits. Check its weights and its preprocessing.")
    return top


def predictions(logits: torch.Tensor) -> np.ndarray:
    """The top class of each row."""
    return _known(_top_class(logits).cpu().numpy())


def _one_mask_views(group: Group, masks: int, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tables [G, M, M] with the diagonal filled in, and each view's margin [G, M] of the label over all others."""

    def top_and_margin(logits: torch.Tensor, image: np.ndarray) -> torch.Tensor:
        return torch.stack([_top_class(logits).float(), lead(logits, upload(labels[image], logits.device))], dim=1)

    image, mask = np.divmod(np.arange(len(group) * masks), masks)
    top, margins = group.summarise(image, mask, mask, top_and_margin).T
    tables = np.full((len(group), masks, masks), UNKNOWN, np.int32)
    tables[image, mask, mask] = _known(top)
    return tables, margins.reshape(len(group), masks)


def lead(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """By how much each row's label beats the best other class."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)


def _follow(group: Group, tables: np.ndarray, rules: list[Rule[T]]) -> list[T]:
    """Run one rule for each image, scoring all their requests together."""
    waiting, results = dict(enumerate(rules)), {}
    while True:
        requests = []
        for image, rule in list(waiting.items()):
            try:
                requests.append(np.insert(next(rule), 0, image, axis=1))
            except StopIteration as finished:
                results[image] = finished.value
                del waiting[image]
        if not requests:
            return [results[image] for image in range(len(rules))]
        images, first, second = np.concatenate(requests).T
        top = _known(group.summarise(images, first, second, _top_class))
        tables[images, first, second] = tables[images, second, first] = top


def certify(
    scorer: ViewScorer, images: torch.Tensor, labels: np.ndarray, masks: MaskSet, exhaustive: bool = False
) -> list[Certificate]:
    """Certify images [N, C, H, W] with true labels [N]."""
    certificates = []
    scorer.require_pure_function(images)
    for group in scorer.groups(images, masks.boxes):
        truth = labels[group.members].astype(np.int64)
        none = np.full(len(group), NO_MASK)
        undefended = _known(group.summarise(np.arange(len(group)), none, none, _top_class))
        if truth.min() < 0 or truth.max() >= scorer.classes:
            raise InputError(f"labels must be from 0 to {scorer.classes - 1}, the model's outputs.")
        tables, margins = _one_mask_views(group, len(masks), truth)
        rules = [verdict(*image, exhaustive) for image in zip(tables, truth, margins, strict=True)]
        for plain, (defended, failing), table in zip(undefended, _follow(group, tables, rules), tables, strict=True):
            certificates.append(Certificate(int(plain), defended, failing is None, failing, table))
    return certificates


def defend(scorer: ViewScorer, images: torch.Tensor, masks: MaskSet) -> np.ndarray:
    """The defended predictions [N] for images [N, C, H, W]."""
    labels: list[int] = []
    scorer.require_pure_function(images)
    for group in scorer.groups(images, masks.boxes):
        tables, _ = _one_mask_views(group, len(masks), np.zeros(len(group), np.int64))
        labels += _follow(group, tables, [defended_label(table) for table in tables])
    return np.array(labels, np.int64)
