"""FLUX.2 klein. Its latents are the VAE's, with each 2x2 patch folded into channels."""

import math
from functools import cached_property
from typing import Any, ClassVar

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor
from torch.nn import functional

from lcm_toolkit.diffusion.schedule import shifted_times
from lcm_toolkit.families.base import Condition, Family, rows_of
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_flux2 import FewStepPipeline

TEXT_TOKENS = 512


class Flux2Klein(Family):
    name = "flux2-klein"
    pipeline_name = "Flux2KleinPipeline"
    guidance_scale = 4.0
    # `to_out` is a layer in single blocks, and holds one in double blocks.
    lora_targets: ClassVar[tuple[str, ...]] = (
        *Family.lora_targets,
        *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "linear_in", "linear_out"),
        *("to_qkv_mlp_proj", "to_out"),
    )
    latent_patch = 2
    takes_negative_prompts = False
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        parts = source.class_name("transformer"), source.class_name("text_encoder")
        return parts == ("Flux2Transformer2DModel", "Qwen3ForCausalLM")

    @property
    def is_few_step(self) -> bool:
        return super().is_few_step or self.source.index.get("is_distilled", False)

    @cached_property
    def native_resolution(self) -> int:
        return 64 * self.downscale

    def latent_statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        return vae.bn.running_mean, (vae.bn.running_var + vae.config.batch_norm_eps).rsqrt()

    def teacher_times(self, steps: int, resolution: int) -> Tensor:
        if not self.schedule.scheduler.config.use_dynamic_shifting:
            return super().teacher_times(steps, resolution)
        mu = compute_empirical_mu((resolution // self.downscale) ** 2, steps)
        return shifted_times(steps, math.exp(mu))

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        return rows_of({"text": pipeline.encode_prompt(prompts, device)[0]})

    def count_truncated(self, prompts: Any) -> int:
        return sum(len(ids) > TEXT_TOKENS for ids in self.tokenizer(list(prompts)).input_ids)

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        text = condition["text"]
        rows, columns, words = (
            torch.arange(n, device=x.device) for n in (*x.shape[2:], text.shape[1])
        )
        # A position is (frame, row, column, word).
        output = network(
            x.flatten(2).mT,
            text,
            timesteps / 1000,
            img_ids=functional.pad(torch.cartesian_prod(rows, columns), (1, 1)),
            txt_ids=functional.pad(words[:, None], (3, 0)),
        ).sample
        return output.mT.unflatten(2, x.shape[2:])

    def feature_tap(self, network: Any) -> Any:
        blocks = network.single_transformer_blocks
        return blocks[len(blocks) // 3]

    def tokens(self, resolution: int) -> int:
        return super().tokens(resolution) + TEXT_TOKENS

    def condition_size(self) -> int:
        return TEXT_TOKENS * self.config.joint_attention_dim
