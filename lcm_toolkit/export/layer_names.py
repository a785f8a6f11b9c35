"""U-Net layer paths in the original (LDM) naming, which ComfyUI and A1111 use."""

import re
from collections.abc import Mapping
from typing import Any

RESNET_PARTS = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
BLOCK_PATH = re.compile(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?([a-z]+)\.(\d+)\.(.+)")


def ldm_path(path: str, config: Mapping[str, Any]) -> str:
    """Rename a layer inside a down, middle or up block."""
    match = BLOCK_PATH.fullmatch(path)
    assert match, path
    side, block, kind, index, rest = match.groups()
    rest = RESNET_PARTS.get(rest, rest)
    is_attention = int(kind == "attentions")
    if side == "mid":
        return f"middle_block.{2 * int(index) + is_attention}.{rest}"
    slots = config["layers_per_block"] + 1
    first = int(block) * slots
    if kind == "downsamplers":
        return f"input_blocks.{first + slots}.0.op"
    if kind == "upsamplers":
        place = 2 if "Attn" in config["up_block_types"][int(block)] else 1
        return f"output_blocks.{first + slots - 1}.{place}.conv"
    if side == "down":
        return f"input_blocks.{first + 1 + int(index)}.{is_attention}.{rest}"
    return f"output_blocks.{first + int(index)}.{is_attention}.{rest}"


def diffusers_reads_ldm_paths(config: Mapping[str, Any]) -> bool:
    """Its mapping assumes SDXL's layout: up to ten slots, and attention before each upsampler."""
    blocks = config["up_block_types"]
    few_slots = len(blocks) * (config["layers_per_block"] + 1) <= 10
    return few_slots and all("Attn" in block for block in blocks[:-1])
