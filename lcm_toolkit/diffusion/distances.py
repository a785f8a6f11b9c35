"""Distances between a prediction and its target, one value per sample."""

from torch import Tensor


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).square().flatten(1).mean(1)


def huber(prediction: Tensor, target: Tensor, width: float) -> Tensor:
    """The per-element pseudo-Huber loss: quadratic within `width`, linear beyond it."""
    return (((prediction - target).square() + width**2).sqrt() - width).flatten(1).mean(1)
