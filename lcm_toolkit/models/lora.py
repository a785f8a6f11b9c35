"""peft adapters on a frozen U-Net, which then serves as teacher and student at once."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.models.source import ModelSource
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


def factor_names(layer: str) -> tuple[str, str]:
    """The names of a layer's two factors, in peft and in checkpoints."""
    return f"{layer}.lora_A.{ADAPTER}.weight", f"{layer}.lora_B.{ADAPTER}.weight"


def factors_of(weights: dict[str, Tensor], alpha: float) -> dict[str, LoraFactors]:
    """Group adapter parameters into one entry per U-Net layer."""
    down, up = factor_names("")
    layers = [name.removesuffix(down) for name in weights if name.endswith(down)]
    return {
        layer: LoraFactors(weights[layer + down], weights[layer + up], alpha) for layer in layers
    }


def load_lora(source: ModelSource, file: Path, model: Any, component: str) -> dict[str, Any]:
    """Put a LoRA file of any layout that diffusers reads on `model`; return its layers by path."""
    loader = StableDiffusionXLPipeline if source.has("text_encoder_2") else StableDiffusionPipeline
    mismatch = f"The LoRA {file} does not fit this teacher"
    try:
        layout = SimpleNamespace(layers_per_block=source.config("unet").get("layers_per_block", 2))
        weights, alphas, metadata = loader.lora_state_dict(
            file.parent, weight_name=file.name, unet_config=layout, return_lora_metadata=True
        )
        if component == "unet":
            loader.load_lora_into_unet(weights, alphas, model, metadata=metadata)
        elif any(key.startswith(f"{component}.") for key in weights):
            loader.load_lora_into_text_encoder(weights, alphas, model, component, metadata=metadata)
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise ToolkitError(f"{mismatch}: {first_line(error)}.") from error
    layers = {path: x for path, x in model.named_modules() if isinstance(x, BaseTunerLayer)}
    if component == "unet" and not layers:
        raise ToolkitError(f"{mismatch}: none of its layers were found.")
    return layers
