"""Plain classification, with no masks and no attack."""

import pandas as pd
import torch
import torch.nn.functional as F

from tasks.core.arrays import Arrays
from tasks.core.devices import upload
from tasks.core.registry import register
from tasks.defences.answers import predictions
from tasks.evaluations.base import Evaluation, Outcome
from tasks.evaluations.declarations import ACCURACY, Declarations, Metric
from tasks.evaluations.loaded_model import Chunk


@register
class Classify(Evaluation):
    """Measures top-1 accuracy, top-5 accuracy and the cross-entropy loss on the images as they are."""

    kind = "classify"

    @classmethod
    def declarations(cls) -> Declarations:
        def accuracy(label: str) -> Metric:
            return Metric(label, ACCURACY.unit, ACCURACY.better, hits=True)

        return Declarations(
            metrics={
                "accuracy": accuracy("top-1 accuracy"),
                "top5_accuracy": accuracy("top-5 accuracy"),
                "loss": Metric("cross-entropy loss", "nats", "lower", heading="loss"),
            },
            side_by_side={"accuracy": "Top-1", "top5_accuracy": "Top-5", "loss": "Loss"},
            subject="top-1 and top-5 accuracy (%) and cross-entropy loss (nats)",
            answer="prediction",
        )

    def is_random(self) -> bool:
        return False

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        """Classify a batch of images. The column `rank` is the true class's place among the logits, from 1."""
        logits = chunk.loaded.scorer(precision=self.precision).logits(chunk.images).float()
        labels = upload(chunk.labels, logits.device)
        of_label = logits.gather(1, labels[:, None])
        is_lower_class = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
        is_ahead = (logits > of_label) | ((logits == of_label) & is_lower_class)  # ties go as in the prediction
        rows = {
            "prediction": predictions(logits),
            "rank": 1 + is_ahead.sum(dim=1).cpu().numpy(),
            "loss": F.cross_entropy(logits, labels, reduction="none").cpu().numpy(),
        }
        return Outcome(rows, chunk.examples(chunk.images))

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return {
            "accuracy": rows["prediction"] == rows["label"],
            "top5_accuracy": rows["rank"] <= 5,
            "loss": rows["loss"],
        }
