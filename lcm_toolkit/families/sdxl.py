"""Stable Diffusion XL, the base model."""

from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.base import TIME_IDS, Condition, LoraFactors, rows_of
from lcm_toolkit.families.ldm_names import diffusers_reads_ldm_paths, ldm_path
from lcm_toolkit.families.sd import StableDiffusion
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_sdxl import FewStepPipeline


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    pipeline_name = "StableDiffusionXLPipeline"
    text_encoders = ("text_encoder", "text_encoder_2")
    custom_pipeline = FewStepPipeline

    @property
    def title(self) -> str:
        return "SDXL"

    @classmethod
    def skipped_text_layers(cls, source: ModelSource, clip_skip: int) -> int:
        if clip_skip > 2:
            raise ToolkitError("SDXL always reads at --clip-skip 2, and takes no higher one.")
        return 0

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        text, _, pooled, _ = pipeline.encode_prompt(
            prompts, device=device, do_classifier_free_guidance=False
        )
        if negative and not any(prompts) and pipeline.config.force_zeros_for_empty_prompt:
            text, pooled = torch.zeros_like(text), torch.zeros_like(pooled)
        return rows_of({"text": text, "pooled": pooled})

    def prompt_options(self) -> Any:
        return self.source.index.get("force_zeros_for_empty_prompt")

    def text_summary(self, condition: Condition) -> Tensor:
        return condition["pooled"]

    def arguments(self, condition: Condition) -> dict[str, Any]:
        added = {"text_embeds": condition["pooled"], "time_ids": condition[TIME_IDS]}
        return super().arguments(condition) | {"added_cond_kwargs": added}

    def lora_tensors(self, layers: dict[str, LoraFactors]) -> dict[str, Tensor]:
        """A1111 drops an SDXL layer under any but its LDM path."""
        if diffusers_reads_ldm_paths(self.config):
            layers = {ldm_path(path, self.config): factors for path, factors in layers.items()}
        return super().lora_tensors(layers)

    def kohya_family(self) -> dict[str, str]:
        return {"ss_base_model_version": "sdxl_base_v1-0"}
