"""Distances between a prediction and its target, one value per sample."""

import torch
from torch import Tensor

# Times the root of a sample's size (arXiv 2310.14189).
HUBER_WIDTH = 0.00054


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).square().flatten(1).mean(1)


def huber(prediction: Tensor, target: Tensor, width: float) -> Tensor:
    """The per-element pseudo-Huber loss: quadratic within `width`, linear beyond it."""
    return (((prediction - target).square() + width**2).sqrt() - width).flatten(1).mean(1)


def absolute_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).abs().flatten(1).mean(1)


def whole_huber(prediction: Tensor, target: Tensor) -> Tensor:
    """iCT's pseudo-Huber loss, of each sample's whole difference."""
    size = prediction.shape[1:].numel()
    width = HUBER_WIDTH * size**0.5
    return (size * squared_error(prediction, target) + width**2).sqrt() - width


DISTANCES = {"l2": squared_error, "l1": absolute_error, "huber": whole_huber}


def grouped_mmd(prediction: Tensor, target: Tensor, width: Tensor, group_size: int) -> Tensor:
    """Each row's term of the squared MMD within its group of consecutive rows.

    The kernel is Laplace's, of each row's `width` per element. A last group may be short.
    """
    rows = torch.arange(len(prediction), device=prediction.device)
    partners = rows[:, None] // group_size * group_size + rows[:group_size]
    present, partners = partners < len(rows), partners.clamp(max=len(rows) - 1)
    scale = width[:, None] * prediction.shape[1:].numel()

    def kernel(own: Tensor, others: Tensor) -> Tensor:
        """Less 1, which cancels, and beside which the kernel's changes would round away."""
        distances = (own.flatten(1)[:, None] - others.flatten(1)[partners]).norm(dim=2)
        return torch.expm1(-distances / scale)

    terms = kernel(prediction, prediction) + kernel(target, target) - 2 * kernel(prediction, target)
    return (terms * present).sum(1) / present.sum(1)
