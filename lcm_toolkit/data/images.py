"""Image files as people save them, to the square RGB pixels that a viewer would show."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lcm_toolkit.errors import first_line
from lcm_toolkit.models.families import Framing

MAX_PIXELS = 120_000_000
# Part of the cache's keys: raise it whenever `read_image` would give other pixels.
READER_VERSION = 1


class UnreadableImage(Exception):
    """Carries the reason for skipping one file."""


def read_image(path: Path, resolution: int) -> tuple[Tensor, Framing]:
    """Return the centre crop as pixels in [-1, 1], and where it came from."""
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels")
            image = _rgb(ImageOps.exif_transpose(stored))
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImage(first_line(error)) from error
    scale = resolution / min(image.size)
    left, top = (round((side * scale - resolution) / 2) for side in image.size)
    square = ImageOps.fit(image, (resolution, resolution), Image.Resampling.LANCZOS)
    return to_pixels(square), Framing(image.height, image.width, top, left, resolution, resolution)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def to_images(pixels: Tensor) -> list[Image.Image]:
    levels = ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte().cpu()
    return [Image.fromarray(one.expand(3, -1, -1).permute(1, 2, 0).numpy()) for one in levels]
