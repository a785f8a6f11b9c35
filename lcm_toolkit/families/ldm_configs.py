"""The configs and tokenizers that a single file lacks, made without the network.

A description maps each component to its config, and `index` to the pipeline's own options.
"""

import gzip
import json
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from lcm_toolkit.loaders.source import ModelSource

type Description = dict[str, dict[str, Any]]

CLASSES = {
    "unet": ["diffusers", "UNet2DConditionModel"],
    "vae": ["diffusers", "AutoencoderKL"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "tokenizer_2": ["transformers", "CLIPTokenizer"],
}
VOCABULARY_SIZE, MERGES = 49_408, 48_894
START, END = "<|startoftext|>", "<|endoftext|>"
FIRST_WIDTH = 320
NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
NOISE |= {"steps_offset": 1, "clip_sample": False, "set_alpha_to_one": False}
VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}


def _clip(width: int, layers: int, activation: str, projection: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": layers,
        "hidden_act": activation,
        "projection_dim": projection,
        "max_position_embeddings": 77,
        "vocab_size": VOCABULARY_SIZE,
        # With this end token, transformers pools at the highest one, as CLIP does.
        **{"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2},
    }


# What is not stated is diffusers' default.
STANDARD: dict[str, Description] = {
    "sd1": {
        "unet": {"sample_size": 64, "layers_per_block": 2, "cross_attention_dim": 768},
        "vae": VAE | {"sample_size": 512},
        "text_encoder": _clip(768, 12, "quick_gelu", 768),
        "tokenizer": {"pad_token": END},
        "scheduler": NOISE | {"_class_name": "PNDMScheduler", "skip_prk_steps": True},
    },
    "sd2": {
        "unet": {
            "sample_size": 96,
            "layers_per_block": 2,
            "cross_attention_dim": 1024,
            "attention_head_dim": [5, 10, 20, 20],
            "use_linear_projection": True,
            "upcast_attention": True,
        },
        "vae": VAE | {"sample_size": 768},
        "text_encoder": _clip(1024, 23, "gelu", 512),
        "tokenizer": {"pad_token": "!"},
        "scheduler": NOISE | {"_class_name": "DDIMScheduler", "prediction_type": "v_prediction"},
    },
    "sdxl": {
        "unet": {
            "sample_size": 128,
            "layers_per_block": 2,
            "cross_attention_dim": 2048,
            "block_out_channels": [320, 640, 1280],
            "down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
            "up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
            "attention_head_dim": [5, 10, 20],
            "transformer_layers_per_block": [1, 2, 10],
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        "vae": VAE | {"sample_size": 1024, "scaling_factor": 0.13025},
        "text_encoder": _clip(768, 12, "quick_gelu", 768),
        "text_encoder_2": _clip(1280, 32, "gelu", 1280),
        "tokenizer": {"pad_token": END},
        "tokenizer_2": {"pad_token": "!"},
        "scheduler": NOISE
        | {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading"},
        "index": {"force_zeros_for_empty_prompt": True},
    },
}


@cache
def clip_vocabulary() -> dict[str, Any]:
    """From the list of merges that open_clip ships. Importing open_clip would take seconds."""
    file = distribution("open_clip_torch").locate_file("open_clip/bpe_simple_vocab_16e6.txt.gz")
    merges = gzip.decompress(file.read_bytes()).decode().split("\n")[1 : MERGES + 1]
    letters = sorted(ByteLevel.alphabet())
    words = (merge.replace(" ", "") for merge in merges)
    tokens = [*letters, *(f"{x}</w>" for x in letters), *words, START, END]
    return {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges}


def description_of(source: ModelSource) -> Description:
    """It names no path, and holds a vocabulary only if that is not CLIP's."""
    scheduler = source.load("scheduler")
    found = {"scheduler": _public(scheduler.config) | {"_class_name": type(scheduler).__name__}}
    found["index"] = {k: x for k, x in source.index.items() if isinstance(x, bool)}
    for component in filter(source.has, CLASSES):
        if not component.startswith("tokenizer"):
            found[component] = _public(source.config(component))
            continue
        tokenizer = source.load(component)
        model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        own = {"vocab": model["vocab"], "merges": [" ".join(x) for x in model["merges"]]}
        options = {name: getattr(tokenizer, name) for name in ("pad_token", "model_max_length")}
        found[component] = options | ({} if own == clip_vocabulary() else own)
    found["unet"].pop("time_cond_proj_dim", None)  # a single file has its guidance baked in
    return found


def _public(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if not name.startswith("_")}


def write_description(description: Description, folder: Path) -> None:
    """As a diffusers folder without weights."""
    classes = {name: entry for name, entry in CLASSES.items() if name in description}
    classes["scheduler"] = ["diffusers", description["scheduler"]["_class_name"]]
    files: dict[str, Any] = {"model_index.json": description.get("index", {}) | classes}
    for component in classes:
        config = dict(description[component])
        if component.startswith("tokenizer"):
            config = ({} if "vocab" in config else clip_vocabulary()) | config
            files[f"{component}/vocab.json"] = config.pop("vocab")
            files[f"{component}/merges.txt"] = "\n".join(["#version: 0.2", *config.pop("merges")])
            files[f"{component}/tokenizer_config.json"] = {"model_max_length": 77} | config
        elif component == "scheduler":
            files["scheduler/scheduler_config.json"] = config
        else:
            named = {} if "text" in component else {"_class_name": classes[component][1]}
            files[f"{component}/config.json"] = config | named
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")
