"""SiT transformers that are trained from scratch. pipelines/sit.py has the network."""

import re
from typing import Any, ClassVar

from torch import Tensor, nn

from lcm_toolkit.families.base import Condition
from lcm_toolkit.families.scratch import ScratchFamily
from lcm_toolkit.runtime.rewrites.fuser import Fuser

# Width, depth and heads. All but t are DiT's.
SIZES = {
    "t": (96, 3, 3),
    "s": (384, 12, 6),
    "b": (768, 12, 12),
    "l": (1024, 24, 16),
    "xl": (1152, 28, 16),
}


class ScratchSiT(ScratchFamily):
    network_entry: ClassVar = ["sit", "SiT"]
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
    rewriter = Fuser

    @classmethod
    def preset(cls, name: str, side: int) -> dict[str, Any] | None:
        if not (match := re.fullmatch(rf"sit-({'|'.join(SIZES)})/([1-9]\d?)", name)):
            return None
        config, patch = (
            dict(zip(("width", "depth", "heads"), SIZES[match[1]], strict=True)),
            int(match[2]),
        )
        # An image below one patch gets as far as the check of the resolution.
        return config | {"patch_size": patch, "sample_size": max(patch, side)}

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        return network(x, timesteps, None, condition.get("label"), **extra).sample

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.blocks)

    @property
    def feature_width(self) -> int:
        return self.config.width
