"""Which model a LoRA was made for, so that a refusal can say so."""

import re

from lcm_toolkit.loaders.lora_file import LoraFile

TEXT_WIDTHS = {768: "SD1.x", 1024: "SD2.x", 2048: "SDXL"}
HEADER_FIELDS = ("ss_base_model_version", "modelspec.architecture")
HEADER_VALUES = {"xl": "SDXL", "v1": "SD1.x", "v2": "SD2.x", "sd3|diffusion-v?3": "SD3"}
HEADER_VALUES |= {"flux": "FLUX"}
# Layers that only one family has, with underscores for dots.
TRANSFORMER_LAYERS = {
    "double_blocks|single_(transformer_)?blocks": "FLUX",
    "img_mlp|txt_mlp": "Qwen-Image",
    "joint_blocks|add_[qkv]_proj": "SD3",
}
UNET_LAYERS = {
    "lora_te[12]|text_encoder_2|up_blocks_0_attentions|transformer_blocks_1_attn2": "SDXL",
    "down_blocks_0_attentions|input_blocks_1_1": "SD1.x",
    "put_blocks": "SDXL",
    "^(lora_)?transformer_": "a diffusion transformer",
}


def origin_of(file: LoraFile) -> str | None:
    """By its tensors where they tell, since headers are often copied from other files."""
    layers = {name.replace(".", "_"): layer.tensors for name, layer in file.layers.items()}
    widths = (
        TEXT_WIDTHS.get(tensors[part].shape[-1])
        for name, tensors in layers.items()
        for part in ("down", "hada_w1_b")
        if re.search("blocks.*attn2_(processor_)?to_[kv]", name) and part in tensors
    )
    stated = [file.header.get(field, "").lower() for field in HEADER_FIELDS]
    return (
        _first(TRANSFORMER_LAYERS, list(layers))
        or next(widths, None)
        or _first(HEADER_VALUES, stated)
        or _first(UNET_LAYERS, list(layers))
    )


def _first(table: dict[str, str], texts: list[str]) -> str | None:
    return next((x for key, x in table.items() if any(re.search(key, t) for t in texts)), None)
