"""Certification and the strategies, for a model and a training loop of the user's own."""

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
from tasks.core.settings import patch_size, spelling
from tasks.core.sizes import image_size
from tasks.defences.arguments import checked_images, checked_labels, labelled_batches
from tasks.defences.base import Verdict
from tasks.defences.defended import DefendedModel, GivenFill, scorer_with
from tasks.defences.detection import Detection
from tasks.defences.double_masking import Certificate
from tasks.defences.options import DefenceName, MoreSettings
from tasks.defences.smoothing import Vote
from tasks.evaluations.verdicts import verdict_columns
from tasks.scoring.dropping import TokenScorer
from tasks.scoring.scorer import ViewScorer
from tasks.training.base import Batch, Strategy

_VERDICTS: dict[str, type[Verdict]] = {"certify": Certificate, "detect": Detection, "smooth": Vote}


def certify(
    model: nn.Module,
    images: torch.Tensor | np.ndarray | Iterable[Any],
    labels: Any = None,
    *,
    patch: str,
    masks: int = 6,
    fill: GivenFill = 0.0,
    exhaustive: bool = False,
    drop_tokens: bool = False,
    defence: DefenceName = "certify",
    **settings: Unpack[MoreSettings],
) -> pd.DataFrame:
    """One row for each image. Takes the model's input [N, C, H, W] with labels, or a loader of such pairs.

    The other arguments are `DefendedModel`'s.
    """
    defended = DefendedModel(model, patch, masks, fill, drop_tokens=drop_tokens, defence=defence, **settings)
    tables = []
    for batch, truth in labelled_batches(images, labels):
        verdicts = defended.certify(batch, truth, exhaustive)
        columns = verdict_columns(verdicts, _VERDICTS[spelling(defence)].COLUMNS)
        tables.append(pa.table({"label": checked_labels(truth, len(verdicts)), **columns}))
    if not tables:
        raise InputError("the loader gave no images.")
    return pa.concat_tables(tables).to_pandas()


class Masker:
    """A strategy in your own loop: `views, targets = masker(images, labels)`, then train on those as usual."""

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
        try:
            self.strategy: Strategy = cls(**settings)
        except ValidationError as error:
            raise InputError(f"strategy {cls.kind}: {cls.explain(error.errors()[0])}") from None
        self.patch = patch
        self.memory: dict[int, np.ndarray] = {}
        """By image index, for strategies that remember. Save it with your checkpoint."""
        self._model, self._make_scorer = model, partial(scorer_with, model, fill, drop_tokens)
        self._scorer: ViewScorer | None = None
        self._rng = np.random.default_rng(seed)

    def _scorer_for(self, images: torch.Tensor) -> ViewScorer:
        """The scorer is made at first use, so that the model may still be moved after this object is made."""
        with device_lock(device_of(self._model)):
            self._scorer = self._scorer or self._make_scorer(images)
            return self._scorer

    def boxes(self, images: torch.Tensor, labels: torch.Tensor, indices: Any = None) -> np.ndarray:
        """The masks [N, views, masks, 4] that the strategy picks. `recall` needs each image's index in the data set."""
        if self.strategy.memory_size and indices is None:
            raise InputError(f"{self.strategy.kind} remembers each image: pass indices, their numbers in the data set.")
        images = checked_images(images).detach()
        truth, patch = checked_labels(labels, len(images)), patch_size(self.patch, image_size(images))
        keys = range(len(images)) if indices is None else torch.as_tensor(indices).tolist()
        scorer = self._scorer_for(images)
        with device_lock(scorer.device):
            memory = np.array([self.memory.get(key, np.full(self.strategy.memory_size, -1)) for key in keys])
            scorer.refresh(images)
            batch = Batch(images, truth, patch, scorer, self._rng.spawn(len(images)), memory)
            boxes = self.strategy.checked_choice(batch)
            if self.strategy.memory_size:
                self.memory.update(zip(keys, memory, strict=True))
        return boxes

    def __call__(
        self, images: torch.Tensor, labels: torch.Tensor, indices: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Views [N * views, C, H, W] and their labels."""
        scorer = self._scorer_for(images := checked_images(images))
        if isinstance(scorer, TokenScorer):
            raise InputError("a view that lacks tokens is not an image. Train on masker.logits(images, labels).")
        boxes = upload(self.boxes(images, labels, indices), images.device)
        views = make_views(images, boxes, scorer.fill.to(images.device))
        return views.contiguous(), labels.repeat_interleave(self.strategy.views)

    def logits(
        self, images: torch.Tensor, labels: torch.Tensor, indices: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's logits [N * views, classes] for those views, with gradients, and their labels."""
        boxes, image = self.boxes(images, labels, indices), np.arange(len(images)).repeat(self.strategy.views)
        scorer = self._scorer_for(images := checked_images(images))
        logits = scorer.with_gradients(upload(images, scorer.device), image, np.concatenate(boxes))
        return logits, labels.repeat_interleave(self.strategy.views)
