"""`AttackBatch`: the images that an attack method works on, and the record of what it has achieved.

A method only proposes patches and positions. This class pastes them and asks the real defence, so no method can change
more pixels than the threat allows, or claim a success that it did not have.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tasks.attacks.attacked_model import UNMASKED_VIEW, AttackedModel, Scores
from tasks.attacks.goals import ANY_WRONG_LABEL, Goals
from tasks.attacks.pasting import cut_out, paste
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.sizes import Size
from tasks.defences.certifier import ALERT, Verdict

ENOUGH_FOR_ANY_LABEL = 1
"""The lead of a wrong class at which an untargeted attack turns to an image's other views."""
ENOUGH_FOR_A_TARGET = 6
"""The lead of a target class at which a prediction is confident enough for any usual threshold of a detector."""


@dataclass(frozen=True)
class CleanImages:
    """N images without a patch, and what the defended model makes of them."""

    pixels: torch.Tensor
    """RGB images [N, 3, H, W], from 0 to 1."""
    goals: Goals
    answers: np.ndarray
    """The defended model's label or alert [N]."""
    verdicts: Sequence[Verdict] | None
    """The verdicts of a certified defence."""
    counts_alert: np.ndarray
    """Flags [N] for the images that withstand an attack by raising an alert."""

    @property
    def certified(self) -> np.ndarray:
        """Flags [N] for the images that have a certificate."""
        if self.verdicts is None:
            return np.zeros(len(self.answers), bool)
        return np.array([verdict.certified for verdict in self.verdicts])

    def withstood(self, answers: np.ndarray) -> np.ndarray:
        """Flag the answers [N] under attack that are the correct label, or an alert that counts."""
        return np.asarray((answers == self.goals.labels) | ((answers == ALERT) & self.counts_alert))


