"""What the two attacks share: the attacked model, the goal, the audit of certificates, and the metrics."""

from collections.abc import Hashable
from typing import Self

import numpy as np
import pandas as pd
import torch
from pydantic import PrivateAttr
from timm.utils import random_seed

from tasks.attacks.attacked_model import AttackedModel
from tasks.attacks.batch import CleanImages
from tasks.attacks.goals import Goals
from tasks.core.arrays import Arrays, npz
from tasks.core.devices import upload
from tasks.core.pictures import contact_sheet
from tasks.core.settings import added_later
from tasks.core.values import Columns
from tasks.defences.answers import predictions
from tasks.defences.base import Defence
from tasks.defences.certifier import ALERT
from tasks.defences.claims import BROKEN_CERTIFICATE, RIGHT_OR_ALERT
from tasks.defences.purifiers import NoDefence, Purifier
from tasks.evaluations.base import EvidencedFailure
from tasks.evaluations.certification import Certification, certification_of
from tasks.evaluations.declarations import (
    ACCURACY,
    EXAMPLE_ANSWERS,
    EXAMPLE_ROWS,
    PERCENT,
    CertifiedDefence,
    Convergence,
    Declarations,
    Metric,
    RowLabel,
)
from tasks.evaluations.defence_evaluation import DefenceEvaluation
from tasks.evaluations.loaded_model import Chunk, LoadedModel
from tasks.evaluations.target_classes import LEAST_LIKELY, RANDOM, Target, find_class
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds

GALLERY_IMAGES = 8
FALLBACK = "random_search, for lack of a gradient"
"""The value of the column `method_used` where random search had to take over."""


def attack_declarations(clean: str, others: dict[str, Metric], convergence: Convergence) -> Declarations:
    """Declare how reports show an attack. `clean` is its metric for the defended model's accuracy without a patch."""
    attacked = Metric("upper bound on accuracy under attack", PERCENT, "higher", True, "attacked (upper bound)")
    # Each model is scored on the images that it gets right, so models cannot be ranked by this.
    success = Metric("attack success rate", PERCENT, hits=True, heading="success")
    fallback = Metric(
        "share of images attacked without a gradient", PERCENT, hits=True, heading="no gradient", is_exception=True
    )
    metrics = {"attacked_accuracy": attacked, clean: ACCURACY, "certified_accuracy": ACCURACY}
    return Declarations(
        metrics=metrics | {"attack_success_rate": success} | others | {"fallback_rate": fallback},
        against_cost=True,
        side_by_side={
            "attacked_accuracy": "Attacked (upper bound)",
            clean: "Clean",
            "certified_accuracy": "Certified (lower bound)",
            "attack_success_rate": "Attack success",
            "fallback_rate": "No gradient",
        },
        subject="attacked, clean and certified accuracy (%)",
        legend="Attacked accuracy is empirical, and a stronger attack could lower it. Attack success counts only the "
        "images that are correct without a patch.",
        beside_headline=(clean, "certified_accuracy"),
        convergence=convergence,
        gallery=True,
    )


