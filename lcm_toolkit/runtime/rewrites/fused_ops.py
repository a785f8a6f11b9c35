"""The Triton kernels as differentiable functions. Each keeps only its input for going backward."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lcm_toolkit.runtime.rewrites import triton_kernels as kernels

TILE, TABLE_ROWS = kernels.TILE.value, kernels.TABLE_ROWS.value
# Enough programs to fill a large GPU a few times over.
PROGRAMS, MAX_SPLITS = 1024, 256
GATED_BLOCK, NORM_BLOCK, GROUP_BLOCK = 512, 2048, 128


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _sizes(images: Tensor) -> tuple[int, int]:
    return images.shape[2] * images.shape[3], images.shape[1]


def _tiles(images: Tensor, rows_each: int = TILE) -> tuple[int, int]:
    """All of a sample's tiles go on a grid's first axis, since the others end at 65,535."""
    rows, channels = _sizes(images)
    return cdiv(channels, TILE) * cdiv(rows, rows_each), len(images)


def _channel_sums(images: Tensor, gradient: Tensor | None, table: Tensor, silu: bool) -> Tensor:
    (rows, channels), count = _sizes(images), len(images)
    most_splits = min(MAX_SPLITS, cdiv(PROGRAMS, cdiv(channels, TILE) * count))
    rows_each = TILE * cdiv(rows, TILE * most_splits)
    sums = table.new_empty(count, cdiv(rows, rows_each), 2, channels)
    kernels.channel_sums[_tiles(images, rows_each)](
        images, gradient, table, sums, rows, channels, rows_each, gradient is not None, silu
    )
    return sums


class GroupNorm(torch.autograd.Function):
    """The group norm of images + shift, then SiLU if asked. `shift` is per channel, or None.

    Its channels must lie side by side, but its rows need not.
    """

    @staticmethod
    def forward(
        context: Any,
        images: Tensor,
        shift: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        groups: int,
        epsilon: float,
        silu: bool,
    ) -> Tensor:
        images, (rows, channels) = _channels_last(images), _sizes(images)
        table = images.new_empty(len(images), TABLE_ROWS, channels, dtype=torch.float32)
        sums, width = _channel_sums(images, None, table, False), channels // groups
        shift = None if shift is None else shift.expand(len(images), -1)
        stride, block = 0 if shift is None else shift.stride(0), _group_block(width)
        kernels.group_statistics[groups, len(images)](
            sums, weight, bias, shift, table, rows, channels, sums.shape[1], width, stride,
            epsilon, block,
        )  # fmt: skip
        output = torch.empty_like(images)
        kernels.group_norm[_tiles(images)](images, table, output, rows, channels, silu)
        context.save_for_backward(images, table)
        context.groups, context.silu = groups, silu
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, table), gradient = context.saved_tensors, _channels_last(gradient)
        sums = _channel_sums(images, gradient, table, context.silu)
        results, width = torch.empty_like(table), images.shape[1] // context.groups
        kernels.group_gradients[context.groups, len(images)](
            sums, table, results, *_sizes(images), sums.shape[1], width, _group_block(width)
        )
        output = torch.empty_like(images)
        kernels.group_norm_backward[_tiles(images)](
            images, gradient, table, results, output, *_sizes(images), context.silu
        )
        # Autograd sums these over the samples where an input has no such dimension.
        small = (kernels.SHIFT_GRADIENT, kernels.WEIGHT_GRADIENT, kernels.BIAS_GRADIENT)
        wanted = zip(small, context.needs_input_grad[1:4], strict=True)
        return output, *(results[:, row.value] if x else None for row, x in wanted), *[None] * 3


def _group_block(width: int) -> int:
    return max(GROUP_BLOCK, next_power_of_2(width))


class BiasedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
        first, second = _channels_last(first), _channels_last(second)
        output = torch.empty_like(first)
        kernels.biased_sum[_tiles(first)](first, second, bias, output, *_sizes(first))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = context.needs_input_grad[2]
        return gradient, gradient, gradient.sum((0, 2, 3), dtype=torch.float32) if wanted else None


class GatedGelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, both: Tensor) -> Tensor:
        both = both.contiguous()
        context.save_for_backward(both)
        return _gated_gelu(both, None, both.new_empty(*both.shape[:-1], both.shape[-1] // 2))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (both,) = context.saved_tensors
        return _gated_gelu(both, gradient.contiguous(), torch.empty_like(both))


def _gated_gelu(both: Tensor, gradient: Tensor | None, output: Tensor) -> Tensor:
    channels = both.shape[-1] // 2
    grid = (both.shape[:-1].numel(), cdiv(channels, GATED_BLOCK))
    kernels.gated_gelu[grid](both, gradient, output, channels, GATED_BLOCK, num_warps=2)
    return output


class FrozenLayerNorm(torch.autograd.Function):
    """Returns rows + update, and their layer norm. `update` may be None."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, update: Any, weight: Tensor, bias: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        rows, context.layer = rows.contiguous(), (weight, bias, epsilon)
        sums = None if update is None else torch.empty_like(rows)
        normed = _layer_norm(rows, None, update, sums, *context.layer)
        rows = rows if sums is None else sums
        context.save_for_backward(rows)
        return rows, normed

    @staticmethod
    def backward(context: Any, of_sum: Tensor, of_normed: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = context.saved_tensors
        gradient = _layer_norm(rows, of_normed.contiguous(), of_sum, None, *context.layer)
        return gradient, gradient if context.needs_input_grad[1] else None, None, None, None


def _layer_norm(
    rows: Tensor,
    gradient: Tensor | None,
    addend: Tensor | None,
    sums: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
) -> Tensor:
    count, width = rows.shape[:-1].numel(), next_power_of_2(len(weight))
    addend = None if addend is None else addend.contiguous()
    output, at_once = rows.new_empty(rows.shape), max(1, NORM_BLOCK // width)
    kernels.layer_norm[(cdiv(count, at_once),)](
        rows, gradient, addend, sums, weight, bias, output, count, len(weight), epsilon, at_once,
        width,
    )  # fmt: skip
    return output
