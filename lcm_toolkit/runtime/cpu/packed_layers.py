"""CPU inference on weights that are in oneDNN's own layout already.

torch rearranges a layer's whole weight at every call, which at batch 1 can take longer than the
arithmetic.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional

from lcm_toolkit.runtime.cpu import winograd
from lcm_toolkit.runtime.cpu.kernels import MIN_WEIGHTS, doubled_by_product, has_product
from lcm_toolkit.runtime.rewrites.layers import FoldedUpsample, is_plain_resnet
from lcm_toolkit.runtime.size import size_of
from lcm_toolkit.runtime.watch import storage_address

NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
MIN_WINOGRAD_POSITIONS, MAX_WINOGRAD_WEIGHTS = 16 * 16, 2**22


class _Packed(nn.Module, ABC):
    """The best layout depends on the input's shape, so the weight is packed again for a new one."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight.detach(), layer.bias
        self._shape: torch.Size | None = None

    @abstractmethod
    def pack(self, weight: Tensor, shape: torch.Size) -> Tensor: ...

    def weight_for(self, inputs: Tensor) -> Tensor:
        if inputs.shape != self._shape:
            with torch.inference_mode(False):
                self.weight, self._shape = (
                    self.pack(self.weight.to_dense(), inputs.shape),
                    inputs.shape,
                )
        return self.weight


class PackedLinear(_Packed):
    def pack(self, weight: Tensor, shape: torch.Size) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight, shape[:-1].numel())

    def forward(self, rows: Tensor) -> Tensor:
        weight = self.weight_for(rows)
        return torch.ops.mkldnn._linear_pointwise(rows, weight, self.bias, *NO_ACTIVATION)


class PackedConv2d(_Packed):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)

    def pack(self, weight: Tensor, shape: torch.Size) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, shape)

    def forward(self, images: Tensor) -> Tensor:
        arguments = (self.weight_for(images), self.bias, *self.geometry, *NO_ACTIVATION)
        return torch.ops.mkldnn._convolution_pointwise(images, *arguments)


class WinogradConv2d(PackedConv2d):
    """Its weight takes four times the memory, which only a large feature map repays."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        self._plain = self.weight
        self._transformed: Tensor | None = None

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:].numel() < MIN_WINOGRAD_POSITIONS:
            return super().forward(images)
        if self._transformed is None:
            self._transformed = winograd.transformed(self._plain)
        return winograd.convolve(images, self._transformed, self.bias)


class InPlaceResnet(ResnetBlock2D):
    """A large new tensor comes from the system page by page, which takes longer than filling it."""

    def forward(self, images: Tensor, temb: Any = None) -> Tensor:
        hidden = self.conv1(functional.silu(self.norm1(images), inplace=True))
        if self.time_emb_proj:
            hidden += self.time_emb_proj(functional.silu(temb))[..., None, None]
        hidden = self.conv2(functional.silu(self.norm2(hidden), inplace=True))
        return hidden.add_(self.conv_shortcut(images) if self.conv_shortcut else images)


def _packed(layer: Any) -> nn.Module:
    if isinstance(layer, nn.Linear):
        return PackedLinear(layer)
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    suits_winograd = (
        geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
        and layer.bias is not None
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() <= MAX_WINOGRAD_WEIGHTS
    )
    return (WinogradConv2d if suits_winograd else PackedConv2d)(layer)


def repays_packing(network: Any, dtype: torch.dtype) -> bool:
    """A small network spends its time in Python, which compiling removes and packing does not."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    can_pack = is_x86 and torch.backends.mkldnn.is_available() and has_product(dtype)
    return can_pack and network.device.type == "cpu" and size_of(network) != "small"


def pack_layers(network: nn.Module) -> set[int]:
    """Replace a copy's large layers, and return the addresses of the weights that they copy."""
    copied = set()
    if is_plain_resnet(network):
        network.__class__ = InPlaceResnet
    elif isinstance(network, FoldedUpsample):
        network.doubled = doubled_by_product
        return set()
    for name, layer in list(network.named_children()):
        is_conv = (
            type(layer) is nn.Conv2d
            and layer.padding_mode == "zeros"
            and isinstance(layer.padding, tuple)
        )
        if (is_conv or type(layer) is nn.Linear) and layer.weight.numel() >= MIN_WEIGHTS:  # type: ignore[operator]
            copied.add(storage_address(layer.weight))
            setattr(network, name, _packed(layer))
        elif not isinstance(layer, LoraLayer):  # a copy shares those with the original
            copied |= pack_layers(layer)
    return copied
