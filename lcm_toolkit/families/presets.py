"""Networks that start from nothing: `--model PRESET`."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.scratch_unet import ScratchUNet
from lcm_toolkit.families.sit import ScratchSiT
from lcm_toolkit.loaders.source import LoneModel, ModelSource, Variants

USUAL_SIDE = 32


class Preset(ModelSource):
    """It has no files. Each network that it loads starts from the global generator."""

    has_flow_map_scheduler = True

    def __init__(
        self,
        name: str,
        resolution: int | None,
        channels: int,
        classes: list[str],
        vae: str | None = None,
        latent_shift: float | None = None,
    ) -> None:
        self.name, self.repo_id, self.variants = name, None, Variants()
        if vae and Path(vae).is_file():
            raise ToolkitError("With --model, --vae is a Hub id or a folder, not a single file.")
        self._vae = LoneModel(vae, "vae", "AutoencoderKL", self.variants) if vae else None
        self.index = dict(self._vae.index) if self._vae else {}
        if self._vae:
            channels = self._vae.config("vae").get("latent_channels", 4)
            if latent_shift is None:
                latent_shift = self._vae.config("vae").get("shift_factor")
        self.training = {"classes": classes, "latent_shift": latent_shift or 0.0}
        side = max(1, resolution // self.downscale()) if resolution else USUAL_SIDE
        for family in (ScratchUNet, ScratchSiT):
            if config := family.preset(name, side):
                self.index[family.component] = family.network_entry
                break
        else:
            raise ToolkitError(
                f"There is no --model {name}; use unet-tiny, unet-cifar, or a SiT such as sit-b/2."
            )
        self._config = config | {
            "in_channels": channels,
            "out_channels": channels,
            "num_class_embeds": len(classes) + 1 if classes else None,
        }

    def config(self, component: str) -> dict[str, Any]:
        return self._vae.config(component) if self._vae and component == "vae" else self._config

    def load(self, component: str, dtype: torch.dtype = torch.float32) -> Any:
        if self._vae and component == "vae":
            return self._vae.load(component, dtype)
        return self.component_class(component)(**self._config).requires_grad_(False).eval()

    def weights_digest(self, component: str) -> str:
        return hashlib.sha256(json.dumps(self._config, sort_keys=True).encode()).hexdigest()

    def fingerprint(self, *components: str) -> str:  # type: ignore[override]
        return self._vae.fingerprint("vae") if self._vae and components else ""
