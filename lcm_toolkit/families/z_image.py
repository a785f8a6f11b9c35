"""Z-Image. Its time runs from 0 at noise to 1 at data, and its guidance is off at 0."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lcm_toolkit.diffusion.guidance import Guidance
from lcm_toolkit.families.base import Condition, Family, unpadded
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_z_image import FewStepPipeline


class ZImage(Family):
    name = "z-image"
    pipeline_name = "ZImagePipeline"
    guidance_scale = 5.0
    lora_targets: ClassVar[tuple[str, ...]] = (*Family.lora_targets, "w1", "w2", "w3")
    usual_text_length, has_fixed_shapes, patch_size = 512, False, 2
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.class_name("transformer") == "ZImageTransformer2DModel"

    @property
    def native_resolution(self) -> int:
        return 128 * self.downscale

    def guidance(self, low: float, high: float) -> Guidance:
        return super().guidance(low + 1, high + 1)

    def unguided(self, trained_scale: float) -> dict[str, Any]:
        return {"guidance_scale": 0.0}

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        length = {"max_sequence_length": self.text_length}
        return unpadded(pipeline.encode_prompt(prompts, device, False, **length)[0])

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        pairs = zip(condition["text"], condition["mask"].sum(1).tolist(), strict=True)
        texts = [text[:length] for text, length in pairs]
        frames = network(list(x[:, :, None]), 1 - timesteps / 1000, texts).sample
        return -torch.stack(frames)[:, :, 0]

    def feature_tap(self, network: Any) -> Any:
        return network.layers[len(network.layers) // 2]

    @property
    def feature_width(self) -> int:
        return self.config.dim

    def feature_map(self, output: Any, x: Tensor) -> Tensor:
        """Its image tokens come first."""
        return super().feature_map(output[:, : x.shape[2:].numel() // self.patch_size**2], x)
