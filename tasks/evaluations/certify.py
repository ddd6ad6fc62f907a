"""The `certify` evaluation, which adds maps and pictures to the certification of PatchCleanser's double masking.

The other built-in defences need nothing beyond `Certification`, and get their evaluations at the end of this module.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tasks.core.arrays import Arrays
from tasks.core.boxes import joined_views
from tasks.core.pictures import contact_sheet
from tasks.core.registry import DEFENCES, EVALUATIONS
from tasks.defences.built_in import DoubleMaskingDefence
from tasks.defences.double_masking import Certificate
from tasks.evaluations.base import Outcome
from tasks.evaluations.certification import Certification, certification_class
from tasks.evaluations.declarations import PERCENT, Declarations, ImageMaps, MaskMap, Metric
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.evaluations.misses import MOST_MISSES_PER_CHUNK, Miss
from tasks.evaluations.position_maps import most_telling, tinted
from tasks.evaluations.verdicts import verdict_columns

POSITION_MAPS = ImageMaps(
    "positions.png",
    "position_rows",
    "certified_positions",
    "safe",
    "Where the centre of a patch can be without changing the label (blue), and where that is not proved (orange)",
)
_POSITION_PICTURES = "position_pictures"


def _shown_boxes(certificate: Certificate) -> np.ndarray:
    """Return the masks [K, 4] to draw on an image: those that failed, or else the first and the last."""
    if certificate.failing_boxes is not None:
        return certificate.failing_boxes
    defence = certificate.defence
    return np.asarray(defence.masked.boxes_of(np.array([defence.view_of((0, -1))]))[0])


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
        boxes = _shown_boxes(certificate)
        misses.append(Miss.of(chunk.keys[row], nearness, prediction, boxes, chunk.decoded.pixels[row].numpy()))
    return misses


class Certify(Certification):
    """Certifies double masking, and records where its certificates fail."""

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
        declared = super().declarations()
        return replace(
            declared,
            metrics=declared.metrics | {"certified_positions": Metric("certified positions", PERCENT, "higher")},
            mask_maps=tuple(maps),
            keeps_misses=True,
            image_maps=(POSITION_MAPS,),
        )

    def stops_early(self) -> bool:
        return not self.exhaustive

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        certificates: list[Certificate] = self.verdicts(chunk, self.exhaustive)
        wrong_views = pa.nulls(len(chunk), pa.int64())
        if self.exhaustive:
            labelled = zip(certificates, chunk.labels, strict=True)
            wrong_views = pa.array([(certificate.answers != label).sum() for certificate, label in labelled])
        boxes = joined_views([_shown_boxes(certificate)[None] for certificate in certificates[:EXAMPLES]])
        return Outcome(
            verdict_columns(certificates, self.defence.result_columns()) | {"wrong_views": wrong_views},
            chunk.examples(self.masked_images(chunk, boxes)) | self._position_maps(certificates, chunk),
            self._failure_maps(certificates, chunk.labels),
            misses=_nearest_misses(certificates, chunk),
        )

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        files = super().files({name: array for name, array in arrays.items() if name != _POSITION_PICTURES})
        if _POSITION_PICTURES in arrays:
            files[POSITION_MAPS.file] = contact_sheet(arrays[_POSITION_PICTURES])
        return files

    def _position_maps(self, certificates: list[Certificate], chunk: Chunk) -> Arrays:
        """Draw a few of a batch's images, with their safe patch positions under them, if `positions` is set."""
        if certificates[0].safe_masks is None:
            return {}
        rows = most_telling(np.array([certificate.certified_positions for certificate in certificates]))
        images = chunk.decoded.pixels.numpy()[rows]
        safe = [np.asarray(certificates[row].position_map) for row in rows]
        maps = [tinted(image, flags, self.patch_size) for image, flags in zip(images, safe, strict=True)]
        return {POSITION_MAPS.rows: rows, _POSITION_PICTURES: np.array([images, maps])}

    def _failure_maps(self, certificates: list[Certificate], labels: np.ndarray) -> Arrays:
        """Count the images that are misclassified under each mask and, if `exhaustive`, under each pair of masks."""
        grid = self.grid()
        if grid is None or self.defence.patch_count() > 1:
            return {}
        labelled = list(zip(certificates, labels, strict=True))
        wrong_masks = sum(certificate.one_mask != label for certificate, label in labelled)
        maps = {"wrong_masks": np.reshape(wrong_masks, grid)}
        if self.exhaustive:
            wrong_pairs = sum(certificate.table != label for certificate, label in labelled)
            maps["wrong_pairs"] = np.reshape(wrong_pairs, (*grid, *grid))
        return maps


for _defence in DEFENCES.all().values():
    if _defence.certifies and _defence.is_built_in():
        EVALUATIONS.add(certification_class(_defence, Certify if _defence is DoubleMaskingDefence else Certification))
