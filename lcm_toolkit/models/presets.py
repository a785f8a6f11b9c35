"""Networks that start from nothing: `--model PRESET`."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DConditionModel

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.models.source import LoneModel, ModelSource, Variants
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.pipelines.sit import SiT

# Width, depth and heads. All but t are DiT's.
SIT_SIZES = {
    "t": (96, 3, 3),
    "s": (384, 12, 6),
    "b": (768, 12, 12),
    "l": (1024, 24, 16),
    "xl": (1152, 28, 16),
}
UNETS: dict[str, dict[str, Any]] = {
    "unet-tiny": {
        "block_out_channels": (16, 32, 32),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 32,
        "down_block_types": ("DownBlock2D",) * 3,
        "up_block_types": ("UpBlock2D",) * 3,
    },
    # The shape of DDPM++, which the papers train on CIFAR-10.
    "unet-cifar": {
        "block_out_channels": (256, 256, 256),
        "layers_per_block": 4,
        "time_embedding_dim": 512,
        "attention_head_dim": 256,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    },
}
USUAL_SIDE = 32


class Preset(ModelSource):
    """It has no files. Each network that it loads starts from the global generator."""

    def __init__(self, settings: Any, classes: list[str]) -> None:
        self.name, self.repo_id, self.classes = settings.model, None, classes
        if settings.vae and Path(settings.vae).is_file():
            raise ToolkitError("With --model, --vae is a Hub id or a folder, not a single file.")
        self.variants, self.latent_shift = Variants(), settings.latent_shift
        self._vae = LoneModel(settings.vae, "vae", self.variants) if settings.vae else None
        self.index = self._vae.index if self._vae else {}
        channels, downscale = settings.channels or 3, self.downscale()
        if self._vae:
            channels = self._vae.config("vae").get("latent_channels", 4)
            if self.latent_shift is None:
                self.latent_shift = self._vae.config("vae").get("shift_factor")
        self._config: dict[str, Any] = {
            "sample_size": max(1, (settings.resolution or USUAL_SIDE * downscale) // downscale),
            "in_channels": channels,
            "out_channels": channels,
            "num_class_embeds": len(classes) + 1 if classes else None,
        }
        if self.name in UNETS:
            self._config |= UNETS[self.name] | {"mid_block_type": "UNetMidBlock2D"}
        else:
            size, _, patch = self.name.removeprefix("sit-").partition("/")
            self._config |= dict(zip(("width", "depth", "heads"), SIT_SIZES[size], strict=True))
            # A picture below one patch gets as far as the check of the resolution.
            side = max(int(patch), self._config["sample_size"])
            self._config |= {"patch_size": int(patch), "sample_size": side}

    def component_class(self, component: str) -> Any:
        if component == "unet":
            return UNet2DConditionModel if self.name in UNETS else SiT
        return super().component_class(component)

    def config(self, component: str) -> dict[str, Any]:
        return self._vae.config(component) if self._vae and component == "vae" else self._config

    def load(self, component: str, dtype: torch.dtype = torch.float32) -> Any:
        if self._vae and component == "vae":
            return self._vae.load(component, dtype)
        return self.component_class("unet")(**self._config).requires_grad_(False).eval()

    def weights_digest(self, component: str) -> str:
        return hashlib.sha256(json.dumps(self._config, sort_keys=True).encode()).hexdigest()

    def fingerprint(self, *components: str) -> str:  # type: ignore[override]
        return self._vae.fingerprint("vae") if self._vae and components else ""


def source_of(settings: Any) -> ModelSource:
    """What a run's student starts from."""
    return Teacher(settings) if settings.teacher else Preset(settings, settings.classes or [])
