"""U-Nets that are trained from scratch."""

from typing import Any, ClassVar

from lcm_toolkit.families.base import Condition
from lcm_toolkit.families.scratch import ScratchFamily
from lcm_toolkit.families.unet import UNetFamily

PRESETS: dict[str, dict[str, Any]] = {
    "unet-tiny": {
        "block_out_channels": (16, 32, 32),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 32,
        "down_block_types": ("DownBlock2D",) * 3,
        "up_block_types": ("UpBlock2D",) * 3,
    },
    # The shape of DDPM++, which the papers train on CIFAR-10.
    "unet-cifar": {
        "block_out_channels": (256, 256, 256),
        "layers_per_block": 4,
        "time_embedding_dim": 512,
        "attention_head_dim": 256,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    },
}


class ScratchUNet(ScratchFamily, UNetFamily):
    network_entry: ClassVar = ["diffusers", "UNet2DConditionModel"]

    @classmethod
    def preset(cls, name: str, side: int) -> dict[str, Any] | None:
        common = {"sample_size": side, "mid_block_type": "UNetMidBlock2D"}
        return PRESETS[name] | common if name in PRESETS else None

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {"encoder_hidden_states": None, "class_labels": condition.get("label")}
