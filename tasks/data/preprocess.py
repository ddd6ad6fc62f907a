"""Preprocessing: the resize, crop and normalisation that turn an image into a model's input.

The values come from the model's weights, unless the sweep file overrides them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import torch
from PIL import Image
from pydantic import BeforeValidator, WithJsonSchema, field_validator
from timm.data.transforms_factory import transforms_imagenet_eval
from torchvision.transforms import Compose
from torchvision.transforms.functional import pil_to_tensor

from tasks.core.devices import upload
from tasks.core.settings import MaskFill, Settings, Share, added_later
from tasks.core.sizes import Size

MAX_RESIZED_PIXELS = 64_000_000
_NOT_IN_TIMM = ("channels", "resizer")
_TIMM_KEYS = {
    "mean": "mean",
    "std": "std",
    "crop": "crop_pct",
    "interpolation": "interpolation",
    "channels": "channels",
    "resizer": "resizer",
}


def _channels(value: Any) -> Any:
    """Expand a single number into one per colour channel, and check that a list has three."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3):
        raise ValueError("it takes one number, or three for red, green and blue.")
    return values * (3 // len(values))


Channels = Annotated[
    tuple[float, float, float], BeforeValidator(_channels), WithJsonSchema({"type": ["array", "number"]})
]


def _trim_long_image(size: Size, crop: float, image: Image.Image) -> Image.Image:
    """Cut the ends off an extremely long image, and return any other image unchanged.

    Resizing would otherwise enlarge the whole image at great cost, only for the centre crop to discard its ends.
    """
    short, long = sorted(image.size)
    if long < 20 * short or (max(size) / crop) ** 2 * long / short <= MAX_RESIZED_PIXELS:
        return image
    needed = short * (max(size) // min(size) + 1) + 16  # 16 px more for the reach of the resampling filter
    cut = max((long - needed) // 2, 0)
    return image.crop((cut, 0, long - cut, short) if image.width > image.height else (0, cut, short, long - cut))


class Preprocess(Settings):
    """How an image is resized, cropped and normalised to become a model's input."""

    mean: Channels = (0.485, 0.456, 0.406)
    """The mean to subtract, for pixels from 0 to 1: one number, or three in the model's channel order."""
    std: Channels = (0.229, 0.224, 0.225)
    """The standard deviation to divide by, for pixels from 0 to 1: one number, or three in the same order as mean."""
    crop: Share = 0.875
    """The central share of the resized image that is kept: 87.5% resizes to 256 and crops 224."""
    resize: Literal["short_side", "squash"] = "short_side"
    """short_side keeps the image's aspect ratio. squash resizes both sides, and so ignores it."""
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos", "box"] = "bicubic"
    """The filter that is used for resizing."""
    channels: Literal["rgb", "bgr"] = added_later(
        "rgb", old="rgb", description="The order in which the model takes its colours. OpenCV reads images as bgr."
    )
    resizer: Literal["timm", "transformers"] = added_later(
        "timm",
        old="timm",
        description="Whose arithmetic resizes and crops. The two round sizes and the crop's place differently.",
    )

    @field_validator("mean", "std")
    @classmethod
    def _on_unit_scale(cls, values: tuple[float, ...], info: Any) -> tuple[float, ...]:
        if max(values) > 1 or min(values) < 0 or (info.field_name == "std" and min(values) == 0):
            raise ValueError("it is for pixels from 0 to 1 (divide by 255), and std is above 0.")
        return values

    @field_validator("crop")
    @classmethod
    def _keeps_something(cls, crop: float) -> float:
        if crop < 0.1:
            raise ValueError("it must be from 10% to 100%.")
        return crop

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> "Preprocess":
        """Return the preprocessing that a timm configuration describes, without validating its values.

        Args:
            config: A timm `pretrained_cfg` or data configuration. Keys that it lacks keep their defaults.
        """
        values = {ours: config[theirs] for ours, theirs in _TIMM_KEYS.items() if config.get(theirs) is not None}
        values |= {key: tuple(map(float, _channels(values[key]))) for key in ("mean", "std") if key in values}
        values["resize"] = "squash" if config.get("crop_mode") == "squash" else "short_side"
        return cls().model_copy(update=values)

    def to_timm(self) -> dict[str, Any]:
        """Return these settings under the keys of timm's `pretrained_cfg`.

        timm has no keys for `channels` and `resizer`, so they are added if they are not timm's own. timm then refuses
        to load the model. That is intended, since it would otherwise give the model other pixels.
        """
        return self._timm_arguments() | {key: value for key, value in self.identity().items() if key in _NOT_IN_TIMM}

    @property
    def suits_timm(self) -> bool:
        """Whether timm can do this preprocessing."""
        return self.to_timm() == self._timm_arguments()

    def resized(self, size: Size) -> Size:
        """Return the (height, width) to which an image is resized, or at least, before `size` is cropped from it."""
        rounded = math.floor if self.resizer == "timm" else round
        return rounded(size[0] / self.crop), rounded(size[1] / self.crop)

    def _timm_arguments(self) -> dict[str, Any]:
        mode = "squash" if self.resize == "squash" else "center"
        return dict(mean=self.mean, std=self.std, crop_pct=self.crop, crop_mode=mode, interpolation=self.interpolation)

    def transform(self, size: Size) -> Callable[[Image.Image], torch.Tensor]:
        """Return the evaluation transform, which resizes and crops an image but does not normalise it.

        Args:
            size: The (height, width) of the model's input.

        Returns:
            A function from a PIL image to uint8 RGB pixels [3, H, W].
        """
        if self.resizer == "timm":
            transform = transforms_imagenet_eval(size, **self._timm_arguments(), normalize=False)
        else:
            transform = partial(self._as_transformers_does, size)
        if self.resize == "squash":
            return transform
        return Compose([partial(_trim_long_image, size, self.crop), transform])

    def _as_transformers_does(self, size: Size, image: Image.Image) -> torch.Tensor:
        """Resize and crop an image as transformers' image processors do with Pillow, rounding each offset down."""
        height, width = self.resized(size)
        if self.resize == "short_side":
            if height * image.width >= width * image.height:
                width = height * image.width // image.height
            else:
                height = width * image.height // image.width
        resized = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        top, left = (height - size[0]) // 2, (width - size[1]) // 2
        return pil_to_tensor(resized.crop((left, top, left + size[1], top + size[0])))

    @property
    def mean_colour(self) -> tuple[int, ...]:
        """The normalisation mean as a (red, green, blue) colour, with each channel from 0 to 255."""
        colour = tuple(round(255 * channel) for channel in self.mean)
        return colour[::-1] if self.channels == "bgr" else colour

    def _reordered(self, images: torch.Tensor) -> torch.Tensor:
        """Convert images between RGB and the model's channel order. The same call works in both directions."""
        return images.flip(-3) if self.channels == "bgr" else images

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """Convert RGB pixels to the model's input.

        Args:
            pixels: RGB images [N, 3, H, W], either uint8 or floats from 0 to 1.

        Returns:
            Normalised floats [N, 3, H, W] in the model's channel order, on the same device.
        """
        mean, std = upload(torch.tensor([self.mean, self.std]), pixels.device).view(2, 3, 1, 1)
        pixels = self._reordered(pixels)
        return ((pixels / 255 if pixels.dtype == torch.uint8 else pixels) - mean) / std

    def to_pixels(self, images: torch.Tensor) -> torch.Tensor:
        """Convert the model's input back to RGB pixels, undoing `normalise`.

        Args:
            images: Normalised images [N, 3, H, W], on any device.

        Returns:
            RGB images [N, 3, H, W] of uint8, on the CPU.
        """
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return (self._reordered(images.detach().cpu() * std + mean) * 255).round().clamp(0, 255).to(torch.uint8)

    def fill_value(self, fill: MaskFill) -> torch.Tensor:
        """Return the value [3, 1, 1] that a masked pixel has in the model's normalised input.

        Args:
            fill: "mean", "black" or "drop". "drop" removes a ViT's fully masked tokens, and gives the mean colour to
                the masked pixels of partly masked ones.
        """
        return self.normalise(torch.zeros(1, 3, 1, 1))[0] if fill == "black" else torch.zeros(3, 1, 1)
