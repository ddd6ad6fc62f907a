"""The `certify` evaluation: accuracy and certified accuracy behind PatchCleanser's double masking."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tasks.core.arrays import Arrays
from tasks.core.registry import register
from tasks.defences.double_masking import Certificate
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import Declarations, MaskMap
from tasks.evaluations.defence_evaluation import CertifyingEvaluation, InferenceSettings
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.evaluations.misses import MOST_MISSES_PER_CHUNK, Miss
from tasks.evaluations.verdicts import verdict_columns


def _nearest_misses(certificates: list[Certificate], chunk: Chunk) -> list[Miss]:
    """Make pictures of a batch's uncertified images that had the highest share of correct masked predictions."""
    failures = [
        (float((certificate.answers == chunk.labels[row]).mean()), row, certificate.failing_pair)
        for row, certificate in enumerate(certificates)
        if certificate.failing_pair is not None
    ]
    failures.sort(key=lambda failure: -failure[0])
    misses = []
    for nearness, row, failing_pair in failures[:MOST_MISSES_PER_CHUNK]:
        certificate = certificates[row]
        view = certificate.defence.view_of(failing_pair)
        prediction = int(certificate.answers[certificate.needed == view][0])
        boxes = certificate.defence.views.boxes_of(np.array([view]))[0]
        misses.append(Miss.of(chunk.keys[row], nearness, prediction, boxes, chunk.decoded.pixels[row].numpy()))
    return misses


@register
class Certify(InferenceSettings, CertifyingEvaluation):
    """Certify against a patch by double masking; report undefended, defended and certified accuracy."""

    kind = "certify"

    exhaustive: bool = False
    """Score every pair of masks instead of stopping at the first wrong one, for maps of where certificates fail."""

    @classmethod
    def declarations(cls) -> Declarations:
        # Early exit would bias a map of pairs, so without `exhaustive` the map is of single masks.
        captions = {
            "wrong_pairs": "the share of wrong predictions over all the pairs that include the mask at each position",
            "wrong_masks": "the share of images misclassified under the single mask at each position (set "
            "exhaustive: true to map pairs of masks)",
        }
        maps = (
            MaskMap(array, "Where certificates fail", text, "Wrong predictions") for array, text in captions.items()
        )
        return replace(super().declarations(), mask_maps=tuple(maps), keeps_misses=True)

    def is_random(self) -> bool:
        return False

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        certificates: list[Certificate] = self.verdicts(chunk, self.exhaustive)
        wrong_views = pa.nulls(len(chunk), pa.int64())
        if self.exhaustive:
            labelled = zip(certificates, chunk.labels, strict=True)
            wrong_views = pa.array([(certificate.answers != label).sum() for certificate, label in labelled])
        first_and_last_masks = (0, -1)  # shown on a certified image, which has no failing pair
        example_views = [
            certificate.defence.view_of(certificate.failing_pair or first_and_last_masks)
            for certificate in certificates[:EXAMPLES]
        ]
        return Outcome(
            verdict_columns(certificates, Certificate.COLUMNS) | {"wrong_views": wrong_views},
            chunk.examples(self.masked_images(chunk, np.array(example_views))),
            self._failure_maps(certificates, chunk.labels),
            misses=_nearest_misses(certificates, chunk),
        )

    def _failure_maps(self, certificates: list[Certificate], labels: np.ndarray) -> Arrays:
        """Count the images that are misclassified under each mask and, if `exhaustive`, under each pair of masks."""
        grid = self.grid()
        if grid is None or self.patches > 1:
            return {}
        labelled = list(zip(certificates, labels, strict=True))
        wrong_masks = sum(certificate.one_mask != label for certificate, label in labelled)
        maps = {"wrong_masks": np.reshape(wrong_masks, grid)}
        if self.exhaustive:
            wrong_pairs = sum(certificate.table != label for certificate, label in labelled)
            maps["wrong_pairs"] = np.reshape(wrong_pairs, (*grid, *grid))
        return maps
