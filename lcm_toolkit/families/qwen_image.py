"""Qwen-Image. Its VAE is a video model's, given one frame."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.families.base import JOINT_ATTENTION, Condition, unpadded
from lcm_toolkit.families.packed import PackedFamily
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_qwen_image import FewStepPipeline
from lcm_toolkit.pipelines.scheduling_flow_map import per_sample


class QwenImage(PackedFamily):
    name = "qwen-image"
    pipeline_name = "QwenImagePipeline"
    guidance_scale = 4.0
    lora_targets: ClassVar[tuple[str, ...]] = (*JOINT_ATTENTION, "net.0.proj", "net.2")
    vae_takes_frames, has_fixed_shapes = True, False
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        is_editor = source.has("processor")
        return source.class_name("transformer") == "QwenImageTransformer2DModel" and not is_editor

    @cached_property
    def downscale(self) -> int:
        return 2 ** len(self.source.config("vae")["temperal_downsample"]) * self.latent_patch

    @property
    def vae_width(self) -> int:
        return self.source.config("vae")["base_dim"]

    def guided(
        self, without: Estimate, given: Estimate, scale: Tensor, x: Tensor, t: Tensor
    ) -> Estimate:
        """Each token's guided velocity keeps the length of its conditional one."""
        plain = super().guided(without, given, scale, x, t)
        velocity, conditional = plain.noise - plain.clean, given.noise - given.clean
        lengths = [y.norm(dim=1, keepdim=True) for y in (conditional, velocity)]
        velocity = velocity * lengths[0] / lengths[1].clamp(min=1e-12)
        clean = x - per_sample(t, x) * velocity
        return Estimate(clean, clean + velocity)

    def guided_call(self, scale: float, negative_prompt: Any) -> dict[str, Any]:
        return {"true_cfg_scale": scale, "negative_prompt": negative_prompt}

    def unguided(self, trained_scale: float) -> dict[str, Any]:
        return {"true_cfg_scale": 1.0}

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        text, mask = pipeline.encode_prompt(prompts, device, max_sequence_length=self.text_length)
        if mask is not None:
            text = [row[kept] for row, kept in zip(text, mask.bool(), strict=True)]
        return unpadded(text)

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        shapes = [[(1, *x.shape[2:])]] * len(x)
        inputs = (x.flatten(2).mT, condition["text"], condition["mask"], timesteps / 1000, shapes)
        return network(*inputs).sample.mT.unflatten(2, x.shape[2:])
