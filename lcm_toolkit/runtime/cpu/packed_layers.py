"""CPU inference on weights that are in oneDNN's own layout already.

torch rearranges a layer's whole weight at every call, which at batch 1 can take longer than the
arithmetic.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lcm_toolkit.runtime.cpu.kernels import MIN_WEIGHTS, has_product
from lcm_toolkit.runtime.size import size_of
from lcm_toolkit.runtime.watch import storage_address

NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")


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


def repays_packing(network: Any, dtype: torch.dtype) -> bool:
    """A small network spends its time in Python, which compiling removes and packing does not."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    can_pack = is_x86 and torch.backends.mkldnn.is_available() and has_product(dtype)
    return can_pack and network.device.type == "cpu" and size_of(network) != "small"


def pack_layers(network: nn.Module) -> set[int]:
    """Replace a copy's large layers, and return the addresses of the weights that they copy."""
    copied = set()
    for name, layer in list(network.named_children()):
        is_conv = (
            type(layer) is nn.Conv2d
            and layer.padding_mode == "zeros"
            and isinstance(layer.padding, tuple)
        )
        if (is_conv or type(layer) is nn.Linear) and layer.weight.numel() >= MIN_WEIGHTS:  # type: ignore[operator]
            copied.add(storage_address(layer.weight))
            setattr(network, name, (PackedConv2d if is_conv else PackedLinear)(layer))  # type: ignore[arg-type]
        elif not isinstance(layer, LoraLayer):  # a copy shares those with the original
            copied |= pack_layers(layer)
    return copied
