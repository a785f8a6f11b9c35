"""Dropout whose mask follows from a number per sample.

A prediction and its target must see one mask, whatever the device, batch layout or CUDA graph.
"""

from typing import Any

import torch
from diffusers.models.attention import FeedForward
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

KEYS = 2**20


class Dropout:
    """Every mask is a window on one long random row, placed by the sample's key and the layer."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        # The batch's keys, or None for no dropout. A recomputed block reads them again.
        self.keys: Tensor | None = None
        self._kept = torch.empty(0, dtype=torch.bool)

    def install(self, network: nn.Module) -> None:
        blocks: list[Any] = [
            x for x in network.modules() if isinstance(x, ResnetBlock2D | FeedForward)
        ]
        for number, block in enumerate(blocks):
            layer = _Layer(self, number * KEYS // len(blocks))
            if isinstance(block, ResnetBlock2D):
                block.dropout = layer
            else:
                block.net[1] = layer

    def applied(self, values: Tensor, offset: int) -> Tensor:
        if self.keys is None:
            return values
        size = values.shape[1:].numel()
        if len(self._kept) < KEYS + size:  # a longer row starts as the shorter one did
            uniform = torch.rand(KEYS + size, generator=torch.Generator().manual_seed(0))
            self._kept = (uniform >= self.rate).to(values.device)
        masks = self._kept.unfold(0, size, 1)[(self.keys + offset) % KEYS]
        return values * masks.view(values.shape) / (1 - self.rate)


class _Layer(nn.Module):
    def __init__(self, dropout: Dropout, offset: int) -> None:
        super().__init__()
        self.source, self.offset = dropout, offset

    def forward(self, values: Tensor) -> Tensor:
        return self.source.applied(values, self.offset)
