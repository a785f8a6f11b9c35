"""Stable Diffusion 3 and 3.5."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lcm_toolkit.families.base import JOINT_ATTENTION, Condition, Family, rows_of
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_sd3 import FewStepPipeline

CLIP_TOKENS = 77


class StableDiffusion3(Family):
    name = "sd3"
    pipeline_name = "StableDiffusion3Pipeline"
    text_encoders = ("text_encoder", "text_encoder_2", "text_encoder_3")
    guidance_scale = 7.0
    # With its modulation by time and its output layer, which one-step images gain from.
    lora_targets: ClassVar[tuple[str, ...]] = (
        *JOINT_ATTENTION,
        *("net.0.proj", "net.2", "norm1.linear", "proj_out"),
    )
    usual_text_length = 256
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
            prompts,
            None,
            None,
            device,
            do_classifier_free_guidance=False,
            max_sequence_length=self.text_length,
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

    def tokens(self, resolution: int) -> int:
        return super().tokens(resolution) + CLIP_TOKENS

    def condition_size(self) -> int:
        return (CLIP_TOKENS + self.text_length) * self.config.joint_attention_dim
