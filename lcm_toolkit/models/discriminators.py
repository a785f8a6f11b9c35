"""The small trainable networks that tell real images from a student's. All compute in fp32."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

NORM_GROUP, PROJECTED_WIDTH, WIDE_KERNEL = 8, 64, 9
FIRST_POWER_ITERATIONS = 15


class SpectralConv(nn.Conv1d):
    """Circular, and divided by its largest singular value.

    Unlike torch's version, it refines that value when told to, so batches cannot influence it.
    """

    direction: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int, bias: bool) -> None:
        super().__init__(inputs, outputs, kernel, bias=bias)
        self.register_buffer("direction", torch.randn(outputs))
        for _ in range(FIRST_POWER_ITERATIONS):
            self.refine()

    @torch.no_grad()
    def refine(self) -> None:
        matrix = self.weight.flatten(1)
        functional.normalize(matrix @ (self.direction @ matrix), dim=0, out=self.direction)

    def forward(self, tokens: Tensor) -> Tensor:
        reach, largest = self.kernel_size[0] // 2, (self.direction @ self.weight.flatten(1)).norm()
        tokens = functional.pad(tokens, (reach, reach), "circular") if reach else tokens
        return functional.conv1d(tokens / largest, self.weight, self.bias)


class HeadBlock(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.conv = SpectralConv(width, width, kernel, bias=False)
        self.norm = nn.BatchNorm1d(width, track_running_stats=False)

    def forward(self, tokens: Tensor) -> Tensor:
        groups = self.conv(tokens).tensor_split(math.ceil(len(tokens) / NORM_GROUP))
        return functional.leaky_relu(torch.cat([self.norm(group) for group in groups]), 0.2)


class FeatureHead(nn.Module):
    """StyleGAN-T's head (arXiv 2301.09515): a logit per token, projected on the condition."""

    def __init__(self, width: int, condition_width: int) -> None:
        super().__init__()
        self.first, self.wide = HeadBlock(width, 1), HeadBlock(width, WIDE_KERNEL)
        self.last = SpectralConv(width, PROJECTED_WIDTH, 1, bias=True)
        self.condition = nn.Linear(condition_width, PROJECTED_WIDTH)

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        hidden = self.first(tokens)
        hidden = self.last((hidden + self.wide(hidden)) / math.sqrt(2))
        return (hidden * self.condition(condition)[..., None]).sum(1) / math.sqrt(PROJECTED_WIDTH)


class BottleneckHead(nn.Sequential):
    """DMD2's head on a denoiser's inner features. It pools at the end, and so takes any size."""

    def __init__(self, width: int) -> None:
        layers: list[nn.Module] = []
        for _ in range(2):
            layers += [nn.Conv2d(width, width, 3, 2, 1), nn.GroupNorm(1, width), nn.SiLU()]
        super().__init__(*layers, nn.Conv2d(width, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.float()).mean((1, 2, 3))
