"""A whole SD or SDXL checkpoint in one file, as ComfyUI and A1111 read it."""

from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.families.ldm_names import ldm_unet_name, ldm_vae_name, renamed

OPEN_CLIP_NAMES = {
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"embeddings\.": "",
    r"final_layer_norm": "ln_final",
    r"encoder\.layers": "transformer.resblocks",
    r"layer_norm(\d)": r"ln_\1",
    r"self_attn": "attn",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
}
OPEN_CLIP_LOGIT_SCALE = 4.6055  # ln 100; loaders expect it, and none uses it


def checkpoint_tensors(unet: Any, vae: Any, text_encoders: list[Any]) -> dict[str, Tensor]:
    tensors = {
        f"model.diffusion_model.{ldm_unet_name(name, unet.config)}": x
        for name, x in unet.state_dict().items()
    }
    for name, x in vae.state_dict().items():
        is_matrix = x.ndim == 2  # its attention layers were 1x1 convolutions
        name = ldm_vae_name(name, len(vae.config.block_out_channels))
        tensors[f"first_stage_model.{name}"] = x[..., None, None] if is_matrix else x
    if len(text_encoders) == 2:
        tensors |= _clip("conditioner.embedders.0.", text_encoders[0])
        return tensors | _open_clip("conditioner.embedders.1.", text_encoders[1])
    is_sd2 = text_encoders[0].config.hidden_act == "gelu"  # OpenAI's CLIP has quick_gelu
    return tensors | (_open_clip if is_sd2 else _clip)("cond_stage_model.", text_encoders[0])


def _text_weights(encoder: Any) -> dict[str, Tensor]:
    return {name.removeprefix("text_model."): x for name, x in encoder.state_dict().items()}


def _clip(prefix: str, encoder: Any) -> dict[str, Tensor]:
    positions = torch.arange(encoder.config.max_position_embeddings)[None]
    weights = _text_weights(encoder) | {"embeddings.position_ids": positions}
    return {f"{prefix}transformer.text_model.{name}": x for name, x in weights.items()}


def _open_clip(prefix: str, encoder: Any) -> dict[str, Tensor]:
    weights = {renamed(name, OPEN_CLIP_NAMES): x for name, x in _text_weights(encoder).items()}
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if "text_projection.weight" in weights:
        weights["text_projection"] = weights.pop("text_projection.weight").T
    else:
        # diffusers keeps only what SD2 uses. Loaders want the last layer and the projection too.
        weights["text_projection"] = torch.eye(encoder.config.hidden_size)
        last = f"resblocks.{encoder.config.num_hidden_layers}."
        first_layer = {name: x for name, x in weights.items() if "resblocks.0." in name}
        weights |= {
            name.replace("resblocks.0.", last): torch.zeros_like(x)
            for name, x in first_layer.items()
        }
    weights["logit_scale"] = torch.tensor(OPEN_CLIP_LOGIT_SCALE)
    return {f"{prefix}model.{name}": x for name, x in weights.items()}
