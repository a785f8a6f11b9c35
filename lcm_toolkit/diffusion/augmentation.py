"""Differentiable augmentation of a discriminator's images (arXiv 2006.10738)."""

import torch
from torch import Tensor
from torch.nn import functional

from lcm_toolkit.pipelines.scheduling_flow_map import per_sample

# Uniform numbers in [0, 1) that `augmented` takes for each image.
CHOICES = 10
SHIFT, CUTOUT = 1 / 8, 1 / 5


def augmented(pixels: Tensor, side: int, choices: Tensor, jitter: float = 1.0) -> Tensor:
    """Bring images in [-1, 1] to `side`, then change their colour, move them and cut a hole."""
    crop, colour, shift, hole = choices.split([3, 3, 2, 2], dim=1)
    pixels = _recoloured(_resized(pixels, side, crop), jitter * (colour - 0.5))
    pixels = _window(pixels, ((2 * shift - 1) * SHIFT * side).round(), side)
    places = torch.arange(side, device=pixels.device)
    rows, columns = ((places - hole[..., None] * side).abs() < CUTOUT * side / 2).unbind(1)
    return pixels.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _resized(pixels: Tensor, side: int, choices: Tensor) -> Tensor:
    """Resize. Half of the larger images are cropped instead, which keeps their fine detail."""
    height, width = pixels.shape[-2:]
    if min(height, width) <= side:
        return functional.interpolate(pixels, (side, side), mode="bilinear")
    corner = torch.stack([choices[:, 0] * (height - side), choices[:, 1] * (width - side)], dim=1)
    whole = functional.interpolate(pixels, (side, side), mode="area")
    is_cropped = (choices[:, 2] < 0.5).view(-1, 1, 1, 1)
    return torch.where(is_cropped, _window(pixels, corner.round(), side), whole)


def _recoloured(pixels: Tensor, changes: Tensor) -> Tensor:
    brightness, saturation, contrast = (per_sample(x, pixels) for x in changes.T)
    pixels = pixels + brightness
    pixels = pixels.mean(1, keepdim=True).lerp(pixels, 1 + 2 * saturation)
    return pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, 1 + contrast)


def _window(pixels: Tensor, corner: Tensor, side: int) -> Tensor:
    """Each image's square at its own (top, left); zero beyond the image's edge."""
    height, width = pixels.shape[-2:]
    centres = 2 * (corner[..., None] + torch.arange(side, device=pixels.device)) + 1
    across, down = centres[:, 1, None, :] / width - 1, centres[:, 0, :, None] / height - 1
    grid = torch.stack(torch.broadcast_tensors(across, down), dim=-1)
    return functional.grid_sample(pixels, grid, "nearest", align_corners=False)
