"""How an image becomes a model's input. The values follow the weights unless the sweep file overrides them."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import torch
from PIL import Image
from pydantic import BeforeValidator, WithJsonSchema, field_validator
from timm.data.transforms_factory import transforms_imagenet_eval
from torchvision.transforms import Compose

from tasks.core.devices import upload
from tasks.core.settings import MaskFill, Settings, Share, added_later
from tasks.core.sizes import Size

MOST_RESIZED_PIXELS = 64_000_000


def _channels(value: Any) -> Any:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3):
        raise ValueError("it takes one number, or three for red, green and blue.")
    return values * (3 // len(values))


Channels = Annotated[
    tuple[float, float, float], BeforeValidator(_channels), WithJsonSchema({"type": ["array", "number"]})
]


def _middle_of_a_strip(size: Size, crop: float, image: Image.Image) -> Image.Image:
    """A very long image would be enlarged whole, only for its middle to be kept. So its ends are cut off first."""
    short, long = sorted(image.size)
    if long < 20 * short or (max(size) / crop) ** 2 * long / short <= MOST_RESIZED_PIXELS:
        return image
    needed = short * (max(size) // min(size) + 1) + 16  # the last for the filter's reach
    cut = max((long - needed) // 2, 0)
    return image.crop((cut, 0, long - cut, short) if image.width > image.height else (0, cut, short, long - cut))


class Preprocess(Settings):
    mean: Channels = (0.485, 0.456, 0.406)
    """Of pixels from 0 to 1. Like std, it is in the model's own channel order."""
    std: Channels = (0.229, 0.224, 0.225)
    crop: Share = 0.875
    """The central share of the resized image that is kept: 87.5% resizes to 256 and crops 224."""
    resize: Literal["short_side", "squash"] = "short_side"
    """squash resizes both sides, ignoring the aspect ratio."""
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos", "box"] = "bicubic"
    channels: Literal["rgb", "bgr"] = added_later(
        "rgb", old="rgb", description="The order in which the model takes its colours. OpenCV reads images as bgr."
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
        names = {"mean": "mean", "std": "std", "crop": "crop_pct", "interpolation": "interpolation"}
        names["channels"] = "channels"
        values = {ours: config[theirs] for ours, theirs in names.items() if config.get(theirs) is not None}
        values |= {key: tuple(map(float, _channels(values[key]))) for key in ("mean", "std") if key in values}
        return cls().model_copy(
            update=values | {"resize": "squash" if config.get("crop_mode") == "squash" else "short_side"}
        )

    def to_timm(self) -> dict[str, Any]:
        """The settings as timm's `pretrained_cfg` holds them.

        timm has no key for the channel order. It refuses a folder with ours, which it would otherwise feed RGB.
        """
        return self._timm_arguments() | ({} if self.channels == "rgb" else {"channels": self.channels})

    def _timm_arguments(self) -> dict[str, Any]:
        mode = "squash" if self.resize == "squash" else "center"
        return dict(mean=self.mean, std=self.std, crop_pct=self.crop, crop_mode=mode, interpolation=self.interpolation)

    def transform(self, size: Size) -> Callable[[Image.Image], torch.Tensor]:
        """timm's evaluation transform, up to RGB bytes [3, H, W]."""
        transform = transforms_imagenet_eval(size, **self._timm_arguments(), normalize=False)
        return (
            transform if self.resize == "squash" else Compose([partial(_middle_of_a_strip, size, self.crop), transform])
        )

    @property
    def mean_colour(self) -> tuple[int, ...]:
        """The mean as an image's red, green and blue, each from 0 to 255."""
        colour = tuple(round(255 * channel) for channel in self.mean)
        return colour[::-1] if self.channels == "bgr" else colour

    def _reordered(self, images: torch.Tensor) -> torch.Tensor:
        """From RGB to the model's channel order, or back."""
        return images.flip(-3) if self.channels == "bgr" else images

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """The model's input from RGB pixels [N, 3, H, W]: bytes, or floats from 0 to 1."""
        mean, std = upload(torch.tensor([self.mean, self.std]), pixels.device).view(2, 3, 1, 1)
        pixels = self._reordered(pixels)
        return ((pixels / 255 if pixels.dtype == torch.uint8 else pixels) - mean) / std

    def to_pixels(self, images: torch.Tensor) -> torch.Tensor:
        """RGB bytes, on the CPU, from the model's input."""
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return (self._reordered(images.detach().cpu() * std + mean) * 255).round().clamp(0, 255).to(torch.uint8)

    def fill_value(self, fill: MaskFill) -> torch.Tensor:
        """What a blanked pixel is in the model's input, [3, 1, 1]. In a token that is not dropped, it is the mean."""
        return self.normalise(torch.zeros(1, 3, 1, 1))[0] if fill == "black" else torch.zeros(3, 1, 1)
