"""LCM-LoRA training speed and memory at full size, beside plain diffusers + peft.

    python -m benchmarks.training [--model sd15|sdxl] [--resolution PX] [--batch-size N]

Warm is the median step after the first. Cold is all samples over all the time after loading the
U-Net, from an empty cache, with every image used once.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline, LCMScheduler, UNet2DConditionModel
from PIL import Image

import lcm_toolkit
from benchmarks.harness import DEVICE, isolated, peak_gibibytes, print_table
from benchmarks.plain_lcm import add_lora, plain_loss, unet_inputs
from benchmarks.random_models import ARCHITECTURES, saved_model
from lcm_toolkit.runtime.precision import DTYPES, autocast, synchronize, training_precision

RANK = 64


class Result(NamedTuple):
    step_seconds: list[float]
    total_seconds: float
    peak: float


def write_images(folder: Path, count: int, side: int) -> None:
    folder.mkdir()
    generator = np.random.default_rng(0)
    for number in range(count):
        colours = Image.fromarray(generator.integers(256, size=(16, 16, 3), dtype=np.uint8))
        colours.resize((side, side), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"coloured clouds, study number {number}")


def run_plain(model: Path, data: Path, options: argparse.Namespace) -> Result:
    dtype, size, side = DTYPES[options.precision], options.batch_size, options.resolution
    pipeline = DiffusionPipeline.from_pretrained(
        model, dtype={"vae": torch.float32, "default": dtype}
    )
    teacher = pipeline.to(DEVICE).unet.requires_grad_(False)
    student = UNet2DConditionModel.from_pretrained(model / "unet").requires_grad_(False)
    add_lora(student, RANK, RANK)
    if options.checkpointing:
        student.enable_gradient_checkpointing()
    weights = [p for p in student.to(DEVICE).parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(weights, lr=1e-4)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)
    scheduler = LCMScheduler.from_config(pipeline.scheduler.config)
    framing = torch.tensor([[side, side, 0, 0, side, side]] * size, device=DEVICE)
    unconditional = unet_inputs(pipeline, [""] * size, framing, guided=True)[1]

    files, seconds = sorted(data.glob("*.jpg")), []
    for step in range(options.steps):
        # The scripts read files in worker processes, so reading is not timed.
        batch = files[step * size : (step + 1) * size]
        pixels = pipeline.image_processor.preprocess([Image.open(file) for file in batch])
        prompts = [file.with_suffix(".txt").read_text() for file in batch]
        started = time.perf_counter()
        with torch.no_grad():
            latents = pipeline.vae.encode(pixels.to(DEVICE)).latent_dist.sample()
        latents *= pipeline.vae.config.scaling_factor
        inputs = [*unet_inputs(pipeline, prompts, framing, guided=False), unconditional]
        start = torch.randint(1, 51, (size,), device=DEVICE) * 20 - 1
        w, noise = torch.full((size,), 7.5, device=DEVICE), torch.randn_like(latents)
        with autocast(DEVICE, dtype):
            loss = plain_loss(
                scheduler, (teacher, student, student), inputs, latents, noise, start, w
            )
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        synchronize(DEVICE)
        seconds.append(time.perf_counter() - started)
    return Result(seconds, sum(seconds), peak_gibibytes())


def run_ours(model: Path, data: Path, options: argparse.Namespace) -> Result:
    """A whole run through the public API; its peak includes encoding, saving and the export."""
    output = lcm_toolkit.train(
        "lcm-lora",
        teacher=model,
        data=data,
        output=data.parent / "student",
        cache_dir=data.parent / "cache",
        max_steps=options.steps,
        batch_size=options.batch_size,
        resolution=options.resolution,
        lora_rank=RANK,
        mixed_precision=options.precision,
        gradient_checkpointing=options.checkpointing,
        validate_every=0,
    )
    log = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    state = json.loads(max(output.glob("checkpoints/*/state.json")).read_text())
    seconds = [options.batch_size / row["samples_per_second"] for row in log]
    return Result(seconds, state["seconds"], peak_gibibytes())


def main() -> None:
    gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", choices=ARCHITECTURES, default="sd15")
    parser.add_argument("--vae", help="a real VAE to use, such as stabilityai/sd-vae-ft-mse")
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, default=30 if gpu else 4)
    parser.add_argument("--precision", choices=DTYPES, default=training_precision(None, DEVICE))
    parser.add_argument("--checkpointing", action="store_true", help="for both contenders")
    options = parser.parse_args()
    large = options.model == "sdxl"
    options.resolution = options.resolution or ((1024 if large else 512) if gpu else 256)
    options.batch_size = options.batch_size or (12 if gpu and not large else 2)

    model = isolated(saved_model, options.model, options.vae)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "images"
        write_images(data, options.steps * options.batch_size, options.resolution)
        results = [isolated(run, model, data, options) for run in (run_plain, run_ours)]

    size = options.batch_size
    plain, ours = (
        (
            size / statistics.median(r.step_seconds[1:]),
            size * options.steps / r.total_seconds,
            r.peak,
        )
        for r in results
    )
    print_table(
        f"{options.model}, {options.resolution} px, batch {size}, {DTYPES[options.precision]}",
        [
            ["", "Samples/s, warm", "Samples/s, cold", "Peak GiB"],
            ["diffusers + peft", *(f"{value:.3g}" for value in plain)],
            ["lcm_toolkit", *(f"{value:.3g}" for value in ours)],
            ["Ratio", *(f"{a / b:.2f}" for a, b in zip(ours, plain, strict=True))],
        ],
    )


if __name__ == "__main__":
    main()
