"""peft adapters on a frozen U-Net, which then serves as teacher and student at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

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


class Adapters:
    """Adds trainable fp32 adapters to `unet`, drawing their start from the global generator."""

    def __init__(self, unet: nn.Module, rank: int, alpha: float) -> None:
        inject_adapter_in_model(
            LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(TARGETS)), unet, ADAPTER
        )
        self.layers = [module for module in unet.modules() if isinstance(module, LoraLayer)]
        for layer in self.layers:
            layer.lora_A.to(torch.float32)
            layer.lora_B.to(torch.float32)
            layer.cast_input_dtype_enabled = False  # autocast does it, without an fp32 copy

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Compute as the teacher. peft's own switch also walks every parameter, twice a step."""
        for layer in self.layers:
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self.layers:
                layer._disable_adapters = False


def factors_of(weights: dict[str, Tensor], alpha: float) -> dict[str, LoraFactors]:
    """Group adapter parameters, by their peft names, into one entry per U-Net layer."""
    down, up = f".lora_A.{ADAPTER}.weight", f".lora_B.{ADAPTER}.weight"
    layers = [name.removesuffix(down) for name in weights if name.endswith(down)]
    return {
        layer: LoraFactors(weights[layer + down], weights[layer + up], alpha) for layer in layers
    }
