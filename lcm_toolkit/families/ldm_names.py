"""Layer paths in the original (LDM) naming, which ComfyUI and A1111 use."""

import re
from collections.abc import Mapping
from typing import Any

RESNET_PARTS = {
    "norm1": "in_layers.0",
    "norm2": "out_layers.0",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
OUTER_LAYERS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
VAE_NAMES = {
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"(down|up)_blocks": r"\1",
    r"(down|up)samplers\.0": r"\1sample",
    r"resnets": "block",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
    r"group_norm": "norm",
    r"conv_norm_out": "norm_out",
    r"conv_shortcut": "nin_shortcut",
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


def ldm_layer(path: str, config: Mapping[str, Any]) -> str | None:
    """None for a layer that the original U-Net lacks."""
    return ldm_path(path, config) if BLOCK_PATH.fullmatch(path) else OUTER_LAYERS.get(path)


def ldm_unet_name(name: str, config: Mapping[str, Any]) -> str:
    path, _, kind = name.rpartition(".")
    return f"{ldm_layer(path, config) or path}.{kind}"


def ldm_vae_name(name: str, levels: int) -> str:
    """LDM counts the decoder's levels from the finest."""
    name = re.sub(r"(?<=up_blocks\.)\d+", lambda level: str(levels - 1 - int(level[0])), name)
    return renamed(name, VAE_NAMES)


def renamed(name: str, rules: Mapping[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def diffusers_reads_ldm_paths(config: Mapping[str, Any]) -> bool:
    """Its mapping assumes SDXL's layout: up to ten slots, and attention before each upsampler."""
    blocks = config["up_block_types"]
    few_slots = len(blocks) * (config["layers_per_block"] + 1) <= 10
    return few_slots and all("Attn" in block for block in blocks[:-1])
