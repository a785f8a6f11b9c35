"""Each method's step time and peak memory on a full-size model, as a LoRA with default settings.

    python -m benchmarks.methods [--model sd15|sdxl] [--methods NAME ...] [--memory GIB]

Each is a whole run through the public API, validation and export included. With --memory, the run
may allocate no more than that on the GPU, and chooses its own batch layout to fit. The
estimates are those of --dry-run.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from transformers import Dinov2Config, Dinov2Model

from benchmarks.harness import DEVICE, isolated, peak_gibibytes, print_table
from benchmarks.random_models import ARCHITECTURES, saved_model
from benchmarks.training import write_images
from lcm_toolkit.files import read_json_lines
from lcm_toolkit.methods import METHODS, training_settings
from lcm_toolkit.training.forecast import step_flops, sustained_rate
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.run import run_training

ON_GPU = DEVICE.type == "cuda"


def run(method: str, model: Path, scratch: Path, options: argparse.Namespace) -> list[str]:
    if options.memory:
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction(options.memory * 2**30 / total)
    settings = training_settings(
        method,
        teacher=model,
        data=scratch / "images",
        output=scratch / method,
        cache_dir=scratch / "cache",
        max_steps=options.steps,
        batch_size=options.batch_size,
        resolution=options.resolution,
        validate_every=options.steps if ON_GPU else 0,
        **({"discriminator": scratch / "dino"} if method == "add" else {}),
    )
    plan = Plan(settings)
    estimates = step_flops(plan) / sustained_rate(plan), plan.estimate.peak(plan.layout) / 2**30
    output = run_training(settings)
    rates = [
        row["samples_per_second"]
        for row in read_json_lines(output / "metrics.jsonl")
        if "loss" in row
    ]
    seconds = options.batch_size / statistics.median(rates[len(rates) // 2 :])
    return [method, *(f"{x:.3g}" for x in (seconds, estimates[0], peak_gibibytes(), estimates[1]))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", choices=ARCHITECTURES, default="sd15")
    parser.add_argument(
        "--methods", choices=METHODS, nargs="+", default=["lcm-lora", "add", "dmd2"]
    )
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--batch-size", type=int, default=4 if ON_GPU else 1)
    parser.add_argument("--steps", type=int, default=10 if ON_GPU else 1)
    parser.add_argument("--memory", type=float)
    options = parser.parse_args()
    native = 1024 if "xl" in options.model else 512
    options.resolution = options.resolution or (native if ON_GPU else 256)

    model, rows = (
        isolated(saved_model, options.model),
        [["", "Seconds per step", "Estimated", "Peak GiB", "Estimated"]],
    )
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_images(scratch / "images", 2 * options.batch_size, options.resolution)
        small = Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518)
        Dinov2Model(small).save_pretrained(scratch / "dino")
        rows += [isolated(run, method, model, scratch, options) for method in options.methods]
    limit = f", within {options.memory:g} GiB" if options.memory else ""
    print_table(
        f"{options.model}, {options.resolution} px, batch {options.batch_size}{limit}", rows
    )


if __name__ == "__main__":
    main()
