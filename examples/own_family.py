"""A family of your own: Lumina 2, a flow transformer whose prompts differ in length.

python examples/own_family.py train lcm-lora --teacher TEACHER --output FOLDER
"""

from typing import Any

import torch
from torch import Tensor, nn

from lcm_toolkit.cli import main
from lcm_toolkit.families import Condition, Family, register
from lcm_toolkit.loaders.source import ModelSource


@register
class Lumina2(Family):
    name = "lumina2"
    pipeline_name = "Lumina2Pipeline"
    guidance_scale = 4.0

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.class_name("transformer") == "Lumina2Transformer2DModel"

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        # Its pipeline puts a system prompt before every prompt, but not before a negative one.
        encoded = pipeline.encode_prompt(prompts, negative, prompts, device=device)
        texts, masks = encoded[2:] if negative else encoded[:2]
        pairs = zip(texts, masks.bool(), strict=True)
        return [{"text": text[mask], "mask": mask[mask]} for text, mask in pairs]

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        # Its own time runs from 0 at noise to 1 at data.
        return -network(x, 1 - timesteps / 1000, condition["text"], condition["mask"]).sample

    def feature_tap(self, network: Any) -> nn.Module:
        """Later blocks mix the image with texts of different lengths."""
        return network.noise_refiner[-1]

    @property
    def feature_width(self) -> int:
        return self.config.hidden_size


if __name__ == "__main__":
    main()
