"""3x3 convolutions in a quarter of the multiplications: Winograd's F(4x4, 3x3), arXiv 1509.09308.

Each 6x6 patch d gives 4x4 outputs as A (G g * B d), where the three matrices evaluate and
interpolate polynomials. Summed over channels, that is 36 matrix products. Rounding errors grow
about tenfold, so this is for fp32 only.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

TILE, PATCH = 4, 6
# With infinity, the points of evaluation. These keep the matrices' entries near 1.
POINTS = (0, 1, -1, 2, -0.5)


@cache
def _matrices() -> list[Tensor]:
    """A, G and B, for rows and columns at once."""

    def evaluation(terms: int) -> Tensor:
        powers = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms)[-1:]])

    sides = (evaluation(TILE).T, evaluation(3), evaluation(PATCH).inverse().T)
    return [torch.kron(side.contiguous(), side.contiguous()).float() for side in sides]


def transformed(weight: Tensor) -> Tensor:
    """From (outputs, inputs, 3, 3) to (36, inputs, outputs)."""
    products = _matrices()[1] @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    return products.view(PATCH**2, -1, len(weight))


def convolve(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With a stride and padding of 1, and a `transformed` weight. The result is channels-last."""
    to_outputs, _, from_patches = _matrices()
    count, channels, height, width = images.shape
    down, across = -(-height // TILE), -(-width // TILE)
    output = images.new_empty(count, down, TILE, across, TILE, len(bias))
    rows_at_once = -(-channels // (4 * across))  # enough to repay reading the weight
    for image, result in zip(images.permute(0, 2, 3, 1), output, strict=True):
        for row in range(0, down, rows_at_once):
            band = result[row : row + rows_at_once]
            top, bottom = row * TILE - 1, (row + len(band)) * TILE + 1
            margins = (0, 0, 1, across * TILE + 1 - width, max(0, -top), max(0, bottom - height))
            padded = functional.pad(image[max(0, top) : bottom], margins)
            patches = padded.unfold(0, PATCH, TILE).unfold(1, PATCH, TILE).permute(3, 4, 0, 1, 2)
            inputs = (from_patches @ patches.reshape(PATCH**2, -1)).view(PATCH**2, -1, channels)
            tiles = (to_outputs @ (inputs @ weight).flatten(1)).view(
                TILE, TILE, len(band), across, -1
            )
            torch.add(tiles.permute(2, 0, 3, 1, 4), bias, out=band)
    return output.view(count, down * TILE, across * TILE, -1)[:, :height, :width].permute(
        0, 3, 1, 2
    )
