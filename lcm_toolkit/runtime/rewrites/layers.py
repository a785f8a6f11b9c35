"""Layers that compute what diffusers' own do, in fewer and larger operations, on any device."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn import functional

from lcm_toolkit.runtime.attention import Kernel
from lcm_toolkit.runtime.rewrites.low_rank import LowRankConv, OnPixels


def is_plain_resnet(block: Any) -> bool:
    if type(block) is not ResnetBlock2D:
        return False
    adds_time = block.time_embedding_norm == "default" or block.time_emb_proj is None
    usual = adds_time and block.output_scale_factor == 1
    unusual = block.upsample or block.downsample or block.skip_time_act
    known = all(type(conv) in (nn.Conv2d, LowRankConv) for conv in (block.conv1, block.conv2))
    shortcut = block.conv_shortcut is None or type(block.conv_shortcut) in (nn.Conv2d, OnPixels)
    parts = (block.norm1, block.norm2, block.nonlinearity)
    is_stock = tuple(map(type, parts)) == (nn.GroupNorm, nn.GroupNorm, nn.SiLU)
    return usual and known and shortcut and is_stock and not unusual


def folded(weight: Tensor) -> Tensor:
    """A 3x3 kernel for doubled images, as the transposed 4x4 one for the images themselves."""
    padded = functional.pad(weight.float(), (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    summed = (rows[..., 1:] + rows[..., :-1]).flip(2, 3).transpose(0, 1)
    return summed.contiguous(memory_format=torch.channels_last)


def stacked(*weights: Tensor) -> Tensor:
    """One matrix of all their rows: a view, if they follow one another in memory."""
    first, rows = weights[0], sum(map(len, weights))
    is_packed = all(
        a.is_contiguous()
        and b.is_contiguous()
        and a.untyped_storage() is b.untyped_storage()
        and a.storage_offset() + a.numel() == b.storage_offset()
        for a, b in pairwise(weights)
    )
    return (
        first.as_strided((rows, first.shape[1]), first.stride())
        if is_packed
        else torch.cat(weights)
    )


def pack_projections(network: nn.Module) -> None:
    """Lay each attention's frozen projections side by side, so that stacking copies nothing."""
    for layer in network.modules():
        if isinstance(layer, Attention):
            parts = (layer.to_q, layer.to_k, layer.to_v)[layer.is_cross_attention :]
            weights = [part.weight for part in parts]
            views = torch.cat(weights).split(list(map(len, weights)))
            for weight, view in zip(weights, views, strict=True):
                weight.data = view


def doubled(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.conv_transpose2d(images, weight, bias, stride=2, padding=1)


class FoldedUpsample(nn.Module):
    """Nearest-neighbour doubling and a 3x3 convolution, as one transposed convolution.

    Each output pixel sees just 2x2 distinct inputs, so this takes 4/9 of the arithmetic.
    """

    def __init__(self, upsample: Any, weight: nn.Parameter, bias: Tensor | None) -> None:
        super().__init__()
        self.plain, self.weight, self.bias = upsample, weight, bias
        self.doubled = doubled

    def forward(self, images: Tensor, output_size: tuple[int, int] | None = None) -> Tensor:
        if output_size is not None:  # odd sizes are not plain doubling
            return self.plain(images, output_size)
        images, conv = images.to(self.weight.dtype), self.plain.conv
        output = self.doubled(images, self.weight, self.bias)
        if not isinstance(conv, LowRankConv):
            return output
        down = folded(conv.down).to(images.dtype)
        return conv.updated(output, doubled(images, down, None))


class FusedAttention(nn.Module):
    """Attention with one projection of its input, and one of its text if it reads any."""

    def __init__(
        self, attention: Any, stack: Callable[..., nn.Module], kernel: Kernel, reads_text: bool
    ) -> None:
        super().__init__()
        self.heads, self.kernel, self.to_out = attention.heads, kernel, attention.to_out[0]
        self.to_q = attention.to_q if reads_text else None
        self.project = stack(*[attention.to_q, attention.to_k, attention.to_v][reads_text:])
        self.projected_text: Tensor | None = None

    def read_text(self, text: Tensor) -> None:
        """Use this text from now on, instead of projecting it again at each step."""
        self.projected_text = self.project(text)

    def forward(self, rows: Tensor, encoder_hidden_states: Any = None, **unused: Any) -> Tensor:
        if self.to_q is None:
            parts = self.project(rows).chunk(3, dim=-1)
        else:
            text = self.projected_text
            text = self.project(encoder_hidden_states) if text is None else text
            parts = (self.to_q(rows), *text.chunk(2, dim=-1))
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return self.to_out(self.kernel(*heads).transpose(1, 2).flatten(2))