class AttackBatch:
    """N images under attack, handed to `AttackMethod.run` with the means to try patches on them.

    `margins`, `gradients` and `submit` take the same three arguments, for any n of the images:

    - `rows`: their indices [n] in the batch;
    - `patches`: RGB values [n, patch_count, 3, h, w] (clipped to 0 to 1), where (h, w) is one of `shapes`;
    - `corners`: each patch's (top, left), as whole numbers [n, patch_count, 2].

    Each call counts as one query of each of those images. An image that a query fools is no longer `standing`.

    Attributes:
        size: The images' (height, width).
        shapes: The (height, width) of each patch shape that is allowed. There is one, except with `shape: any`.
        patch_count: How many patches each image gets at once.
        rngs: One random generator per image, whose draws depend only on the seed and the image.
        certified: Flags [N] for the images that have a certificate. They are attacked only as an audit.
        device: The device that the model is on.
        pixels: The images [N, 3, H, W] with the last patches that the defence was asked about.
        answers: The defence's label or alert [N] for those.
        corners: Those patches' corners [N, patch_count, 2], or -1 for an image that has had none.
        queries: The number of queries [N] so far.
        handed_over: Flags [N] that a method sets for the images that it leaves to random search for lack of a gradient.
    """

    def __init__(
        self,
        model: AttackedModel,
        clean: CleanImages,
        shapes: list[Size],
        patch_count: int,
        rngs: list[np.random.Generator],
        adaptive: bool = True,
        is_random: bool = False,
        pulse: Callable[[], None] = lambda: None,
    ) -> None:
        """Set up an attack on `model`. Without `adaptive`, the method's scores come from the bare model.

        `is_random` says that the model or its purifier draws random numbers, so that one wrong answer may be luck.
        """
        count = len(clean.answers)
        self.size: Size = (clean.pixels.shape[2], clean.pixels.shape[3])
        self.shapes = shapes
        self.patch_count = patch_count
        self.rngs = rngs
        self.certified = clean.certified
        self.device = clean.pixels.device
        self.pixels = clean.pixels.clone()
        self.answers = clean.answers.copy()
        self.corners = np.full((count, patch_count, 2), -1)
        self.queries = np.zeros(count, int)
        self.handed_over = np.zeros(count, bool)
        self._model = model
        self._clean = clean
        self._pulse = pulse
        self._known_model = model if adaptive else model.bare()
        self._verdicts = clean.verdicts if adaptive else None
        self._stops_early = adaptive and not is_random
        self._is_standing = (clean.withstood(clean.answers) | is_random) & (clean.goals.targets != clean.goals.labels)
        self._aims = self._choose_aims()
        self._views = [UNMASKED_VIEW] * count
        if self._verdicts and model.certifier:
            self._views = list(map(model.certifier.views_to_mislead, self._verdicts))

    def _choose_aims(self) -> Goals:
        """Return the goals whose margins the method lowers. A verdict may name the wrong class that is easiest."""
        goals = self._clean.goals
        targets = goals.targets.copy()
        for row, verdict in enumerate(self._verdicts or ()):
            has_rival = verdict.rival is not None and verdict.rival < self._model.scorer.classes
            if targets[row] == ANY_WRONG_LABEL and has_rival:
                targets[row] = verdict.rival
        enough = np.where(targets == ANY_WRONG_LABEL, ENOUGH_FOR_ANY_LABEL, ENOUGH_FOR_A_TARGET)
        return replace(goals, targets=targets, enough=enough if self._stops_early else np.inf)

    @property
    def standing(self) -> np.ndarray:
        """The indices of the images that still need attacking."""
        return np.flatnonzero(self._is_standing)

    @property
    def knows_weak_positions(self) -> bool:
        """Whether `best_positions` comes from a certified defence's verdicts. If not, it flags every position."""
        return self._verdicts is not None

    def margins(self, rows: np.ndarray, patches: Any, corners: np.ndarray) -> np.ndarray:
        """Try patches, and return how far each image [n] is from the attack's goal, in logits. Lower is closer."""
        return self._query(rows, patches, corners, with_gradient=False).margins

    def gradients(self, rows: np.ndarray, patches: Any, corners: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        """Try patches, and find which change of them would raise the margins. Step against it.

        Returns:
            The gradient, in the shape of `patches`, and flags [n] for the images whose gradient was zero or not finite.
        """
        scores = self._query(rows, patches, corners, with_gradient=True)
        assert scores.gradient is not None
        corners = np.asarray(corners)
        parts = [cut_out(scores.gradient, corners[:, index], patches.shape[3:]) for index in range(self.patch_count)]
        return torch.stack(parts, dim=1), scores.lacks_gradient

    def submit(self, rows: np.ndarray, patches: Any, corners: np.ndarray) -> None:
        """Ask the real defence about patches. Call this at the end, for every image that is still standing."""
        if len(rows):
            rows, patches, corners = self._accepted(rows, patches, corners)
            self._ask_defence(
                rows, self._pasted(self._clean.pixels[upload(rows, self.device)], patches, corners), corners
            )

    def best_positions(self, row: int, shape: Size, attempt: int = 0, patch_index: int = 0) -> np.ndarray:
        """Flag the corners [top, left] at which one image's defence is weakest. Without masks, that is all.

        A defence with several weak spots offers another for each `attempt`, and for each of an attempt's patches.
        """
        certifier = self._model.certifier
        if self._verdicts is None or certifier is None:
            return np.ones(np.subtract(self.size, shape) + 1, bool)
        difficulty = certifier.position_difficulty(self._verdicts[row], self.size, shape, attempt, patch_index)
        return np.asarray(difficulty == difficulty.min())

    def saliency(self, shape: Size) -> np.ndarray:
        """Return how sensitive the bare model is to the pixels under a patch at each corner, as [N, top, left]."""
        return F.avg_pool2d(self._sensitivity, shape, stride=1).numpy()

    @cached_property
    def _sensitivity(self) -> torch.Tensor:
        return self._model.sensitivity(self._clean.pixels, self._clean.goals).cpu()

    def _accepted(self, rows: Any, patches: Any, corners: Any) -> tuple[np.ndarray, torch.Tensor, np.ndarray]:
        """Count a query, and return its arguments as arrays. Raise `InputError` if they are outside the threat."""
        self._pulse()
        rows, corners = np.asarray(rows), np.asarray(corners)
        patches = upload(torch.as_tensor(patches, dtype=torch.float32).detach(), self.device)
        allowed = [(len(rows), self.patch_count, 3, *shape) for shape in self.shapes]
        if patches.shape not in allowed:
            raise InputError(f"the attack method's patches must be {list(allowed[0])}, not {list(patches.shape)}.")
        last = np.subtract(self.size, patches.shape[3:])
        is_whole = corners.shape == (len(rows), self.patch_count, 2) and corners.dtype.kind in "iu"
        if not is_whole or (corners < 0).any() or (corners > last).any():
            raise InputError(
                f"the attack method's corners must be whole numbers [{len(rows)}, {self.patch_count}, 2], from (0, 0) "
                f"to ({last[0]}, {last[1]})."
            )
        self.queries[rows] += 1
        return rows, patches.nan_to_num().clamp(0, 1), corners.astype(np.int64)

    def _pasted(self, images: torch.Tensor, patches: torch.Tensor, corners: np.ndarray) -> torch.Tensor:
        for index in range(self.patch_count):
            images = paste(images, patches[:, index], corners[:, index])
        return images

    def _query(self, rows: np.ndarray, patches: Any, corners: np.ndarray, with_gradient: bool) -> Scores:
        """Score patches, and ask the real defence about those that look successful."""
        if not len(rows):
            raise InputError("the attack method made a query for no images. Stop when batch.standing is empty.")
        rows, patches, corners = self._accepted(rows, patches, corners)
        pixels = self._pasted(self._clean.pixels[upload(rows, self.device)], patches, corners)
        patched = None
        if with_gradient:
            patched = self._pasted(torch.zeros_like(pixels[:, :1]), torch.ones_like(patches[:, :, :1]), corners) > 0
        scores = self._known_model.scores(pixels, self._aims.only(rows), [self._views[row] for row in rows], patched)
        hopeful = np.flatnonzero(self._clean.goals.only(rows).reached_by(scores.votes) & self._is_standing[rows])
        if self._stops_early and len(hopeful):
            self._ask_defence(rows[hopeful], pixels[upload(hopeful, self.device)], corners[hopeful])
        return scores

    def _ask_defence(self, rows: np.ndarray, pixels: torch.Tensor, corners: np.ndarray) -> None:
        """Record the real defence's answers for patched images. An image that has fallen keeps its first such patch."""
        wanted = np.flatnonzero(self._is_standing[rows])
        if not len(wanted):
            return
        rows = rows[wanted]
        pixels = pixels[upload(wanted, self.device)]
        self.answers[rows] = self._model.predict(pixels)
        self.pixels[upload(rows, self.device)] = pixels
        self.corners[rows] = corners[wanted]
        has_broken_certificate = self.certified & ~self._clean.withstood(self.answers)
        self._is_standing[rows] = ~(self._clean.goals.reached_by(self.answers) | has_broken_certificate)[rows]
