"""Certification and the strategies, for a model and a training loop of the user's own."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import ValidationError
from torch import nn

from tasks.core.boxes import make_views
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.registry import STRATEGIES
from tasks.core.settings import patch_size
from tasks.defences.defended import DefendedModel
from tasks.evaluations.certify import certificate_columns
from tasks.scoring.scorer import ViewScorer
from tasks.training.strategies import Batch, Strategy


def certify(
    model: nn.Module,
    images: torch.Tensor | Iterable[Any],
    labels: Any = None,
    *,
    patch: str,
    masks: int = 6,
    fill: torch.Tensor | float = 0.0,
    exhaustive: bool = False,
) -> pd.DataFrame:
    """One row for each image. Takes the model's input [N, C, H, W] with labels, or a loader of such pairs."""
    if isinstance(images, torch.Tensor) and labels is None:
        raise InputError("certify needs the true labels of the images.")
    defended, tables = DefendedModel(model, patch, masks, fill), []
    for batch, truth in [(images, labels)] if isinstance(images, torch.Tensor) else images:
        columns = certificate_columns(defended.certify(batch, truth, exhaustive))
        tables.append(pa.table({"label": pa.array(torch.as_tensor(truth).tolist(), pa.int64()), **columns}))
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
        fill: torch.Tensor | float = 0.0,
        seed: int = 0,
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
        self._model, self._fill = model, fill
        self._scorer: ViewScorer | None = None
        self._rng = np.random.default_rng(seed)

    def __call__(
        self, images: torch.Tensor, labels: torch.Tensor, indices: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Views [N * views, C, H, W] and their labels. `recall` needs each image's index in the data set."""
        if self.strategy.memory_size and indices is None:
            raise InputError(f"{self.strategy.kind} remembers each image: pass indices, their numbers in the data set.")
        if self._scorer is None:  # made late, so that the model may still be moved after this object is
            self._scorer = ViewScorer(self._model, self._fill)
        keys = range(len(images)) if indices is None else torch.as_tensor(indices).tolist()
        memory = np.array([self.memory.get(key, np.full(self.strategy.memory_size, -1)) for key in keys])
        patch = patch_size(self.patch, (images.shape[2], images.shape[3]))
        self._scorer.refresh(images.detach())
        batch = Batch(images.detach(), labels.cpu().numpy(), patch, self._scorer, self._rng.spawn(len(images)), memory)
        boxes = self.strategy.checked_choice(batch)
        if self.strategy.memory_size:
            self.memory.update(zip(keys, memory, strict=True))
        views = make_views(images, upload(boxes, images.device), self._scorer.fill.to(images.device))
        return views.contiguous(), labels.repeat_interleave(self.strategy.views)
