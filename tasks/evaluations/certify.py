"""PatchCleanser certification as an evaluation."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tasks.core.arrays import Arrays
from tasks.core.registry import register
from tasks.defences.double_masking import Certificate
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import Declarations, MaskMap
from tasks.evaluations.defended import Certifying, WithInference
from tasks.evaluations.loaded import EXAMPLES, Chunk
from tasks.evaluations.misses import MOST_OF_A_CHUNK, Miss
from tasks.evaluations.verdicts import verdict_columns


def _nearest_misses(certificates: list[Certificate], chunk: Chunk) -> list[Miss]:
    failed = [
        (float((c.answers == chunk.labels[row]).mean()), row, c.defence.view_of(c.failing_pair))
        for row, c in enumerate(certificates)
        if c.failing_pair is not None
    ]
    misses = []
    for nearness, row, view in sorted(failed, key=lambda found: -found[0])[:MOST_OF_A_CHUNK]:
        certificate, pixels = certificates[row], chunk.decoded.pixels[row].numpy()
        prediction = int(certificate.answers[certificate.needed == view][0])
        boxes = certificate.defence.views.boxes_of(np.array([view]))[0]
        misses.append(Miss.of(chunk.keys[row], nearness, prediction, boxes, pixels))
    return misses


@register
class Certify(WithInference, Certifying):
    """Double masking: undefended, defended and certified accuracy against a patch."""

    kind = "certify"

    exhaustive: bool = False
    """Score every pair, for maps of where certificates fail."""

    @classmethod
    def declarations(cls) -> Declarations:
        """Early exit would bias a map of pairs, so without `exhaustive` it is of one-mask views."""
        captions = {
            "wrong_pairs": "the share of wrong predictions over all pairs that hold the mask at each position",
            "wrong_masks": "the share of images misclassified under the one mask at each position (exhaustive: true "
            "maps pairs)",
        }
        maps = (MaskMap(array, "Where certificates fail", text, "Wrong views") for array, text in captions.items())
        return replace(super().declarations(), mask_maps=tuple(maps), keeps_misses=True)

    def is_random(self) -> bool:
        return False

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        certificates: list[Certificate] = self.verdicts(chunk, self.exhaustive)
        counts = pa.nulls(len(chunk), pa.int64())
        if self.exhaustive:
            counts = pa.array([(c.answers != label).sum() for c, label in zip(certificates, chunk.labels, strict=True)])
        shown = [c.defence.view_of(c.failing_pair or (0, -1)) for c in certificates[:EXAMPLES]]
        return Outcome(
            verdict_columns(certificates, Certificate.COLUMNS) | {"wrong_views": counts},
            chunk.examples(self.painted(chunk, np.array(shown))),
            self._maps(certificates, chunk.labels),
            misses=_nearest_misses(certificates, chunk),
        )

    def _maps(self, certificates: list[Certificate], labels: np.ndarray) -> Arrays:
        if (grid := self.grid()) is None or self.patches > 1:
            return {}
        pairs = list(zip(certificates, labels, strict=True))
        maps = {"wrong_masks": np.reshape(sum(c.one_mask != label for c, label in pairs), grid)}
        if self.exhaustive:
            maps["wrong_pairs"] = np.reshape(sum(c.table != label for c, label in pairs), (*grid, *grid))
        return maps
