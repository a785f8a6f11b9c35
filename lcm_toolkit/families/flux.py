"""FLUX.1-dev. Its guidance was distilled into an input, which its students keep at one value."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from lcm_toolkit.diffusion.guidance import Guidance
from lcm_toolkit.families.base import JOINT_ATTENTION, Condition, rows_of
from lcm_toolkit.families.packed import PackedFamily, positions
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_flux import FewStepPipeline


class Flux(PackedFamily):
    name = "flux"
    pipeline_name = "FluxPipeline"
    text_encoders = ("text_encoder", "text_encoder_2")
    guidance_scale = 3.5
    lora_targets: ClassVar[tuple[str, ...]] = (
        *JOINT_ATTENTION,
        *("net.0.proj", "net.2", "proj_mlp", "proj_out"),
    )
    takes_negative_prompts, reads_guidance = False, True
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        if source.class_name("transformer") != "FluxTransformer2DModel":
            return False
        config = source.config("transformer")  # Fill, Canny and Depth also read an image
        return config.get("out_channels") in (None, config["in_channels"])

    @property
    def is_few_step(self) -> bool:
        return super().is_few_step or not self.config.guidance_embeds  # as schnell is

    def guidance(self, low: float, high: float) -> Guidance:
        return Guidance("baked", low, high)

    def unguided(self, trained_scale: float) -> dict[str, Any]:
        return {"guidance_scale": trained_scale}

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        text, pooled, _ = pipeline.encode_prompt(
            prompts, None, device, max_sequence_length=self.text_length
        )
        return rows_of({"text": text, "pooled": pooled})

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        text = condition["text"]
        output = network(
            x.flatten(2).mT,
            text,
            condition["pooled"],
            timesteps / 1000,
            img_ids=functional.pad(positions(x), (1, 0)).float(),
            txt_ids=torch.zeros(text.shape[1], 3, device=x.device),
            **extra,
        ).sample
        return output.mT.unflatten(2, x.shape[2:])

    def text_summary(self, condition: Condition) -> Tensor:
        return condition["pooled"]
