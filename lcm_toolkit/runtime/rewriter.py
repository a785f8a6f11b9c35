"""How a family's networks are prepared for running."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lcm_toolkit.runtime.attention import Kernel, set_attention


class Rewriter:
    """This one runs plain diffusers and peft modules as they are. `rewrites/` has a faster one.

    `live` weights are those that training changes. With `fuse`, Triton kernels may be used.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        kernel: Kernel = functional.scaled_dot_product_attention,
        fuse: bool = False,
        live: Iterable[nn.Parameter] = (),
    ) -> None:
        self.dtype, self.kernel, self.fuse, self.live = dtype, kernel, fuse, set(live)

    @staticmethod
    def can_fuse(device: torch.device) -> bool:
        return False

    @staticmethod
    def place(network: Any, device: torch.device, constant: bool = False) -> Any:
        """Move a network to the device. A `constant` one's weights will never change."""
        return network.to(device)

    def unfused(self) -> Rewriter:
        """One that keeps to torch's own kernels, which can be differentiated in forward mode."""
        plain = copy.copy(self)
        plain.kernel, plain.fuse = functional.scaled_dot_product_attention, False
        return plain

    def rewrite(self, network: nn.Module) -> Any:
        """A network that computes the same, from the same live weights."""
        return network

    def for_training(self, network: nn.Module) -> Any:
        network = self.rewrite(network)
        set_attention(network, self.kernel)
        return network
