"""Stable Diffusion pipelines with random weights: the real architectures, or tiny ones."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from benchmarks.harness import DEVICE

MODELS = Path(tempfile.gettempdir()) / "lcm_toolkit-benchmarks"
CROSS_DOWN, CROSS_UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"
SDXL_LAYOUT = {
    "down_block_types": ("DownBlock2D", CROSS_DOWN, CROSS_DOWN),
    "up_block_types": (CROSS_UP, CROSS_UP, "UpBlock2D"),
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
}
# Each text encoder is (width, layers, heads). SD1.5's U-Net is diffusers' default one.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "sd15": {
        "unet": {"sample_size": 64, "cross_attention_dim": 768},
        "text": [(768, 12, 12)],
        "vae": (128, 256, 512, 512),
    },
    "sdxl": {
        "unet": SDXL_LAYOUT
        | {
            "sample_size": 128,
            "block_out_channels": (320, 640, 1280),
            "attention_head_dim": (5, 10, 20),
            "transformer_layers_per_block": (1, 2, 10),
            "cross_attention_dim": 2048,
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        "text": [(768, 12, 12), (1280, 32, 20)],
        "vae": (128, 256, 512, 512),
    },
    "tiny-sd": {
        "unet": {
            "sample_size": 8,
            "block_out_channels": (16, 32),
            "layers_per_block": 1,
            "down_block_types": (CROSS_DOWN, "DownBlock2D"),
            "up_block_types": ("UpBlock2D", CROSS_UP),
            "attention_head_dim": 2,
            "norm_num_groups": 4,
            "cross_attention_dim": 16,
        },
        "text": [(16, 2, 2)],
        "vae": (8, 8),
    },
    "tiny-sdxl": {
        "unet": SDXL_LAYOUT
        | {
            "sample_size": 8,
            "block_out_channels": (16, 16, 32),
            "layers_per_block": 1,
            "attention_head_dim": (2, 2, 4),
            "norm_num_groups": 4,
            "cross_attention_dim": 40,
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 72,
        },
        "text": [(16, 2, 2), (24, 2, 2)],
        "vae": (8, 8),
    },
}


def byte_tokenizer() -> CLIPTokenizer:
    """CLIP's tokenizer with no merges, so one token per letter."""
    letters = sorted(ByteLevel.alphabet())
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{x}</w>" for x in letters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def random_pipeline(name: str, prediction_type: str = "epsilon", vae: Any = None) -> Any:
    architecture, tokenizer = ARCHITECTURES[name], byte_tokenizer()
    torch.manual_seed(0)
    text_configs = [
        CLIPTextConfig(
            vocab_size=len(tokenizer) if name.startswith("tiny") else 49408,
            hidden_size=width,
            intermediate_size=4 * width,
            projection_dim=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            bos_token_id=0,
            eos_token_id=1,
            pad_token_id=1,
        )
        for width, layers, heads in architecture["text"]
    ]
    widths = architecture["vae"]
    vae = vae or AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=len(widths) // 2,
        norm_num_groups=widths[0] // 4,
    )
    parts = {
        "vae": vae.eval(),
        "unet": UNet2DConditionModel(**architecture["unet"]).eval(),
        "text_encoder": CLIPTextModel(text_configs[0]).eval(),
        "tokenizer": tokenizer,
        "scheduler": DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            clip_sample=False,
            steps_offset=1,
            prediction_type=prediction_type,
        ),
    }
    if len(text_configs) == 1:
        return StableDiffusionPipeline(
            **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
        )
    second = CLIPTextModelWithProjection(text_configs[1]).eval()
    return StableDiffusionXLPipeline(**parts, text_encoder_2=second, tokenizer_2=tokenizer)


def saved_model(name: str, vae: str | None = None) -> Path:
    """Build the model once, in the temporary folder. `vae` names a real VAE to put in it."""
    folder = MODELS / "-".join(filter(None, [name, vae and Path(vae).name]))
    if not (folder / "model_index.json").exists():  # written last
        real_vae = AutoencoderKL.from_pretrained(vae) if vae else None
        with DEVICE:
            pipeline = random_pipeline(name, vae=real_vae)
        pipeline.to(torch.float16 if DEVICE.type == "cuda" else None).save_pretrained(folder)
    return folder
