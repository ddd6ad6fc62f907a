"""The `adversarial_patch` evaluation: one patch for all images, which is optimised or read from a file."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import Field, PrivateAttr, model_validator

from tasks.attacks.attacked_model import UNMASKED_VIEW, AttackedModel
from tasks.attacks.goals import ANY_WRONG_LABEL
from tasks.attacks.patch_files import patch_png, read_patch
from tasks.attacks.placements import Placer, disc
from tasks.attacks.random_search import DEFAULT_QUERIES
from tasks.attacks.universal import BATCH, UniversalSearch
from tasks.core.arrays import Arrays
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.registry import register
from tasks.core.settings import Positive, Rate, Share, added_later, pixels
from tasks.core.sizes import Size
from tasks.core.values import Columns, Identity
from tasks.data.loader import Decoded
from tasks.evaluations.attack_evaluation import FALLBACK, AttackEvaluation, attack_declarations
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import ACCURACY, CertifiedDefence, Convergence, Declarations
from tasks.evaluations.held_components import refusal
from tasks.evaluations.loaded_model import Chunk, LoadedModel
from tasks.evaluations.target_classes import LEAST_LIKELY, RANDOM
from tasks.models.setup import ModelSetup

PATCH_FILE = "patch.png"
_FITTING_SUCCESS = "fitting_success"
_FITTING_KEYS = ("steps", "fit_images", "method", "queries", "adaptive")
"""The settings that say how a patch is optimised."""


@register
class AdversarialPatch(AttackEvaluation):
    """Attack all images with one patch, optimised or read from a file, behind any defence or none."""

    kind = "adversarial_patch"
    learns = True
    renamed_columns = {"image": "patch_image"}

    steps: Positive = 500
    """The number of optimiser steps, with 16 images in each."""
    fit_images: Positive = 512
    """How many training images to optimise the patch on. With none, up to half the evaluation images are set aside."""
    method: Literal["gradient", "random_search"] = added_later(
        "gradient", old="gradient", description="How the patch is optimised. random_search needs only scores."
    )
    queries: Positive = added_later(
        DEFAULT_QUERIES, old=2000, description="The queries for random search, with 16 images in each."
    )
    adaptive: bool | None = added_later(
        None,
        old=None,
        description="Whether the patch is optimised through the defence. Default: yes, unless the defence certifies.",
    )
    rotate: Annotated[Rate, Field(le=180)] = added_later(
        0.0, old=0.0, description="The patch is rotated by up to this many degrees either way, at each use."
    )
    scale: Annotated[Share, Field(gt=0)] = added_later(
        1.0, old=1.0, description="The patch is scaled by a factor between this and 1, at each use."
    )
    outline: Literal["square", "circle"] = added_later(
        "square", old="square", description="circle keeps only the largest disc inside the patch."
    )
    image: str | None = added_later(
        None, old=None, description="A picture file to use as the patch, instead of optimising one."
    )

    _folder: Path = PrivateAttr(Path())
    # `resolve` sets these.
    _ready_patch: bytes = PrivateAttr(b"")
    """The RGBA pixels of `image`, at the patch's size. They travel with the plan, so workers need not see the file."""
    _size_in_file: Size | None = PrivateAttr(None)

    # Settings

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.method == "random_search" and "steps" in self._changed():
            raise refusal("steps", "steps is a setting of method: gradient. Give random_search queries instead.")
        if self.image is None:
            return self
        for key in self._changed():
            raise refusal(key, f"with image, no patch is optimised, so {key} has no use. Remove it.")
        if self.target in (RANDOM, LEAST_LIKELY):
            raise refusal("target", "with image, the target must be the class that the patch was made for. Name it.")
        return self

    def _changed(self) -> list[str]:
        """List the settings of the optimisation that are not at their defaults."""
        return [key for key in _FITTING_KEYS if getattr(self, key) != type(self).model_fields[key].default]

    def in_folder(self, folder: Path) -> Self:
        located = self.model_copy()
        located._folder = folder
        return located

    def resolve(self, setup: ModelSetup) -> list[Self]:
        if self.defence.patch_count() > 1 or self.columns().get("shape") == "any":
            raise InputError("adversarial_patch makes one patch of a given shape. Remove patches and shape.")
        (resolved,) = super().resolve(setup)
        if self.image is not None:
            path = self._folder / os.path.expanduser(os.path.expandvars(self.image))
            rgba, resolved._size_in_file = read_patch(path, resolved.patch_size)
            resolved._ready_patch = rgba.tobytes()
        if not resolved._opacity().any():
            raise InputError(f"no visible pixel of {self.image} lies inside the circle. Remove outline.")
        return [resolved]

    def identity(self) -> Identity:
        return super().identity() | ({"image": hashlib.sha256(self._ready_patch).hexdigest()} if self.image else {})

    def title_settings(self) -> Columns:
        settings = super().title_settings()
        if self._size_in_file and self._size_in_file != self.patch_size:
            settings["resized from"] = pixels(self._size_in_file)
        return settings

    def passes(self, setup: ModelSetup) -> float:
        fitting = 3 * self.steps if self.method == "gradient" else self.queries
        images = setup.data.eval.count if setup.data else 1
        return self.clean_passes(setup) + 2 + self.prediction_views() + (0 if self.image else BATCH * fitting / images)

    # Making the patch

    def _rgba(self) -> np.ndarray:
        """Return the patch [4, h, w] that was read from `image`, with values from 0 to 1."""
        return np.frombuffer(self._ready_patch, np.uint8).reshape(4, *self.patch_size).astype(np.float32) / 255

    def _opacity(self) -> np.ndarray:
        opacity = self._rgba()[3] if self.image else np.ones(self.patch_size, np.float32)
        return opacity * disc(self.patch_size) if self.outline == "circle" else opacity

    def _placer(self, loaded: LoadedModel) -> Placer:
        return Placer(self._opacity(), loaded.setup.size, self.rotate, self.scale)

    def _fitting_images(self, loaded: LoadedModel, rng: np.random.Generator) -> tuple[Decoded, np.ndarray]:
        """Return the images to optimise the patch on, and the indices of any evaluation images among them."""
        if loaded.training_images is not None:
            training = loaded.training_images()
            chosen = rng.permutation(len(training))[: self.fit_images]
            return training.decode(np.sort(chosen)), np.zeros(0, int)
        count = min(self.fit_images, len(loaded.images) // 2)
        if not count:
            raise InputError("adversarial_patch needs at least two images. Raise the dataset's limit.")
        # This choice ignores the seed, so that all seeds are evaluated on the same images.
        set_aside = np.random.default_rng(0).permutation(len(loaded.images))[:count]
        return loaded.images.decode(np.sort(set_aside)), set_aside

    def _chosen_target(self, loaded: LoadedModel, model: AttackedModel, fitting: Decoded) -> int:
        """Return the one class that the patch aims at."""
        if self.target == RANDOM:
            return int(np.random.default_rng([loaded.seed, 4]).integers(loaded.setup.outputs))
        if self.target == LEAST_LIKELY:
            logits = model.bare().logits(upload(fitting.pixels[: 4 * BATCH], loaded.device) / 255)
            return int(logits.mean(dim=0).argmin())
        return ANY_WRONG_LABEL if self._target_class is None else self._target_class

    def prepare(self, loaded: LoadedModel) -> Arrays:
        """Optimise the patch or take the ready one, and draw a patch of noise to compare it with."""
        rng = np.random.default_rng([loaded.seed, 3])
        if self.image:
            noise = rng.random((3, *self.patch_size), np.float32)
            return {"patch": self._rgba()[:3], "random_patch": noise, "set_aside": np.zeros(0, int)}
        model = self.attacked_model(loaded)
        self.seed_own_draws(np.random.default_rng([loaded.seed, 5]))
        fitting, set_aside = self._fitting_images(loaded, rng)
        model.check_purifier(upload(fitting.pixels[:BATCH], loaded.device) / 255)
        noise = rng.random((3, *self.patch_size), np.float32)
        target = self._chosen_target(loaded, model, fitting)
        is_adaptive = not self.defence.certifies if self.adaptive is None else self.adaptive
        views = self._certification.workload().first if is_adaptive and self._certification else UNMASKED_VIEW
        known_model = model if is_adaptive else model.bare()
        search = UniversalSearch(known_model, fitting, self._placer(loaded), views, rng, target, loaded.pulse)

        patch = search.by_gradient(noise, self.steps) if self.method == "gradient" else None
        notes: Arrays = {}
        if patch is None:
            patch = search.by_random_search(self.queries)
            if self.method == "gradient":
                notes["lacked_gradient"] = np.array(True)
        notes[_FITTING_SUCCESS] = np.array(search.success)
        if self.target in (RANDOM, LEAST_LIKELY):
            notes["target"] = np.array(target)
        # The patch is rounded as in its PNG file, so that the file gives the same results.
        return {"patch": np.rint(patch * 255) / 255, "random_patch": noise, "set_aside": set_aside} | notes

    # Using it

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        rows = np.flatnonzero(~np.isin(chunk.decoded.indices, prepared["set_aside"]))
        if not len(rows):
            return Outcome({}, images=rows)
        if len(rows) < len(chunk):
            chunk = Chunk(chunk.loaded, chunk.decoded.only(rows))
        model = self.attacked_model(chunk.loaded)
        self.seed_own_draws(chunk.rngs(self.kind, "own draws")[0])
        target = prepared.get("target", ANY_WRONG_LABEL if self._target_class is None else self._target_class)
        targets = np.full(len(chunk), target)
        clean = self.clean_images(chunk, model, targets)
        placer = self._placer(chunk.loaded)
        placements = [placer.draw(rng) for rng in chunk.rngs(self.kind, self.patch)]

        def with_patch(name: str) -> torch.Tensor:
            return placer.apply(clean.pixels, upload(prepared[name], chunk.loaded.device), placements)[0]

        attacked = with_patch("patch")
        answers = model.predict(attacked)
        corners = np.array([placement.corner for placement in placements])
        fits = (np.array([placement.size for placement in placements]) <= self.patch_size).all(axis=1)
        self.audit(chunk, clean.certified & fits & ~clean.withstood(answers), attacked, answers, corners[:, None])

        # A certificate says nothing of a patch that can stick out of its rectangle.
        has_bound = self.defence.certifies and placer.stays_in_its_box
        method = FALLBACK if "lacked_gradient" in prepared else self.method
        columns = {
            "prediction": self.bare_predictions(model, attacked),
            "random_patch": self.bare_predictions(model, with_patch("random_patch")),
            "defended": answers,
            "patch_top": corners[:, 0],
            "patch_left": corners[:, 1],
            "undefended": self.bare_predictions(model, clean.pixels),
            "clean": clean.answers,
            "certified": pa.array(clean.certified, mask=np.full(len(chunk), not has_bound)),
            "target_label": pa.array(targets, mask=targets == ANY_WRONG_LABEL),
            "method_used": pa.array([None if self.image else method] * len(chunk), pa.string()),
        }
        is_success = clean.goals.reached_by(answers) & (clean.answers == chunk.labels)
        return Outcome(columns, self.gallery(attacked, answers, is_success), images=rows)

    # Results

    @classmethod
    def declarations(cls) -> Declarations:
        others = {
            "accuracy": replace(ACCURACY, label="accuracy with the patch and no defence", heading="no defence"),
            "random_patch_accuracy": replace(
                ACCURACY, label="accuracy with a random patch and no defence", heading="random patch"
            ),
            "defended_accuracy": replace(
                ACCURACY, label="correct labels with the patch, behind the defence", heading="correct label"
            ),
        }
        convergence = Convergence(
            "This is not the table's success. It is measured on the images that the patch is fitted on, and on what it "
            "is fitted against: the bare model if it is not adaptive, and at most one masked view of a defence.",
            "Steps or queries",
            "Success while fitting",
            array=_FITTING_SUCCESS,
        )
        return replace(attack_declarations("clean_accuracy", others, convergence), answer="prediction")

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        labels = rows["label"]
        metrics = self.attack_metrics(rows, rows["clean"], rows["defended"]) | {
            "clean_accuracy": (rows["clean"] == labels).where(rows["clean"].notna()),
            "certified_accuracy": rows["certified"],
            "accuracy": rows["prediction"] == labels,
            "random_patch_accuracy": rows["random_patch"] == labels,
            "defended_accuracy": rows["defended"] == labels,
        }
        return {name: metrics[name] for name in self.declarations().in_order(metrics)}

    def tuning_metric(self) -> str:
        return "accuracy" if self.defence.certifies else "attacked_accuracy"

    def certified_defence(self) -> CertifiedDefence | None:
        """Name the defence, so that a failed audit counts against it. It offers a saved model no certificate."""
        defence = super().certified_defence()
        return defence and replace(defence, metric="")

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        return super().files(arrays) | {PATCH_FILE: patch_png(arrays["patch"], self._opacity())}
