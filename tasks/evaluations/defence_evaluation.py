"""The base class of evaluations of a model behind a defence, which certify it or attack it."""

from collections.abc import Collection
from typing import Self

from pydantic import PrivateAttr

from tasks.core.settings import MaskFill, patch_area
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Columns
from tasks.evaluations.declarations import TitlePart
from tasks.evaluations.defence_settings import WithDefence
from tasks.evaluations.loaded_model import LoadedModel
from tasks.models.setup import ModelSetup
from tasks.scoring.scorer import ViewScorer


class DefenceEvaluation(WithDefence):
    """Base class for evaluations of a defended model. It fits the defence to the model, and names it in results."""

    # `resolve` sets these.
    _image: Size | None = PrivateAttr(None)
    _unit: MaskUnit = PrivateAttr(PIXELS)

    def resolve(self, setup: ModelSetup) -> list[Self]:
        """Return a list of one copy of this evaluation, with the patch size and mask fill that apply to this model.

        The patch defaults to the sweep's, and is converted to pixels unless it may have any shape. The masks of a
        windowed ViT always get the fill "drop".
        """
        fill: MaskFill = "drop" if setup.model.anatomy.windowed and self.defence.certifies else self.fill
        patch = self.defence.settled_patch(self.patch or setup.patch, setup.size)
        resolved = self.model_copy(update={"patch": patch, "fill": fill})
        resolved._image = setup.size
        resolved._unit = setup.model.anatomy.mask_unit(fill)
        return [resolved]

    def grid(self) -> Size | None:
        """Return the number of rows and columns of masks really used, which a small image can make fewer than asked.

        It is None before `resolve`, and for masks that do not form one grid.
        """
        if self._image is None or self.patch is None:
            return None
        return self.defence.mask_grid(self.patch, self._image, self._unit)

    def scorer(self, loaded: LoadedModel) -> ViewScorer:
        """Return the `ViewScorer` that runs the model on masked images, with this evaluation's fill and precision."""
        return loaded.scorer(self.fill, self.precision, self.defence.colour(self.fill))

    def columns(self) -> Columns:
        columns = super().columns()
        grid = self.grid()
        if grid:
            columns["mask_rows"], columns["mask_columns"] = grid
        if self._image and self.patch and columns.get("shape") == "any":
            columns["patch_area"] = patch_area(self.patch, self._image)
        return columns

    def title_settings(self) -> Columns:
        """Return the settings for the title. If fewer masks fit than were asked for, the title gives both numbers."""
        settings = super().title_settings()
        grid = self.grid()
        if grid is None or grid == (settings["masks"], settings["masks"]):
            return settings
        return settings | {"masks": f"{grid[0]}x{grid[1]}", "asked": settings["masks"]}

    def label_parts(self, varying: Collection[str]) -> list[TitlePart]:
        """Return the phrases that describe the evaluation's settings in reports, such as "39px" and "6x6".

        Settings such as `patches` and `cascade` are left out at their defaults, even if they vary in the sweep.
        """
        return super().label_parts(set(varying) - self.later_settings().keys())
