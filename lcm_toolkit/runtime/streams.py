"""Independent work side by side: a U-Net's many small kernels leave most of a large GPU idle."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

First = TypeVar("First")
Second = TypeVar("Second")


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(
    without_gradients: Callable[[], First], other: Callable[[], Second]
) -> tuple[First, Second]:
    """Two branches of a CUDA graph that is being recorded; otherwise one after the other."""
    first = torch.no_grad()(without_gradients)
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return first(), other()
    own, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(own)
    try:
        with torch.cuda.stream(side):
            result = first()
        return result, other()
    finally:
        own.wait_stream(side)
