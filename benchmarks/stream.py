"""Frames per second and latency: a loop over stock diffusers' image-to-image, and `stream`.

    python -m benchmarks.stream [--model sd15|sdxl|bundled] [--resolution PX] [--frames N]

Frames are PIL images in and out. The stock loop visits the same timesteps, and encodes its prompt
once. Latency runs from reading a frame to receiving its result. A contender's name may end in
-tiny, for the tiny autoencoder, and in -xN, for N frames at a time.
"""

import argparse
import itertools
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from diffusers import AutoencoderTiny, AutoPipelineForImage2Image
from diffusers.utils import logging
from PIL import Image

import lcm_toolkit
from benchmarks.harness import DEVICE, isolated, print_table
from benchmarks.inference import DTYPE, add_model_arguments, model_and_side, stock_pipeline

PROMPT, STRENGTH, SECONDS_PER_CASE, MIN_FRAMES = "a red fox", 0.5, 2.0, 4


def stock_loop(pipe: Any, frames: Iterable[Image.Image], steps: int) -> Iterator[Image.Image]:
    pipe = AutoPipelineForImage2Image.from_pipe(pipe, dtype=pipe.dtype)
    pipe.set_progress_bar_config(disable=True)
    with torch.no_grad():
        text, _, *pooled = pipe.encode_prompt(
            PROMPT, device=DEVICE, num_images_per_prompt=1, do_classifier_free_guidance=False
        )
    call = {"prompt_embeds": text} | ({"pooled_prompt_embeds": pooled[0]} if pooled else {})
    logging.set_verbosity_error()  # it would warn of these timesteps at every frame
    pipe.scheduler.set_timesteps(steps, strength=STRENGTH)
    call |= {"timesteps": pipe.scheduler.timesteps.tolist(), "strength": 1, "guidance_scale": 1}
    for frame in frames:
        yield pipe(image=frame, generator=torch.Generator().manual_seed(0), **call).images[0]


def measure(pipe: Any, contender: str, steps: int, side: int, count: int | None) -> list[str]:
    colours = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    clip, read = [Image.fromarray(x).resize((side, side)) for x in colours], deque()
    frames = (read.append(time.perf_counter()) or x for x in itertools.cycle(clip))
    batch_size = int(contender.partition("-x")[2] or 1)
    if contender.startswith("stock"):
        results, warm_up = stock_loop(pipe, frames, steps), 1
    else:
        call = {"strength": STRENGTH, "num_inference_steps": steps, "batch_size": batch_size}
        results, warm_up = (
            lcm_toolkit.stream(pipe, frames, PROMPT, **call),
            (steps + 1) * batch_size,
        )

    def latency() -> float:
        next(results)
        return time.perf_counter() - read.popleft()

    for _ in range(warm_up):
        latency()
    started, latencies, resident = time.perf_counter(), [], []
    while (
        len(latencies) < (count or MIN_FRAMES) or time.perf_counter() < started + SECONDS_PER_CASE
    ):
        latencies += [latency() for _ in range(batch_size)]
        resident += [psutil.Process().memory_info().rss / 2**20] if count else []
    rate = len(latencies) / (time.perf_counter() - started)
    if count:
        print("MiB resident, by tenth:", *(f"{x:.0f}" for x in resident[:: len(resident) // 10]))
    return [f"{rate:.3g}", f"{1000 * statistics.median(latencies):,.0f}"]


def run(contender: str, model: Path, options: argparse.Namespace) -> list[str]:
    pipe = stock_pipeline(model)
    if "tiny" in contender:
        pipe.vae = AutoencoderTiny().to(DEVICE, DTYPE).eval()
    pipe = pipe if contender.startswith("stock") else lcm_toolkit.optimize(pipe)
    cases = (measure(pipe, contender, x, options.resolution, options.frames) for x in options.steps)
    return [contender, *itertools.chain(*cases)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_model_arguments(parser)
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--frames", type=int, help="run this many, and follow the memory")
    parser.add_argument("--contenders", nargs="+", default=["stock", "ours"])
    options = parser.parse_args()
    model, options.resolution = model_and_side(options)
    rows = [["", *(f"{n}-step {x}" for n in options.steps for x in ("frames/s", "latency, ms"))]]
    rows += [isolated(run, contender, model, options) for contender in options.contenders]
    print_table(f"{options.model}, {options.resolution} px, {DTYPE}", rows)


if __name__ == "__main__":
    main()
