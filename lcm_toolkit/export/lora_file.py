"""One LoRA file for diffusers, ComfyUI and A1111: kohya's key layout, alpha included."""

import torch
from torch import Tensor

from lcm_toolkit.export.layer_names import diffusers_reads_ldm_paths, ldm_path
from lcm_toolkit.models.families import Family
from lcm_toolkit.models.lora import LoraFactors

SD2_TEXT_WIDTH = 1024


def lora_tensors(layers: dict[str, LoraFactors], family: Family) -> dict[str, Tensor]:
    # diffusers reads LDM paths for SDXL only, and A1111 drops an SDXL layer under any others.
    config = family.skeleton.config
    renamed = family.name == "sdxl" and diffusers_reads_ldm_paths(config)
    tensors = {}
    for path, factors in layers.items():
        key = "lora_unet_" + (ldm_path(path, config) if renamed else path).replace(".", "_")
        tensors[f"{key}.lora_down.weight"] = factors.down.contiguous()
        tensors[f"{key}.lora_up.weight"] = factors.up.contiguous()
        tensors[f"{key}.alpha"] = torch.tensor(float(factors.alpha))
    return tensors


def lora_header(family: Family) -> dict[str, str]:
    """A1111 hides a LoRA whose header does not name the loaded model's family."""
    header = {"ss_network_module": "networks.lora"}
    if family.name == "sdxl":
        header["ss_base_model_version"] = "sdxl_base_v1-0"
    elif family.skeleton.config.cross_attention_dim == SD2_TEXT_WIDTH:
        header["ss_v2"] = "True"
    return header
