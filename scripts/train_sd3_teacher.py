"""Train a small Stable Diffusion 3 on the bundled teacher's emoji, with its VAE, on a CPU.

    python scripts/train_sd3_teacher.py FOLDER

It has no T5, so use it with --max-sequence-length 1. The pictures need Debian's
fonts-noto-color-emoji.
"""

import random
import sys
from pathlib import Path

import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    SD3Transformer2DModel,
    StableDiffusion3Pipeline,
)
from emoji_images import EmojiPictures, pick_caption
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

from lcm_toolkit.console import progress
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.settings import BUNDLED

STEPS, BATCH, RATE, POOL = 6000, 48, 2e-3, 24_000
WIDTH, TEXT_WIDTH = 128, 32


def untrained() -> StableDiffusion3Pipeline:
    bundled = ModelSource(BUNDLED)
    vae, tokenizer = bundled.load("vae"), bundled.load("tokenizer")
    vae.register_to_config(shift_factor=0.0)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "projection_dim"), TEXT_WIDTH)
    text = CLIPTextConfig.from_dict(bundled.config("text_encoder") | sizes)
    transformer = SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=4,
        num_attention_heads=4,
        attention_head_dim=WIDTH // 4,
        joint_attention_dim=2 * TEXT_WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=2 * TEXT_WIDTH,
        pos_embed_max_size=4,
        qk_norm="rms_norm",
    )
    clips = [*(CLIPTextModelWithProjection(text), tokenizer) for _ in range(2)]
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    return StableDiffusion3Pipeline(transformer, scheduler, vae, *clips, None, None)


def train(pipe: StableDiffusion3Pipeline, pictures: EmojiPictures) -> None:
    latents, captions = torch.empty(POOL, 4, 8, 8), []
    with torch.no_grad():
        for chunk in latents.split(32):
            images, texts = pictures.draw(len(chunk))
            chunk.copy_(
                pipe.vae.encode(images).latent_dist.sample() * pipe.vae.config.scaling_factor
            )
            captions += texts
    models = nn.ModuleList([pipe.transformer, pipe.text_encoder, pipe.text_encoder_2])
    optimiser = torch.optim.AdamW(models.parameters(), betas=(0.9, 0.99), fused=True)
    with progress("Training", STEPS) as bar:
        for step in range(1, STEPS + 1):
            rows = torch.randint(POOL, (BATCH,))
            prompts = [pick_caption(captions[row]) for row in rows]
            text, _, pooled, _ = pipe.encode_prompt(
                prompts, None, None, do_classifier_free_guidance=False, max_sequence_length=1
            )
            clean, noise = latents[rows], torch.randn_like(latents[rows])
            t = (1.3 * torch.randn(BATCH) + 0.7).sigmoid()
            x = clean.lerp(noise, t.view(-1, 1, 1, 1))
            velocity = pipe.transformer(x, text, pooled, 1000 * t).sample
            loss = nn.functional.mse_loss(velocity, noise - clean)
            loss.backward()
            nn.utils.clip_grad_norm_(models.parameters(), 1.0, foreach=True)
            optimiser.param_groups[0]["lr"] = RATE * min(step / 200, 1, (1 - step / STEPS) / 0.5)
            optimiser.step()
            optimiser.zero_grad()
            bar.set_postfix(loss=loss.item(), refresh=False)
            bar.update()


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    pipeline = untrained()
    train(pipeline, EmojiPictures())
    pipeline.save_pretrained(Path(sys.argv[1]))
