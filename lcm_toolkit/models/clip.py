"""open_clip's models, for CLIP score and ADD's text condition."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
lazy import open_clip

from lcm_toolkit.files import digest


class ClipModel:
    def __init__(self, name: str, device: torch.device) -> None:
        self.device, self.tokenizer = device, open_clip.get_tokenizer(name)
        self.network = open_clip.create_model(name, require_pretrained=True).eval().to(device)
        self.image_format = open_clip.get_model_preprocess_cfg(self.network)

    @torch.no_grad()
    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        return self.network.encode_text(self.tokenizer(list(prompts)).to(self.device))


def clip_identity(name: str) -> str:
    """What stands for a model in digests: a local one's content, or another's name."""
    folder = Path(name.removeprefix("local-dir:"))
    is_local = name.startswith("local-dir:") and folder.is_dir()
    return digest(sorted(filter(Path.is_file, folder.glob("[!.]*")))) if is_local else name
