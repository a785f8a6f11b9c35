"""How listing and encoding grow with the number of images, on the tiny model.

python -m benchmarks.scale [COUNT ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import lcm_toolkit
from benchmarks.harness import isolated, peak_gibibytes, print_table
from benchmarks.random_models import saved_model
from lcm_toolkit.training import preparation


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    pixels = np.random.default_rng(count).integers(256, size=(count, 16, 16, 3), dtype=np.uint8)
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"{number}.bmp")
        (folder / f"{number}.txt").write_text(f"study {number % 1000}")


def one_step(model: Path, data: Path, encode_all: bool) -> tuple[float, float]:
    if encode_all:  # as a run long enough to use every image would
        preparation.samples_wanted = lambda settings, dataset, used: len(dataset.examples)
    started = time.perf_counter()
    places = {name: data.parent / f"{name}-{encode_all}" for name in ("output", "cache_dir")}
    lcm_toolkit.train("lcm-lora", teacher=model, data=data, max_steps=1, validate_every=0, **places)
    return time.perf_counter() - started, peak_gibibytes()


def main() -> None:
    model = saved_model("tiny-sd")
    rows = [["Images", "Using all: s", "Peak GiB", "Using 16: s", "Peak GiB"]]
    for count in map(int, sys.argv[1:] or [10_000, 100_000]):
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch) / "images"
            isolated(write_images, data, count)
            runs = [isolated(one_step, model, data, encode_all) for encode_all in (True, False)]
        rows.append([f"{count:,}", *(f"{value:.2f}" for run in runs for value in run)])
    print_table("A one-step run", rows)


if __name__ == "__main__":
    main()
