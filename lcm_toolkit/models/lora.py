"""peft adapters on a frozen network, which then serves as teacher and student at once."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from lcm_toolkit.families.base import LoraFactors
from lcm_toolkit.runtime.sharing import frozen_copy

ADAPTER = "default"


def with_adapters(network: nn.Module, targets: Sequence[str], rank: int, alpha: float) -> Any:
    """A weight-sharing copy with trainable fp32 adapters, started from the global generator."""
    # One name may be that of a layer in some blocks, and of a list of layers in others.
    lists = [k for k, x in network.named_modules() if isinstance(x, nn.ModuleList)]
    excluded = [name for name in lists if name.rpartition(".")[2] in targets]
    config = LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=list(targets), exclude_modules=excluded or None
    )
    adapted = inject_adapter_in_model(config, frozen_copy(network), ADAPTER)
    for factor in adapted.parameters():
        if factor.requires_grad:
            layout = torch.channels_last if factor.ndim == 4 else torch.contiguous_format
            factor.data = factor.data.to(torch.float32, memory_format=layout)
    return adapted


def factor_names(layer: str) -> tuple[str, str]:
    """The names of a layer's two factors, in peft and in checkpoints."""
    return f"{layer}.lora_A.{ADAPTER}.weight", f"{layer}.lora_B.{ADAPTER}.weight"


def factors_of(weights: dict[str, Tensor], alpha: float) -> dict[str, LoraFactors]:
    """Group adapter parameters into one entry per layer."""
    down, up = factor_names("")
    layers = [name.removesuffix(down) for name in weights if name.endswith(down)]
    return {
        layer: LoraFactors(weights[layer + down], weights[layer + up], alpha) for layer in layers
    }
