"""open_clip's models, for CLIP score and ADD's text condition."""

from collections.abc import Sequence

import torch
from torch import Tensor
lazy import open_clip


class ClipModel:
    def __init__(self, name: str, device: torch.device) -> None:
        self.device, self.tokenizer = device, open_clip.get_tokenizer(name)
        self.network = open_clip.create_model(name, require_pretrained=True).eval().to(device)
        self.picture_format = open_clip.get_model_preprocess_cfg(self.network)

    @torch.no_grad()
    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        return self.network.encode_text(self.tokenizer(list(prompts)).to(self.device))
