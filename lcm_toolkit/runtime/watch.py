"""Noticing, in well under a millisecond per thousand layers, that a network has been changed."""

import copy
from typing import Any

import torch
from torch import nn

PROBED_VALUES = 16
# Edited in place when layers, hooks or peft's adapters come and go.
CONTAINERS = (
    *("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks"),
    *("scaling", "merged_adapters"),
)


class Watch:
    def __init__(self, network: nn.Module) -> None:
        self._live: list[Any] = []
        for module in network.modules():
            attributes = vars(module)
            self._live += [attributes[name] for name in CONTAINERS if name in attributes]
            if module._modules and not isinstance(module, nn.ModuleDict | nn.ModuleList):
                self._live.append(attributes)  # switches such as FreeU, tiling, disabled adapters
        self._then = [copy.copy(container) for container in self._live]
        self._parameters = list(network.parameters())
        self._versioned = [p for p in self._parameters if not p.is_inference()]
        self._stamps = self._stamp()
        # Edits through `.data`, as in fusing or hot-swapping a LoRA, leave no stamp. Values tell.
        self._probes = [
            p.detach().as_strided([min(PROBED_VALUES, p.numel())], [1]) for p in self._parameters
        ]
        self._values = torch.cat(self._probes).nan_to_num()

    def _stamp(self) -> list[int]:
        return [
            *map(torch.Tensor.data_ptr, self._parameters),
            *(p._version for p in self._versioned),
        ]

    def changed(self) -> bool:
        try:
            if self._live != self._then:
                return True
        except RuntimeError:  # comparing a replaced tensor with its predecessor
            return True
        if self._stamp() != self._stamps:
            return True
        return not torch.equal(torch.cat(self._probes).nan_to_num(), self._values)
