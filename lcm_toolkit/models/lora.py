"""peft adapters on a frozen U-Net, which then serves as teacher and student at once."""

from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from lcm_toolkit.runtime.twins import frozen_twin

ADAPTER = "default"
# The layers that the published LCM-LoRAs adapt.
TARGETS = (
    *("to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"),
    *("conv1", "conv2", "conv_shortcut", "downsamplers.0.conv", "upsamplers.0.conv"),
    "time_emb_proj",
)


class LoraFactors(NamedTuple):
    """One layer's update is alpha / rank * up @ down."""

    down: Tensor
    up: Tensor
    alpha: float

    def update(self) -> Tensor:
        product = self.up.flatten(1).float() @ self.down.flatten(1).float()
        return (product * (self.alpha / len(self.down))).view(-1, *self.down.shape[1:])


def with_adapters(unet: nn.Module, rank: int, alpha: float) -> Any:
    """A twin with trainable fp32 adapters, which draw their start from the global generator."""
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(TARGETS))
    twin = inject_adapter_in_model(config, frozen_twin(unet), ADAPTER)
    for factor in twin.parameters():
        if factor.requires_grad:
            layout = torch.channels_last if factor.ndim == 4 else torch.contiguous_format
            factor.data = factor.data.to(torch.float32, memory_format=layout)
    return twin


def factors_of(weights: dict[str, Tensor], alpha: float) -> dict[str, LoraFactors]:
    """Group adapter parameters, by their peft names, into one entry per U-Net layer."""
    down, up = f".lora_A.{ADAPTER}.weight", f".lora_B.{ADAPTER}.weight"
    layers = [name.removesuffix(down) for name in weights if name.endswith(down)]
    return {
        layer: LoraFactors(weights[layer + down], weights[layer + up], alpha) for layer in layers
    }
