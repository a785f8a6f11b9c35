"""Time per image: stock diffusers, diffusers' torch.compile recipe, and lcm_toolkit.optimize.

    python -m benchmarks.inference [--model sd15|sdxl|bundled] [--resolution PX]

Every call has a new prompt and runs from text to PIL pictures. There is no LoRA, as if it had
been fused, so no contender pays for adapter layers.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from diffusers import AutoencoderTiny, DiffusionPipeline, LCMScheduler
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import lcm_toolkit
from benchmarks.harness import DEVICE, best_rate, isolated, peak_gibibytes, print_table
from benchmarks.random_models import ARCHITECTURES, saved_model
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.settings import BUNDLED

# Spawned processes inherit the command line.
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" or "--bf16" in sys.argv else torch.float32
CONTENDERS = ("stock", "compiled", "ours", "ours-again", "ours-uncompiled", "ours-tiny-decoder")
SECONDS_PER_CASE, MIN_CALLS = 2.0, 3


class Result(NamedTuple):
    milliseconds: list[float]  # per image, for each case
    first_image: float
    peak: float
    picture: np.ndarray


def stock_pipeline(model: Path) -> Any:
    pipe = DiffusionPipeline.from_pretrained(model, dtype=DTYPE).to(DEVICE)
    pipe.scheduler = LCMScheduler.from_config(pipe.scheduler.config)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def with_diffusers_recipe(pipe: Any, autotuned: bool) -> Any:
    """The "Accelerate inference" page of diffusers' docs, without its lossy quantisation.

    On a GPU its autotuning takes many minutes. Without that, the recipe keeps its CUDA graphs.
    """
    config = torch._inductor.config
    config.conv_1x1_as_mm, config.epilogue_fusion = True, False
    config.coordinate_descent_tuning = config.coordinate_descent_check_all_directions = autotuned
    pipe.fuse_qkv_projections()
    for model in (pipe.unet, pipe.vae):
        model.to(memory_format=torch.channels_last)
    mode = "max-autotune" if autotuned else "reduce-overhead" if DEVICE.type == "cuda" else None
    pipe.unet = torch.compile(pipe.unet, mode=mode, fullgraph=True, dynamic=False)
    pipe.vae.decode = torch.compile(pipe.vae.decode, mode=mode, fullgraph=True, dynamic=False)
    return pipe


def draw(pipe: Any, number: int, steps: int, batch: int, side: int) -> list:
    prompts = [f"{number} {row} fox" for row in range(batch)]
    generator = torch.Generator(DEVICE).manual_seed(number)
    size = {"height": side, "width": side}
    return pipe(
        prompts, num_inference_steps=steps, guidance_scale=1.0, generator=generator, **size
    ).images


def run(
    contender: str, model: Path, cases: list[tuple[int, int]], side: int, scratch: str
) -> Result:
    # Each compiles from nothing, except that "ours-again" finds what "ours" left.
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = f"{scratch}/{contender.split('-')[0]}"
    pipe = stock_pipeline(model)
    if contender in ("compiled", "autotuned"):
        pipe = with_diffusers_recipe(pipe, contender == "autotuned")
    elif contender == "ours-tiny-decoder":
        AutoencoderTiny().save_pretrained(f"{scratch}/tiny")
        pipe = lcm_toolkit.optimize(pipe, tiny_decoder=f"{scratch}/tiny")
    elif contender != "stock":
        pipe = lcm_toolkit.optimize(pipe, compile=contender != "ours-uncompiled")
    picture = np.asarray(draw(pipe, 0, *cases[0], side)[0], float)
    first_image = time.time() - psutil.Process().create_time()  # imports included
    numbers, milliseconds = itertools.count(1), []
    for steps, batch in [] if contender == "ours-again" else cases:
        seconds: list[float] = []
        if (steps, batch) != cases[0]:
            draw(pipe, 0, steps, batch, side)
        while len(seconds) < MIN_CALLS or sum(seconds) < SECONDS_PER_CASE:
            started = time.perf_counter()
            draw(pipe, next(numbers), steps, batch, side)
            seconds.append(time.perf_counter() - started)
        milliseconds.append(1000 * statistics.median(seconds) / batch)
    return Result(milliseconds, first_image, peak_gibibytes(), picture)


@torch.no_grad()
def floors(model: Path, cases: list[tuple[int, int]], side: int) -> list[float]:
    """Milliseconds that the stock arithmetic would take at the device's best rate."""
    rate, pipe = best_rate(DTYPE), stock_pipeline(model)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        draw(pipe, 0, 1, 1, side)
    step = sum(counter.get_flop_counts()["UNet2DConditionModel"].values())
    return [1000 * (counter.get_total_flops() + (steps - 1) * step) / rate for steps, _ in cases]


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=[*ARCHITECTURES, BUNDLED], default="sd15")
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--bf16", action="store_true", help="on a CPU; a GPU always takes it")


def model_and_side(options: argparse.Namespace) -> tuple[Path, int]:
    if options.model == BUNDLED:
        return ModelSource(BUNDLED).folder, options.resolution or 64
    usual = 512 if DEVICE.type == "cuda" else 256
    return isolated(saved_model, options.model), options.resolution or usual


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_model_arguments(parser)
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 1])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument(
        "--contenders", choices=[*CONTENDERS, "autotuned"], nargs="+", default=CONTENDERS
    )
    options = parser.parse_args()
    model, side = model_and_side(options)
    cases = [(steps, batch) for batch in options.batch_sizes for steps in options.steps]

    heading = [f"{steps}-step, batch {batch}" for steps, batch in cases]
    rows = [["ms per image", *heading, "First image, s", "Peak GiB", "Most levels off"]]
    first = None
    with tempfile.TemporaryDirectory() as scratch:
        for contender in options.contenders:
            result = isolated(run, contender, model, cases, side, scratch)
            first = first or result
            times = [f"{value:,.1f}" for value in result.milliseconds] or [""] * len(cases)
            off = (
                "" if "tiny" in contender else f"{np.abs(result.picture - first.picture).max():.0f}"
            )
            rows.append([contender, *times, f"{result.first_image:.1f}", f"{result.peak:.1f}", off])
            print(*rows[-1], flush=True)
    rows.append(
        ["FLOP floor", *(f"{x:,.1f}" for x in isolated(floors, model, cases, side)), "", "", ""]
    )
    print_table(f"{options.model}, {side} px, {DTYPE}", rows)


if __name__ == "__main__":
    main()
