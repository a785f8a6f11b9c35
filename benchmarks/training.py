"""LCM-LoRA training speed and memory at full size, beside plain diffusers + peft.

    python -m benchmarks.training [--model sd15|sdxl] [--resolution PX] [--batch-size N]

Warm is the median step after the first. Cold is all samples over all the time after loading the
U-Net, from empty caches, with every image used once. The baseline caches nothing, so it is given
its warm rate there too. The last column counts the five U-Net passes that a sample needs, without
adapters or encoders, against the device's best measured rate.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from diffusers import UNet2DConditionModel
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import lcm_toolkit
from benchmarks.harness import DEVICE, best_rate, isolated, peak_gibibytes, print_table
from benchmarks.plain_lcm import PlainTrainer
from benchmarks.random_models import ARCHITECTURES, saved_model
from lcm_toolkit.runtime.precision import DTYPES, synchronize, training_precision

RANK, PASSES = 64, 5
ON_GPU = DEVICE.type == "cuda"


class Result(NamedTuple):
    name: str
    warm: float
    cold: float
    peak: float


def write_images(folder: Path, count: int, side: int) -> None:
    def write(number: int) -> None:
        colours = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
        picture = Image.fromarray(colours).resize((side, side), Image.Resampling.BICUBIC)
        picture.save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"coloured clouds, study number {number}")

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))


def plain_rate(trainer: PlainTrainer, files: list[Path]) -> float:
    """The scripts read files in worker processes, so reading is not timed."""
    pixels = trainer.pipeline.image_processor.preprocess([Image.open(file) for file in files])
    pixels = pixels.pin_memory() if ON_GPU else pixels
    prompts = [file.with_suffix(".txt").read_text() for file in files]
    seconds: list[float] = []
    while len(seconds) < 4 or sum(seconds[1:]) < 3:
        started = time.perf_counter()
        trainer.step(pixels, prompts)
        synchronize(DEVICE)
        seconds.append(time.perf_counter() - started)
    return len(files) / statistics.median(seconds[1:])


def run_plain(model: Path, data: Path, options: argparse.Namespace, precision: str) -> list[Result]:
    trainer, results = PlainTrainer(model, DTYPES[precision], options.resolution, RANK), []
    for size in sorted(options.baseline_batch_sizes):
        try:
            rate = plain_rate(trainer, sorted(data.glob("*.jpg"))[:size])
        except torch.OutOfMemoryError:
            break
        name = f"diffusers + peft, {DTYPES[precision]}, batch {size}"
        results.append(Result(name, rate, rate, peak_gibibytes()))
    return results


def run_ours(model: Path, data: Path, options: argparse.Namespace) -> Result:
    """A whole run through the public API; its peak includes encoding, saving and the export."""
    os.environ["TRITON_CACHE_DIR"] = str(data.parent / "kernels")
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
        validate_every=0,
    )
    log = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    state = json.loads(max(output.glob("checkpoints/*/state.json")).read_text())
    warm = statistics.median(row["samples_per_second"] for row in log[1:])
    cold = options.batch_size * options.steps / state["seconds"]
    return Result(f"lcm_toolkit, batch {options.batch_size}", warm, cold, peak_gibibytes())


def most_samples_per_second(options: argparse.Namespace) -> float:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        architecture, side = ARCHITECTURES[options.model], options.resolution
        unet = UNet2DConditionModel(**architecture["unet"])
        side //= 2 ** (len(architecture["vae"]) - 1)
        text = torch.empty(1, 77, unet.config.cross_attention_dim)
        added = {
            "text_embeds": torch.empty(1, architecture["text"][-1][0]),
            "time_ids": torch.empty(1, 6),
        }
        unet(torch.empty(1, 4, side, side), 0, text, added_cond_kwargs=added)
    return best_rate(DTYPES[options.precision]) / (PASSES * counter.get_total_flops())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", choices=ARCHITECTURES, default="sd15")
    parser.add_argument("--vae", help="a real VAE to use, such as stabilityai/sd-vae-ft-mse")
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--batch-size", type=int, default=12 if ON_GPU else 2)
    parser.add_argument("--baseline-batch-sizes", type=int, nargs="+", help="the best one counts")
    parser.add_argument("--steps", type=int)
    usual = training_precision(None, DEVICE, small=False)
    parser.add_argument("--precision", choices=DTYPES, default=usual)
    options = parser.parse_args()
    resolution, steps, sizes = 256, 4, [options.batch_size]
    if ON_GPU:
        resolution, steps, sizes = (
            (1024, 50, [4, 6]) if "xl" in options.model else (512, 200, [12, 24])
        )
    options.resolution, options.steps = options.resolution or resolution, options.steps or steps
    options.baseline_batch_sizes = options.baseline_batch_sizes or sizes

    model = isolated(saved_model, options.model, options.vae)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "images"
        write_images(data, options.steps * options.batch_size, options.resolution)
        # On a CPU half precision may be the slower for the baseline.
        precisions = sorted({options.precision, *([] if ON_GPU else ["no"])})
        plain = [x for each in precisions for x in isolated(run_plain, model, data, options, each)]
        ours = isolated(run_ours, model, data, options)

    ceiling, best = most_samples_per_second(options), max(plain, key=lambda result: result.warm)
    rows = [["", "Samples/s, warm", "Samples/s, cold", "Peak GiB", "Share of the matrix rate"]]
    rows += [
        [x.name, *(f"{v:.3g}" for v in x[1:]), f"{x.warm / ceiling:.0%}"] for x in (*plain, ours)
    ]
    ratios = (f"{a / b:.2f}" for a, b in zip(ours[1:], best[1:], strict=True))
    title = f"{options.model}, {options.resolution} px, {options.steps} steps"
    print_table(
        f"{title}, {DTYPES[options.precision]}", [*rows, ["Ratio to the fastest", *ratios, ""]]
    )


if __name__ == "__main__":
    main()
