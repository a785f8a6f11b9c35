"""LoRA layers for training, in fewer passes over memory than peft's take.

The update is never merged: added to a half-precision weight, a small one would round away.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

type Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class _AdaptedProduct(torch.autograd.Function):
    """rows @ (weight + up @ down).T + bias. The update is added in place, both ways."""

    @staticmethod
    def forward(context: Any, rows: Tensor, down: Tensor, up: Tensor, layer: Any) -> Tensor:
        narrow = rows @ down.T
        context.save_for_backward(rows, narrow, down, up)
        context.save_for_forward(down, up)
        context.layer = layer
        return layer.product(rows, layer.weight, layer.bias).addmm_(narrow, up.T)

    @staticmethod
    def jvp(context: Any, change: Tensor, *constant: Any) -> Tensor:
        (down, up), layer = context.saved_tensors, context.layer
        return layer.product(change, layer.weight, None).addmm_(change @ down.T, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, narrow, down, up), layer = context.saved_tensors, context.layer
        narrow_gradient, of_rows = gradient @ up, None
        if context.needs_input_grad[0]:
            of_rows = layer.product(gradient, layer.weight.T, None).addmm_(narrow_gradient, down)
        if not context.needs_input_grad[1]:
            return of_rows, None, None, None
        return of_rows, narrow_gradient.T @ rows, gradient.T @ narrow, None


def _scaled(up: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return (up if scale == 1 else up * scale).to(dtype)


class LowRankLinear(nn.Module):
    """One adapted layer, or several on one input whose frozen weights have been stacked."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        downs: Sequence[nn.Parameter],
        ups: Sequence[nn.Parameter],
        scale: float,
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.scale = nn.Parameter(weight.flatten(1), False), bias, scale
        self.downs, self.ups = nn.ParameterList(downs), nn.ParameterList(ups)
        self.product: Product = functional.linear

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = self.weight.dtype
        if len(self.downs) == 1:
            down, up = self.downs[0].flatten(1), self.ups[0].flatten(1)
        else:
            down, up = torch.cat(list(self.downs)), torch.block_diag(*self.ups)
        rows = inputs.to(dtype).flatten(0, -2)
        output = _AdaptedProduct.apply(rows, down.to(dtype), _scaled(up, self.scale, dtype), self)
        return output.unflatten(0, inputs.shape[:-1])


class OnPixels(nn.Module):
    """A linear layer in the place of a 1x1 convolution."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class LowRankConv(nn.Module):
    def __init__(self, base: nn.Conv2d, down: nn.Parameter, up: nn.Parameter, scale: float) -> None:
        super().__init__()
        self.base, self.down, self.up, self.scale = base, down, up, scale

    def forward(self, images: Tensor) -> Tensor:
        base, images = self.base, images.to(self.base.weight.dtype)
        narrow = functional.conv2d(
            images, self.down.to(images.dtype), None, base.stride, base.padding
        )
        return self.updated(base(images), narrow)

    def updated(self, output: Tensor, narrow: Tensor) -> Tensor:
        output, narrow = output.permute(0, 2, 3, 1), narrow.permute(0, 2, 3, 1)
        up = _scaled(self.up.flatten(1), self.scale, output.dtype)
        total = torch.addmm(output.flatten(0, 2), narrow.flatten(0, 2), up.T)
        return total.view(output.shape).permute(0, 3, 1, 2)


def low_rank(base: Any, down: nn.Parameter, up: nn.Parameter, scale: float) -> nn.Module:
    if isinstance(base, nn.Conv2d) and (base.kernel_size, base.stride) != ((1, 1), (1, 1)):
        return LowRankConv(base, down, up, scale)
    linear = LowRankLinear(base.weight, base.bias, [down], [up], scale)
    return OnPixels(linear) if isinstance(base, nn.Conv2d) else linear
