"""FLUX.2 klein."""

from typing import Any, ClassVar

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor
from torch.nn import functional

from lcm_toolkit.families.base import JOINT_ATTENTION, Condition, rows_of
from lcm_toolkit.families.packed import PackedFamily, positions
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_flux2 import FewStepPipeline


class Flux2Klein(PackedFamily):
    name = "flux2-klein"
    pipeline_name = "Flux2KleinPipeline"
    guidance_scale = 4.0
    lora_targets: ClassVar[tuple[str, ...]] = (
        *JOINT_ATTENTION,
        *("linear_in", "linear_out", "to_qkv_mlp_proj", "to_out"),
    )
    takes_negative_prompts = False
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        parts = source.class_name("transformer"), source.class_name("text_encoder")
        return parts == ("Flux2Transformer2DModel", "Qwen3ForCausalLM")

    @property
    def is_few_step(self) -> bool:
        return super().is_few_step or self.source.index.get("is_distilled", False)

    def latent_statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        return vae.bn.running_mean, (vae.bn.running_var + vae.config.batch_norm_eps).rsqrt()

    def log_shift(self, tokens: int, steps: int) -> float:
        return compute_empirical_mu(tokens, steps)

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        text, _ = pipeline.encode_prompt(prompts, device, max_sequence_length=self.text_length)
        return rows_of({"text": text})

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        text = condition["text"]
        words = torch.arange(text.shape[1], device=x.device)[:, None]
        # A position is (frame, row, column, word).
        output = network(
            x.flatten(2).mT,
            text,
            timesteps / 1000,
            img_ids=functional.pad(positions(x), (1, 1)),
            txt_ids=functional.pad(words, (3, 0)),
        ).sample
        return output.mT.unflatten(2, x.shape[2:])

    def feature_tap(self, network: Any) -> Any:
        blocks = network.single_transformer_blocks
        return blocks[len(blocks) // 3]
