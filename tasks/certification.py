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

from tasks.errors import InputError
from tasks.masks import NO_MASK, MaskSet
from tasks.scoring.scorer import Group, ViewScorer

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


def predictions(logits: torch.Tensor) -> np.ndarray:
    """The top class of each row. A NaN would otherwise pass for a prediction."""
    top = torch.where(logits.isfinite().all(dim=1), logits.argmax(dim=1), UNKNOWN).cpu().numpy()
    if (top == UNKNOWN).any():
        raise InputError("the model gave NaN or infinite logits. Check its weights and its preprocessing.")
    return top


def _one_mask_views(group: Group, masks: int) -> tuple[torch.Tensor, np.ndarray]:
    """Their logits [G, M, classes], and tables [G, M, M] with the diagonal filled in."""
    image, mask = np.divmod(np.arange(len(group) * masks), masks)
    logits = group.score(image, mask, mask)
    tables = np.full((len(group), masks, masks), UNKNOWN, np.int32)
    tables[image, mask, mask] = predictions(logits)
    return logits.view(len(group), masks, -1), tables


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
        for start in range(0, len(images), 8192):  # bounds the logits that are held at once
            i, a, b = (column[start : start + 8192] for column in (images, first, second))
            tables[i, a, b] = tables[i, b, a] = predictions(group.score(i, a, b))


def certify(
    scorer: ViewScorer, images: torch.Tensor, labels: np.ndarray, masks: MaskSet, exhaustive: bool = False
) -> list[Certificate]:
    """Certify images [N, C, H, W] with true labels [N]."""
    certificates = []
    for group in scorer.groups(images, masks.boxes):
        truth = labels[group.members]
        none = np.full(len(group), NO_MASK)
        undefended = predictions(group.score(np.arange(len(group)), none, none))
        logits, tables = _one_mask_views(group, len(masks))
        if truth.min() < 0 or truth.max() >= logits.shape[2]:
            raise InputError(f"labels must be from 0 to {logits.shape[2] - 1}, the model's outputs.")
        is_true = torch.as_tensor(truth[:, None, None] == np.arange(logits.shape[2]), device=logits.device)
        margins = logits.masked_fill(~is_true, -torch.inf).amax(2) - logits.masked_fill(is_true, -torch.inf).amax(2)
        rules = [verdict(*image, exhaustive) for image in zip(tables, truth, margins.cpu().numpy(), strict=True)]
        for plain, (defended, failing), table in zip(undefended, _follow(group, tables, rules), tables, strict=True):
            certificates.append(Certificate(int(plain), defended, failing is None, failing, table))
    return certificates


def defend(scorer: ViewScorer, images: torch.Tensor, masks: MaskSet) -> np.ndarray:
    """The defended predictions [N] for images [N, C, H, W]."""
    labels: list[int] = []
    for group in scorer.groups(images, masks.boxes):
        _, tables = _one_mask_views(group, len(masks))
        labels += _follow(group, tables, [defended_label(table) for table in tables])
    return np.array(labels, np.int64)
