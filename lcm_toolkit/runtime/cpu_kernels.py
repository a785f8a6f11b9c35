"""Faster fp32 products for large frozen layers on a CPU.

torch sends fp32 matrix products to MKL, which is at half speed on AMD processors, and it
rearranges a convolution's whole weight at every call, which on a U-Net's small inner feature maps
takes longer than the arithmetic. Both become oneDNN matrix products here.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lcm_toolkit.runtime.low_rank import LowRankLinear

MIN_WEIGHTS = 100_000
# Above this many positions in a batch, a real convolution repays its rearranging.
MAX_POSITIONS = 256


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, context.weight.T, None), None, None


class FrozenLinear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        return _FrozenProduct.apply(rows, self.weight, self.bias)


class FrozenConv2d(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        side, (count, _, height, width) = self.kernel_size[0], images.shape
        if side > 1 and count * height * width > MAX_POSITIONS:
            return super().forward(images)
        rows = images.permute(0, 2, 3, 1)
        if side > 1:
            padded = functional.pad(rows, (0, 0, 1, 1, 1, 1))
            shifts = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
            rows = torch.cat(shifts, dim=-1)
        matrix = self.weight.permute(0, 2, 3, 1).flatten(1)  # a view, for channels-last weights
        return _FrozenProduct.apply(rows, matrix, self.bias).permute(0, 3, 1, 2)


def use_cpu_kernels(network: nn.Module) -> None:
    """For a network that is on the CPU and computes in fp32."""
    if not torch.backends.mkldnn.is_available():
        return
    for layer in network.modules():
        weight = layer._parameters.get("weight")
        if weight is None or weight.requires_grad or weight.numel() < MIN_WEIGHTS:
            continue
        if type(layer) is nn.Linear:
            layer.__class__ = FrozenLinear
        elif isinstance(layer, LowRankLinear):
            layer.product = _product
        elif type(layer) is nn.Conv2d and _keeps_size(layer):
            layer.__class__ = FrozenConv2d


def _keeps_size(conv: nn.Conv2d) -> bool:
    plain = (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == (
        (1, 1),
        (1, 1),
        1,
        "zeros",
    )
    return plain and (conv.kernel_size, conv.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
