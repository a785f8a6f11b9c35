"""Image files as people save them, to the RGB pixels that a viewer would show."""

import io
import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lcm_toolkit.errors import first_line
from lcm_toolkit.files import Readable

MAX_PIXELS = 120_000_000
MAX_ASPECT = 2
# Part of the cache's keys: raise it whenever `read_image` would give other pixels.
READER_VERSION = 2


class TimeIds(NamedTuple):
    """How a training image was cut from its original, in SDXL's order."""

    original_height: int
    original_width: int
    crop_top: int
    crop_left: int
    height: int
    width: int

    @classmethod
    def whole(cls, resolution: int) -> TimeIds:
        return cls(resolution, resolution, 0, 0, resolution, resolution)


class UnreadableImage(Exception):
    """Carries the reason for skipping one file."""


def bucket(width: int, height: int, resolution: int, step: int) -> tuple[int, int]:
    """The size of like shape and about a square's area, whose sides differ by whole steps."""
    if not step:
        return resolution, resolution
    aspect = min(max(width, height) / min(width, height), MAX_ASPECT)
    long = resolution + step * round(resolution * (math.sqrt(aspect) - 1) / step)
    short = resolution - step * round((resolution - resolution**2 / long) / step)
    return (long, short) if width > height else (short, long)


def read_image(file: Readable, resolution: int, bucket_step: int = 0) -> tuple[Tensor, TimeIds]:
    """Return the centre crop as pixels in [-1, 1], and where it came from."""
    uint8, time_ids = read_uint8(file, resolution, bucket_step)
    return uint8_to_pixels(uint8), time_ids


def open_image(file: Readable) -> Image.Image:
    try:
        with Image.open(io.BytesIO(file.read_bytes())) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return as_rgb(ImageOps.exif_transpose(stored))
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImage(first_line(error)) from error


def read_uint8(file: Readable, resolution: int, bucket_step: int) -> tuple[Tensor, TimeIds]:
    """The same crop as bytes, which are quicker to move to a GPU."""
    image = open_image(file)
    width, height = bucket(*image.size, resolution, bucket_step)
    scale = max(width / image.width, height / image.height)
    top, left = round((image.height * scale - height) / 2), round((image.width * scale - width) / 2)
    crop = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(crop)), TimeIds(
        image.height, image.width, top, left, height, width
    )


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow would clip rather than scale
        values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
        scaled = values * (255 / _white_level(image.mode, values.max()))
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _white_level(mode: str, peak: float) -> int:
    """Floats and 32-bit integers state no range: take the least usual one, allowing overshoot."""
    if mode.startswith("I;16") or peak > 2 * 255:
        return 65_535
    return 1 if peak <= 2 else 255


def uint8_to_pixels(uint8: Tensor) -> Tensor:
    return uint8.movedim(-1, -3) / 127.5 - 1


def to_pixels(image: Image.Image) -> Tensor:
    return uint8_to_pixels(torch.from_numpy(np.array(image)))


def to_images(pixels: Tensor) -> list[Image.Image]:
    uint8 = ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte().cpu()
    return [Image.fromarray(one.expand(3, -1, -1).permute(1, 2, 0).numpy()) for one in uint8]
