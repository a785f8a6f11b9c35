"""Faster products on a CPU.

torch sends fp32 matrix products to MKL, which is at half speed on AMD processors, and it
rearranges a convolution's whole weight at every call, which on small feature maps
takes longer than the arithmetic. Both become oneDNN matrix products here.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lcm_toolkit.runtime.rewrites.layers import FoldedUpsample, doubled
from lcm_toolkit.runtime.rewrites.low_rank import LowRankLinear

# Multiplications below which oneDNN's start-up costs more than it saves.
MIN_WORK = 2_000_000
# Convolutions of fewer weights stay as they are.
MIN_WEIGHTS = 100_000
# Above this many positions in a batch, a real convolution repays its rearranging.
MAX_POSITIONS = 256
# Kernel size, padding and stride.
USUAL_SHAPES = (((1, 1), (0, 0), (1, 1)), ((3, 3), (1, 1), (1, 1)), ((3, 3), (1, 1), (2, 2)))


@cache
def has_product(dtype: torch.dtype) -> bool:
    is_bf16 = dtype == torch.bfloat16
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() if is_bf16 else dtype == torch.float32


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not has_product(rows.dtype) or rows.numel() * len(weight) < MIN_WORK:
        # Given rows that are not contiguous, torch would copy the weight for every one.
        return functional.linear(rows.contiguous(), weight, bias)
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        context.save_for_forward(weight)
        context.set_materialize_grads(False)  # or `jvp` would be handed a weight of zeros
        return _product(rows, weight, bias)

    @staticmethod
    def jvp(context: Any, change: Tensor, *constant: Any) -> Tensor:
        return _product(change, context.saved_tensors[0], None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = context.saved_tensors, context.needs_input_grad
        flat = gradient.reshape(-1, len(weight))
        return (
            _product(gradient, weight.T, None) if wanted[0] else None,
            _product(flat.T, rows.reshape(len(flat), -1).T, None) if wanted[1] else None,
            flat.sum(0) if wanted[2] else None,
        )


class CpuLinear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        if rows.numel() * len(self.weight) < MIN_WORK:
            return super().forward(rows)
        return _Product.apply(rows.to(self.weight.dtype), self.weight, self.bias)


class FrozenConv2d(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        side, (count, _, height, width) = self.kernel_size[0], images.shape
        stride = self.stride[0]
        if side > 1 and count * height * width > MAX_POSITIONS * stride**2:
            return super().forward(images)
        rows = images.to(self.weight.dtype).permute(0, 2, 3, 1)
        if side > 1:
            padded = functional.pad(rows, (0, 0, 1, 1, 1, 1))
            shifts = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
            rows = torch.cat([shift[:, ::stride, ::stride] for shift in shifts], dim=-1)
        matrix = self.weight.permute(0, 2, 3, 1).flatten(1)  # a view, for channels-last weights
        return _Product.apply(rows, matrix, self.bias).permute(0, 3, 1, 2)


def doubled_by_product(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each pixel gives a 4x4 patch, and the patches are added where they overlap."""
    count, _, height, width = images.shape
    if count * height * width > MAX_POSITIONS:
        return doubled(images, weight, bias)
    rows, matrix = images.flatten(2).mT, weight.permute(0, 2, 3, 1).flatten(1).T
    patches = _Product.apply(rows, matrix, None).unflatten(2, (16, -1)).permute(0, 3, 2, 1)
    output = functional.fold(patches.flatten(1, 2), (2 * height, 2 * width), 4, padding=1, stride=2)
    output = output.contiguous(memory_format=torch.channels_last)
    return output if bias is None else output + bias[:, None, None]


def use_cpu_kernels(network: nn.Module, dtype: torch.dtype) -> None:
    """For a network that is on the CPU and computes in `dtype`."""
    if not torch.backends.mkldnn.is_available():
        return
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == dtype:
            layer.__class__ = CpuLinear
        elif isinstance(layer, LowRankLinear):
            layer.product = _product
        elif isinstance(layer, FoldedUpsample) and _is_large_and_frozen(layer.weight):
            layer.doubled = doubled_by_product
        elif type(layer) is nn.Conv2d and _is_large_and_frozen(layer.weight) and _is_usual(layer):
            layer.__class__ = FrozenConv2d


def _is_large_and_frozen(weight: Tensor) -> bool:
    return weight.numel() >= MIN_WEIGHTS and not weight.requires_grad


def _is_usual(conv: nn.Conv2d) -> bool:
    plain = (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
    return plain and (conv.kernel_size, conv.padding, conv.stride) in USUAL_SHAPES
