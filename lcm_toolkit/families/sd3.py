"""Stable Diffusion 3 and 3.5."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lcm_toolkit.families.base import Condition, Family, rows_of
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_sd3 import FewStepPipeline

# CLIP's tokens and T5's, as its pipeline pads them.
TEXT_TOKENS = 77 + 256


class StableDiffusion3(Family):
    name = "sd3"
    pipeline_name = "StableDiffusion3Pipeline"
    text_encoders = ("text_encoder", "text_encoder_2", "text_encoder_3")
    guidance_scale = 7.0
    lora_targets: ClassVar[tuple[str, ...]] = (
        *Family.lora_targets,
        *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "net.0.proj", "net.2"),
    )
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.class_name("transformer") == "SD3Transformer2DModel"

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        # Without T5, the pipeline asks the network how wide its zeros must be.
        vars(pipeline)["transformer"] = self.skeleton
        text, _, pooled, _ = pipeline.encode_prompt(
            prompts, None, None, device, do_classifier_free_guidance=False
        )
        return rows_of({"text": text, "pooled": pooled})

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        return network(x, condition["text"], condition["pooled"], timesteps).sample

    def teacher_times(self, steps: int, resolution: int) -> Tensor:
        """Its pipeline spaces its steps between ends that are shifted already."""
        self.schedule.scheduler.set_timesteps(steps)
        return self.schedule.scheduler.sigmas[:-1].double()

    def text_summary(self, condition: Condition) -> Tensor:
        return condition["pooled"]

    def feature_tap(self, network: Any) -> Any:
        return network.transformer_blocks[(len(network.transformer_blocks) - 1) // 2]

    def feature_map(self, output: Any, x: Tensor) -> Tensor:
        return super().feature_map(output[1], x)  # the text's tokens come first

    def tokens(self, resolution: int) -> int:
        return super().tokens(resolution) + TEXT_TOKENS

    def condition_size(self) -> int:
        return TEXT_TOKENS * self.config.joint_attention_dim
