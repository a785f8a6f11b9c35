"""Train the bundled teacher, a complete Stable Diffusion pipeline of under 8 MB, on a CPU.

    python scripts/train_demo_teacher.py autoencoder WORK
    python scripts/train_demo_teacher.py decoder WORK    # these two are independent
    python scripts/train_demo_teacher.py denoiser WORK   # and can run side by side
    python scripts/train_demo_teacher.py assemble WORK

The pipeline lands in WORK/teacher. The pictures need Debian's fonts-noto-color-emoji.
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from emoji_images import RESOLUTION, EmojiPictures, pick_caption
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

TOKENS = 8
TEXT_WIDTH = 48
LATENT_POOL = 96_000


def noise_schedule() -> DDIMScheduler:
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )


def fit(model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Minimise `loss` with Muon on the hidden matrices and Adam on the rest."""
    named = dict(model.to(memory_format=torch.channels_last).named_parameters())
    hidden = [
        p
        for name, p in named.items()
        if p.ndim > 1 and min(p.shape[:2]) > 8 and "_embedding." not in name
    ]
    others = [p for p in named.values() if all(p is not q for q in hidden)]
    matrices = [_as_matrix(p.detach()) for p in hidden]
    optimizers = [
        torch.optim.Muon(matrices, lr=rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(others, lr=rate, betas=(0.9, 0.99), fused=True),
    ]
    started, running = time.monotonic(), 0.0
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(named.values(), 1.0, foreach=True)
        for matrix, parameter in zip(matrices, hidden, strict=True):
            matrix.grad = _as_matrix(parameter.grad)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(step / 50, 1, (1 - step / steps) / 0.7)
            optimizer.step()
        model.zero_grad()
        running += value.item()
        if step % 50 == 0:
            print(
                f"{step}/{steps} {time.monotonic() - started:.0f}s {running / 50:.4f}", flush=True
            )
            running = 0.0


def _as_matrix(weight: Tensor) -> Tensor:
    """View a linear or channels-last convolution weight as 2-D, which Muon requires."""
    return weight.movedim(1, -1).flatten(1)


def picture_loss(drawn: Tensor, wanted: Tensor) -> Tensor:
    """L1 on pixels and on their differences, which keeps edges sharp."""
    error = drawn.float() - wanted
    return error.abs().mean() + error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()


def train_autoencoder(work: Path, pictures: EmojiPictures, steps: int = 5000) -> None:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 48, 64),
        norm_num_groups=4,
        sample_size=RESOLUTION,
        force_upcast=False,
    )
    encoder, decoder = torch.compile(vae.encoder), torch.compile(vae.decoder)

    def loss() -> Tensor:
        images = pictures.draw(16)[0].contiguous(memory_format=torch.channels_last)
        mean, log_variance = vae.quant_conv(encoder(images)).float().chunk(2, dim=1)
        latents = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance).mean()
        return picture_loss(decoder(vae.post_quant_conv(latents)), images) + 1e-3 * divergence

    fit(vae, loss, steps, rate=4e-3)
    with torch.no_grad():
        spread = vae.encode(pictures.draw(512)[0]).latent_dist.sample().std()
    vae.register_to_config(scaling_factor=round(1 / spread.item(), 4))
    vae.to(memory_format=torch.contiguous_format).save_pretrained(work / "autoencoder")


@torch.no_grad()
def encode(vae: AutoencoderKL, images: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        posterior = vae.encode(images.contiguous(memory_format=torch.channels_last)).latent_dist
    return posterior.sample().float()


def train_decoder(work: Path, pictures: EmojiPictures, steps: int = 8000) -> None:
    """Go on training the decoder alone, leaving the latents as the denoiser knows them."""
    vae = AutoencoderKL.from_pretrained(work / "autoencoder").to(memory_format=torch.channels_last)
    vae.encoder.compile()
    vae.decoder.compile()

    def loss() -> Tensor:
        images = pictures.draw(16)[0]
        latents = encode(vae, images)
        return picture_loss(vae.decode(latents).sample, images)

    fit(vae.decoder, loss, steps, rate=3e-3)
    vae.to(memory_format=torch.contiguous_format).save_pretrained(work / "vae")


def train_denoiser(work: Path, pictures: EmojiPictures, steps: int = 8000) -> None:
    vae = AutoencoderKL.from_pretrained(work / "autoencoder").to(memory_format=torch.channels_last)
    latents, captions = torch.empty(LATENT_POOL, 4, RESOLUTION // 8, RESOLUTION // 8), []
    for chunk in latents.split(32):
        images, texts = pictures.draw(len(chunk))
        chunk.copy_(encode(vae, images) * vae.config.scaling_factor)
        captions += texts

    tokenizer = CLIPTokenizer().train_new_from_iterator(pictures.vocabulary(), vocab_size=1200)
    tokenizer.model_max_length = TOKENS
    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=TEXT_WIDTH,
            intermediate_size=2 * TEXT_WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=TOKENS,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    unet = UNet2DConditionModel(
        sample_size=RESOLUTION // 8,
        block_out_channels=(64, 96),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
        norm_num_groups=8,
        time_embedding_dim=128,
    )
    compiled, schedule = torch.compile(unet), noise_schedule()

    def loss() -> Tensor:
        rows = torch.randint(LATENT_POOL, (64,))
        texts = [pick_caption(captions[row]) for row in rows]
        tokens = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")
        noise, timesteps = torch.randn_like(latents[rows]), torch.randint(1000, (len(rows),))
        noisy = schedule.add_noise(latents[rows], noise, timesteps)
        predicted = compiled(noisy, timesteps, text_encoder(tokens.input_ids)[0]).sample
        # Plain noise loss neglects the high-noise steps, where the subject is chosen.
        weight = schedule.alphas_cumprod[timesteps].reciprocal().clamp(max=20)
        return (
            weight * functional.mse_loss(predicted.float(), noise, reduction="none").mean((1, 2, 3))
        ).mean()

    fit(nn.ModuleList([unet, text_encoder]), loss, steps, rate=3e-3)
    unet.to(memory_format=torch.contiguous_format).save_pretrained(work / "unet")
    text_encoder.save_pretrained(work / "text_encoder")
    tokenizer.save_pretrained(work / "tokenizer")


def assemble(work: Path, pictures: EmojiPictures) -> None:
    pipeline = StableDiffusionPipeline(
        vae=AutoencoderKL.from_pretrained(work / "vae"),
        text_encoder=CLIPTextModel.from_pretrained(work / "text_encoder"),
        tokenizer=CLIPTokenizer.from_pretrained(work / "tokenizer"),
        unet=UNet2DConditionModel.from_pretrained(work / "unet"),
        scheduler=noise_schedule(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    for model in (pipeline.vae, pipeline.unet):
        model.half().register_to_config(_name_or_path="")  # diffusers loads these as fp32
    pipeline.save_pretrained(work / "teacher")
    (work / "teacher" / "prompts.txt").write_text("\n".join(pictures.prompts()) + "\n")


def main() -> None:
    stages = {
        "autoencoder": train_autoencoder,
        "decoder": train_decoder,
        "denoiser": train_denoiser,
        "assemble": assemble,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=stages)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    stages[arguments.stage](arguments.work, EmojiPictures())


if __name__ == "__main__":
    main()
