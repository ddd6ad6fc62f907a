"""The Python API for a user's own model and training loop: `certify` and `Masker`. Neither needs Ray."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import ValidationError
from torch import nn

from tasks.core.boxes import make_views
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.locks import device_lock, device_of
from tasks.core.registry import STRATEGIES
from tasks.core.settings import patch_size
from tasks.core.sizes import image_size
from tasks.defences.arguments import checked_images, checked_labels, labelled_batches
from tasks.defences.base import Defence
from tasks.defences.built_in import DefenceKeywords
from tasks.defences.claims import DEFAULT_DEFENCE
from tasks.defences.defended_model import DefendedModel, GivenFill, scorer_for_user_model
from tasks.evaluations.verdicts import verdict_columns
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.token_scorers import TokenScorer
from tasks.training.base import Batch, Strategy


def certify(
    model: nn.Module,
    images: torch.Tensor | np.ndarray | Iterable[Any],
    labels: Any = None,
    *,
    patch: str,
    masks: int | None = None,
    fill: GivenFill = 0.0,
    exhaustive: bool = False,
    drop_tokens: bool = False,
    defence: str | Defence = DEFAULT_DEFENCE,
    **settings: Unpack[DefenceKeywords],
) -> pd.DataFrame:
    """Certify a model against adversarial patches on labelled images.

    Args:
        model: Maps images [N, C, H, W] to logits or probabilities [N, classes], each image independently of the others.
        images: The model's own preprocessed input [N, C, H, W], or a loader of (images, labels) pairs.
        labels: The true class numbers [N]. Leave them out with a loader.
        patch: The largest patch to certify against, as a share of the input ("3%") or in pixels ("39px", "16x64px").
        masks: The number of masks per side, so 6 (the default) gives a grid of 36.
        fill: A masked pixel's value in the model's input, or "drop". See `DefendedModel`.
        exhaustive: Whether double masking scores every pair of masks, instead of stopping at a wrong prediction.
        drop_tokens: Whether to remove a timm ViT's fully masked tokens, instead of only filling them.
        defence: "certify" for double masking, "detect" for a defence that may raise an alert instead of giving a
            label, "smooth" for a vote among the model's predictions on vertical bands of the image, or your own
            `Defence` or its kind.
        **settings: The defence's other settings, such as `cascade` and `positions`, as for `DefendedModel`.

    Returns:
        A table with one row per image. It always has the columns `label`, `certified` and `passes` (the number of
        forward passes). The others are attributes of the defence's verdict, such as a `Certificate`.

    Raises:
        InputError: The images, labels or settings are invalid, or the model cannot be certified, as when it is random.
    """
    defended = DefendedModel(model, patch, masks, fill, drop_tokens=drop_tokens, defence=defence, **settings)
    tables = []
    for batch, true_labels in labelled_batches(images, labels):
        verdicts = defended.certify(batch, true_labels, exhaustive)
        columns = verdict_columns(verdicts, defended.defence.result_columns())
        tables.append(pa.table({"label": checked_labels(true_labels, len(verdicts)), **columns}))
    if not tables:
        raise InputError("the loader gave no images.")
    return pa.concat_tables(tables).to_pandas()


class Masker:
    """Applies a masking strategy to batches in your own training loop.

    Call `views, targets = masker(images, labels)`, and train on those as usual. A view is an image with masks applied,
    and a strategy gives one or more views per image.

    Args:
        model: The model being trained. Strategies that search for the worst masks run it.
        strategy: The strategy's name, such as "greedy" or "rand_3x3".
        patch: The patch size that the masks must cover, as a share of the input ("3%") or in pixels ("39px").
        fill: A masked pixel's value in the model's input, or "drop". See `DefendedModel`.
        seed: The seed of the strategy's random draws.
        drop_tokens: Whether to remove a timm ViT's fully masked tokens. If so, train on the result of `logits`.
        **settings: The strategy's own settings, as in a sweep file.

    Raises:
        InputError: The strategy is unknown, or one of its settings is invalid.
    """

    def __init__(
        self,
        model: nn.Module,
        strategy: str,
        *,
        patch: str,
        fill: GivenFill = 0.0,
        seed: int = 0,
        drop_tokens: bool = False,
        **settings: Any,
    ) -> None:
        cls = STRATEGIES.find(strategy)
        if cls.alters_images:
            raise InputError(f"the strategy {cls.kind} changes pixels instead of masking them. Use it in a sweep.")
        try:
            self.strategy: Strategy = cls(**settings)
        except ValidationError as error:
            raise InputError(f"strategy {cls.kind}: {cls.explain(error.errors()[0])}") from None
        self.patch = patch
        self.memory: dict[int, np.ndarray] = {}
        """What a strategy such as `recall` remembers of each image, by its index. Save this with your checkpoint."""
        self._model = model
        self._make_scorer = partial(scorer_for_user_model, model, fill, drop_tokens)
        self._scorer: ViewScorer | None = None
        self._rng = np.random.default_rng(seed)

    def _scorer_for(self, images: torch.Tensor) -> ViewScorer:
        """Return the `ViewScorer` that runs the model on masked images.

        It is made at first use, so the model may change device until then.
        """
        with device_lock(device_of(self._model)):
            if self._scorer is None:
                self._scorer = self._make_scorer(images)
            return self._scorer

    def boxes(self, images: torch.Tensor, labels: torch.Tensor, indices: Any = None) -> np.ndarray:
        """Choose the masks for a batch, without applying them.

        Args:
            images: The model's own preprocessed input, [N, C, H, W].
            labels: The true class numbers, [N].
            indices: Each image's index in the data set, [N]. They are needed only by a strategy that remembers
                each image's masks between epochs, such as "recall".

        Returns:
            Boxes [N, views, masks, 4], each (top, left, bottom, right) with the last two exclusive. A view is one
            masked copy of an image.

        Raises:
            InputError: The images, labels or patch are invalid, or the strategy needs `indices`.
        """
        if self.strategy.memory_size and indices is None:
            raise InputError(f"{self.strategy.kind} remembers each image: pass indices, their numbers in the data set.")
        images = checked_images(images).detach()
        true_labels = checked_labels(labels, len(images))
        patch = patch_size(self.patch, image_size(images))
        keys = range(len(images)) if indices is None else torch.as_tensor(indices).tolist()
        scorer = self._scorer_for(images)
        with device_lock(scorer.device):
            memory = np.array([self.memory.get(key, np.full(self.strategy.memory_size, -1)) for key in keys])
            scorer.refresh(images)
            batch = Batch(images, true_labels, patch, scorer, self._rng.spawn(len(images)), memory)
            boxes = self.strategy.checked_choice(batch)
            if self.strategy.memory_size:
                self.memory.update(zip(keys, memory, strict=True))
        return boxes

    def __call__(
        self, images: torch.Tensor, labels: torch.Tensor, indices: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Choose the masks for a batch and apply them. The arguments are those of `boxes`.

        Returns:
            The masked images [N * views, C, H, W], and their labels [N * views]. Each image's masked copies (its views)
            are next to each other.

        Raises:
            InputError: As for `boxes`, or the masks drop tokens, in which case use `logits`.
        """
        images = checked_images(images)
        scorer = self._scorer_for(images)
        if isinstance(scorer, TokenScorer):
            raise InputError("a view that lacks tokens is not an image. Train on masker.logits(images, labels).")
        boxes = upload(self.boxes(images, labels, indices), images.device)
        views = make_views(images, boxes, scorer.fill.to(images.device))
        return views.contiguous(), labels.repeat_interleave(self.strategy.views)

    def logits(
        self, images: torch.Tensor, labels: torch.Tensor, indices: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Choose the masks for a batch and run the model on the masked images. The arguments are those of `boxes`.

        Unlike calling the masker, this also works when masks drop tokens or windows.

        Returns:
            The logits [N * views, classes], with gradients, and their labels [N * views]. A view is one masked copy of
            an image.

        Raises:
            InputError: As for `boxes`.
        """
        boxes = self.boxes(images, labels, indices)
        image_of_view = np.arange(len(images)).repeat(self.strategy.views)
        images = checked_images(images)
        scorer = self._scorer_for(images)
        logits = scorer.with_gradients(upload(images, scorer.device), image_of_view, np.concatenate(boxes))
        return logits, labels.repeat_interleave(self.strategy.views)
