"""A teacher put together from several places: a single file, another VAE, a style LoRA."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers import (
    DDIMScheduler,
)
from diffusers.utils.peft_utils import recurse_remove_peft_layers

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.models.lora import load_lora
from lcm_toolkit.models.single_file import SingleFile
from lcm_toolkit.models.source import ModelSource, digest, lora_file_of
from lcm_toolkit.settings import TeacherSettings

WEIGHTED = ("unet", "vae", "text_encoder", "text_encoder_2")
SD_LATENT_SCALE = 0.18215  # what an old config leaves unsaid


class LoneVae(ModelSource):
    """A VAE's own repository, or the VAE of a pipeline."""

    @cached_property
    def index(self) -> dict[str, Any]:
        return {"vae": ["diffusers", "AutoencoderKL"]}

    def folder_of(self, component: str) -> Path:
        return self.folder / component if self.is_pipeline else self.folder


class Teacher(ModelSource):
    """Its `folder` holds the configs and tokenizers; weights may come from elsewhere."""

    def __init__(self, settings: TeacherSettings) -> None:
        self.settings, path = settings, Path(settings.teacher)
        self.file = SingleFile(path) if path.is_file() else None
        if self.file is None:
            if settings.teacher_config:
                raise ToolkitError("--teacher-config is only for a teacher in a single file.")
            super().__init__(settings.teacher)
        elif self.file.family is None:
            raise ToolkitError(f"{path} is not a whole SD1.x, SD2.x or SDXL base checkpoint.")
        elif not settings.vae and not any(
            key.startswith("first_stage_model.") for key in self.file.keys
        ):
            raise ToolkitError(f"{path} holds no VAE; give one with --vae.")
        else:
            super().__init__(settings.teacher_config or self.file.usual_configs())
            self.index = self.index | {"safety_checker": None, "feature_extractor": None}
        if not self.has("text_encoder") and (
            settings.vae or settings.style_lora or settings.negative_prompt
        ):
            raise ToolkitError("A pixel teacher takes no --vae, --style-lora or --negative-prompt.")
        self._vae: LoneVae | SingleFile | None = None
        if settings.vae:
            self._vae = (
                SingleFile(Path(settings.vae))
                if Path(settings.vae).is_file()
                else LoneVae(settings.vae)
            )

    @cached_property
    def _style(self) -> Path | None:
        return lora_file_of(self.settings.style_lora) if self.settings.style_lora else None

    def load(self, component: str, dtype: torch.dtype = torch.float32) -> Any:
        if component == "scheduler":
            return self._corrected(super().load(component))
        if component == "vae" and isinstance(self._vae, SingleFile):
            return self._vae.load(self, component, dtype)
        if component == "vae" and isinstance(self._vae, LoneVae):
            return self._fitted(self._vae.load(component, dtype))
        if component not in WEIGHTED:
            return super().load(component, dtype)
        styled = self._style and component != "vae"
        working = torch.float32 if styled else dtype
        model = (
            self.file.load(self, component, working)
            if self.file
            else super().load(component, working)
        )
        # diffusers' own `to` warns about every cast.
        return torch.nn.Module.to(self._with_style(model, component), dtype) if styled else model

    def weights_digest(self, component: str) -> str:
        if component == "vae" and self._vae:
            return (
                self._vae.digest
                if isinstance(self._vae, SingleFile)
                else self._vae.fingerprint("vae")
            )
        own = self.file.digest if self.file else super().weights_digest(component)
        if self._style and component != "vae":
            return f"{own}+{self.settings.style_weight}*{digest([self._style])}"
        return own

    def _corrected(self, scheduler: Any) -> Any:
        chosen = {
            "prediction_type": self.settings.prediction_type,
            "rescale_betas_zero_snr": self.settings.zero_snr,
        }
        changes = self.file.prediction() if self.file else {}
        changes |= {name: value for name, value in chosen.items() if value is not None}
        if not changes:
            return scheduler
        # SD1.5's own scheduler class knows nothing of zero SNR.
        kind = DDIMScheduler if changes.get("rescale_betas_zero_snr") else type(scheduler)
        config = {k: v for k, v in scheduler.config.items() if k != "_use_default_values"}
        return kind.from_config(config | changes)

    def _fitted(self, vae: Any) -> Any:
        """The U-Net decides how latents are scaled, whatever another VAE's config says."""
        own = self.config("vae")
        shape = (len(own["block_out_channels"]), own.get("latent_channels", 4))
        if (len(vae.config.block_out_channels), vae.config.latent_channels) != shape:
            raise ToolkitError(f"The latents of {self.settings.vae} do not fit this teacher.")
        vae.register_to_config(scaling_factor=own.get("scaling_factor", SD_LATENT_SCALE))
        return vae

    def _with_style(self, model: Any, component: str) -> Any:
        assert self._style
        for layer in load_lora(self, self._style, model, component).values():
            layer.scale_layer(self.settings.style_weight)
            layer.merge()
        recurse_remove_peft_layers(model)
        vars(model).pop("peft_config", None)
        model._hf_peft_config_loaded = False
        return model.requires_grad_(False)
