"""Peak host memory while a teacher is loaded for LoRA training, beside the weights that it holds.

    python -m benchmarks.loading [--model sd15|sdxl] [--teacher FOLDER_OR_FILE ...]

The peak is counted from the process's memory once its libraries are imported.
"""

import argparse
import time
from pathlib import Path

import psutil

from benchmarks.harness import isolated, peak_host_bytes, print_table
from benchmarks.random_models import ARCHITECTURES, saved_model
from lcm_toolkit.methods import training_settings
from lcm_toolkit.training.plan import Plan


def measure(teacher: Path, configs: Path) -> list[str]:
    given = {"teacher": teacher, "teacher_config": configs if teacher.is_file() else None}
    plan = Plan(training_settings("lcm-lora", dry_run=True, mixed_precision="bf16", **given))
    idle, started = psutil.Process().memory_info().rss, time.perf_counter()
    networks = plan.build_networks()
    seconds, rows = time.perf_counter() - started, []
    models = [networks.teacher.network, networks.student.network]
    for stage in ("U-Net", "and text encoders"):
        if stage != "U-Net":
            models += [plan.family.source.load(x, plan.dtype) for x in plan.family.text_encoders]
        storages = {x.untyped_storage() for model in models for x in model.parameters()}
        held, peak = sum(x.nbytes() for x in storages), peak_host_bytes() - idle
        rows += [f"{held / 2**30:.2f}", f"{peak / 2**30:.2f}", f"{peak / held:.2f}"]
    return [teacher.name, f"{idle / 2**30:.2f}", f"{seconds:.1f}", *rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", choices=ARCHITECTURES, default="sdxl")
    parser.add_argument("--teacher", type=Path, nargs="+", default=[])
    options = parser.parse_args()
    model = isolated(saved_model, options.model)
    figures = ["held, GiB", "peak, GiB", "ratio"]
    heading = ["", "Libraries, GiB", "U-Net, s", *figures, *(f"with text: {x}" for x in figures)]
    rows = [isolated(measure, teacher, model) for teacher in (model, *options.teacher)]
    print_table(f"{options.model}, into bf16", [heading, *rows])


if __name__ == "__main__":
    main()