class AttackEvaluation(DefenceEvaluation):
    """Base class of the evaluations that attack a model, behind any defence or none."""

    shares_views = True
    newest_column = "method_used"

    target: Target | None = added_later(
        None,
        old=None,
        description="The class to aim at: random, least_likely, or its name or number. Default: any wrong class.",
    )

    # `resolve` sets these.
    _certification: Certification | None = PrivateAttr(None)
    _target_class: int | None = PrivateAttr(None)

    def resolve(self, setup: ModelSetup) -> list[Self]:
        certification = None
        if isinstance(self.defence, Defence):
            written = certification_of(self.defence, patch=self.patch, fill=self.fill, precision=self.precision)
            (certification,) = written.resolve(setup)
        (resolved,) = super().resolve(setup)
        resolved._certification = certification
        if self.target not in (None, RANDOM, LEAST_LIKELY) and setup.outputs:
            target_class, name = find_class(str(self.target), setup)
            resolved = resolved.model_copy(update={"target": name})
            resolved._target_class = target_class
        return [resolved]

    # The attacked model

    def attacked_model(self, loaded: LoadedModel) -> AttackedModel:
        """Return the model behind this evaluation's defence."""
        defence = self.defence
        purifier = defence if isinstance(defence, Purifier) and not isinstance(defence, NoDefence) else None
        return AttackedModel(
            self.scorer(loaded),
            loaded.setup.preprocess,
            loaded.batch_size("gradients"),
            purifier,
            self._certification.certifier() if self._certification else None,
        )

    def seed_own_draws(self, rng: np.random.Generator) -> None:
        """Seed the global generators, so that a model or purifier that draws from them does so alike on any replica."""
        random_seed(int(rng.integers(2**31)))

    def clean_images(self, chunk: Chunk, model: AttackedModel, targets: np.ndarray) -> CleanImages:
        """Predict a chunk's images without a patch, and certify them if the defence can."""
        pixels = chunk.pixels / 255
        goals = Goals(chunk.labels, targets)
        if self._certification is None:
            model.check_purifier(pixels)
            return CleanImages(pixels, goals, model.predict(pixels), None, np.zeros(len(chunk), bool))
        verdicts = self._certification.verdicts(chunk)
        answers = np.array([verdict.defended for verdict in verdicts])
        undefended = np.array([getattr(verdict, "undefended", ALERT) for verdict in verdicts])
        is_correct = (undefended == chunk.labels) | (answers == chunk.labels)
        return CleanImages(pixels, goals, answers, verdicts, is_correct & self.may_alert)

    @staticmethod
    def bare_predictions(model: AttackedModel, pixels: torch.Tensor) -> np.ndarray:
        """Return the labels that the model gives without its defence."""
        return predictions(model.bare().logits(pixels))

    @property
    def may_alert(self) -> bool:
        """Whether the defence promises only the correct label or an alert, so that an alert withstands an attack."""
        return isinstance(self.defence, Defence) and self.defence.promise == RIGHT_OR_ALERT

    def audit(
        self, chunk: Chunk, broken: np.ndarray, pixels: torch.Tensor, answers: np.ndarray, corners: np.ndarray
    ) -> None:
        """Fail, with the patched image as evidence, if any image is flagged as `broken` despite its certificate.

        The other arguments are each image's patched pixels, its defended answer, and its patches' corners [N, P, 2].
        """
        if not broken.any():
            return
        assert isinstance(self.defence, Defence)
        row = int(broken.argmax())
        image = chunk.preprocess.normalise(pixels[row : row + 1])
        outcome = "raises an alert" if answers[row] == ALERT else f"is classified as {answers[row]}"
        if self.defence.is_built_in():
            cause = (
                "This is a bug in masksweep: do not trust this cell's certificates, and report it with the saved files."
            )
        else:
            cause = f"The defence {self.defence.kind} is unsound: its certify accepts an image that a patch can break."
        raise EvidencedFailure(
            f"{BROKEN_CERTIFICATE} {chunk.keys[row]} (label {chunk.labels[row]}) {outcome} with a patch at "
            f"{', '.join(map(str, corners[row].tolist()))}. {cause}",
            {
                "broken.png": contact_sheet(chunk.examples(image)["examples"]),
                "broken.npz": npz({"input": image[0].cpu().numpy(), "corner": corners[row].squeeze()}),
            },
            unsound_rule=self.defence.plugin_digest(),
        )

    # Results

    @staticmethod
    def gallery(pixels: torch.Tensor, answers: np.ndarray, interest: np.ndarray) -> Arrays:
        """Return pictures of the few patched images of most `interest` [N], with the defence's answers."""
        rows = np.argsort(-interest.astype(int), kind="stable")[:GALLERY_IMAGES]
        pictures = (pixels[upload(rows, pixels.device)] * 255).round().to(torch.uint8).cpu().numpy()
        return {"examples": pictures, EXAMPLE_ROWS: rows, EXAMPLE_ANSWERS: answers[rows]}

    def attack_metrics(self, rows: pd.DataFrame, clean: pd.Series, attacked: pd.Series) -> dict[str, pd.Series]:
        """Compute the metrics of an attack, from the defence's answers without a patch and with one."""
        labels = rows["label"]
        counts_alert = ((rows["undefended"] == labels) | (clean == labels)) & self.may_alert
        withstood = (attacked == labels) | ((attacked == ALERT) & counts_alert)
        if self.target is None:
            success = ((attacked != labels) & (attacked != ALERT)).where(clean == labels)
        else:
            success = (attacked == rows["target_label"]).where((clean == labels) & (rows["target_label"] != labels))
        is_fallback = rows["method_used"] == FALLBACK
        return {"attacked_accuracy": withstood, "attack_success_rate": success, "fallback_rate": is_fallback}

    def certified_defence(self) -> CertifiedDefence | None:
        return self._certification.certified_defence() if self._certification else None

    def row_label(self) -> RowLabel:
        settings = ("defence", "fill", "asked", *type(self.defence).model_fields)
        threats = ("patches", "shape")
        meaning = "correct label or alert" if self.may_alert else ""
        name = self.defence.long_name or self.defence.kind
        return RowLabel("Defence", name, tuple(key for key in settings if key not in threats), meaning)

    def title_settings(self) -> Columns:
        settings = super().title_settings()
        return dict(("not adaptive", True) if item == ("adaptive", False) else item for item in settings.items())

    def columns(self) -> Columns:
        return super().columns() | ({} if self.defence.certifies else {"fill": None})

    def illustrate(self, chunk: Chunk) -> torch.Tensor | None:
        if self._certification:
            return self._certification.illustrate(chunk)
        return chunk.preprocess.normalise(self.attacked_model(chunk.loaded).purified(chunk.pixels / 255))

    # Cost

    def clean_passes(self, setup: ModelSetup) -> float:
        """Return the most forward passes that an image needs before it is attacked."""
        return self._certification.passes(setup) if self._certification else 2

    def prediction_views(self) -> int:
        """Return the number of views of an image that a prediction starts from."""
        return len(self._certification.workload().first) if self._certification else 1

    def timing_key(self) -> Hashable:
        return self._certification.timing_key() if self._certification else (self.precision, self.defence.kind)

    def seconds_a_pass(self, chunk: Chunk) -> float:
        if self._certification:
            return self._certification.seconds_a_pass(chunk)
        model = self.attacked_model(chunk.loaded)
        return seconds(lambda: model.predict(chunk.pixels / 255), chunk.loaded.device) / len(chunk)
