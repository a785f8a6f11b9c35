"""Frozen DINOv2 features from several depths, as ADD's discriminator reads them."""

from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.runtime.cpu.kernels import use_cpu_kernels

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TAPS = 5


class DinoSource(ModelSource):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.index = {"model": ["transformers", "Dinov2Model"]}
        has_config = (self.folder / "config.json").is_file()
        if not has_config or self.config("model").get("model_type") != "dinov2":
            raise ToolkitError(f"{name} is not a DINOv2 model, such as facebook/dinov2-small.")


class DinoFeatures:
    def __init__(self, name: str, side: int, device: torch.device, dtype: torch.dtype) -> None:
        self.model: Any = DinoSource(name).load("model", dtype).to(device)
        self.width: int = self.model.config.hidden_size
        self._mean, self._std = (
            torch.tensor(values, device=device).view(3, 1, 1)
            for values in (IMAGENET_MEAN, IMAGENET_STD)
        )
        # Positions are fitted to this size once, instead of at every call.
        embeddings = self.model.embeddings
        tokens = torch.empty(1, (side // self.model.config.patch_size) ** 2 + 1, self.width)
        embeddings.position_embeddings.data = embeddings.interpolate_pos_encoding(
            tokens, side, side
        )
        if device.type == "cpu" and dtype == torch.float32:
            use_cpu_kernels(self.model, dtype)

    def __call__(self, pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each tap as (samples, width, patches), and the embedding of the whole image."""
        normal = ((pixels + 1) / 2 - self._mean) / self._std
        output = self.model(normal.to(self.model.dtype), output_hidden_states=True)
        last = len(output.hidden_states) - 1
        taps = (output.hidden_states[last * tap // (TAPS - 1)].float() for tap in range(TAPS))
        return [(x[:, 1:] + x[:, :1]).transpose(1, 2) for x in taps], output.pooler_output.float()
