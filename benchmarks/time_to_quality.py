"""Quality against wall time on the bundled teacher, encoding included.

    python -m benchmarks.time_to_quality IMAGES --output FOLDER [--contenders NAME ...]

IMAGES comes from scripts/emoji_pictures.py. A contender is a method; several joined by +, which
follow each other and share the time; or `plain@RATE`: diffusers + peft as in the example script, at
that learning rate. Each result is kept in FOLDER, so that runs can be split over cores; the table
and the plot show all that is there.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image

import lcm_toolkit
from benchmarks.emoji_quality import Judge
from benchmarks.harness import print_table
from benchmarks.plain_lcm import PlainTrainer
from lcm_toolkit.evaluation.contenders import Contender
from lcm_toolkit.evaluation.results import Row
from lcm_toolkit.models.source import BUNDLED_FOLDER

STEPS, GUIDANCE, RANK, BATCH = (1, 4), 3.0, 16, 16
PLAIN_MINUTES, OUR_MINUTES = (0.8, 5.0, 8.0), (0.8, 5.0)


def plain_students(images: Path, rate: float, seed: int) -> Iterator[tuple[float, Any]]:
    """Its rate is constant, so one run gives every point. Reading files is not timed."""
    torch.manual_seed(seed)
    trainer = PlainTrainer(BUNDLED_FOLDER, torch.float32, 64, RANK, rate, GUIDANCE)
    files, seconds = sorted(images.glob("*.png")), 0.0
    pixels = trainer.pipeline.image_processor.preprocess(
        [Image.open(x).convert("RGB") for x in files]
    )
    prompts = [file.with_suffix(".txt").read_text() for file in files]
    for minutes in PLAIN_MINUTES:
        while seconds < 60 * minutes:
            chosen, started = torch.randperm(len(files))[:BATCH], time.perf_counter()
            trainer.step(pixels[chosen], [prompts[index] for index in chosen])
            seconds += time.perf_counter() - started
        parts = {"unet": trainer.student, "scheduler": trainer.scheduler}
        yield (
            minutes,
            type(trainer.pipeline)(
                **trainer.pipeline.components | parts, requires_safety_checker=False
            ),
        )


def our_students(images: Path, methods: list[str], seed: int) -> Iterator[tuple[float, Any]]:
    for minutes in OUR_MINUTES:
        with tempfile.TemporaryDirectory() as scratch:
            run = None
            for method in methods:
                run = lcm_toolkit.train(
                    method,
                    teacher="bundled",
                    data=images,
                    init=run,
                    output=Path(scratch, method),
                    cache_dir=Path(scratch, "cache"),
                    max_minutes=minutes / len(methods),
                    seed=seed,
                    validate_every=0,
                )
            yield minutes, lcm_toolkit.load(run)


def measure(options: argparse.Namespace) -> None:
    judge = Judge(GUIDANCE)
    for seed in options.seeds:
        for name in options.contenders:
            rate = name.partition("@")[2]
            students = (
                plain_students(options.images, float(rate), seed)
                if rate
                else our_students(options.images, name.split("+"), seed)
            )
            for minutes, pipeline in students:
                pipeline.set_progress_bar_config(disable=True)
                ways = (
                    Contender(Row(name, "student", n, n), pipeline, pipeline.scheduler, 1.0)
                    for n in STEPS
                )
                scores = [judge.scores(judge.features(way)[0])._asdict() for way in ways]
                result = {"name": name, "minutes": minutes, "scores": scores}
                (options.output / f"{name}-{minutes}-{seed}.json").write_text(json.dumps(result))


def summarise(folder: Path) -> None:
    results: dict = defaultdict(lambda: defaultdict(list))
    for result in (json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))):
        results[result["name"]][result["minutes"]].append(result["scores"])
    figure, rows = Figure(figsize=(8, 3.2), layout="constrained"), []
    for index, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for name, points in results.items():
            ranges = []
            for minutes, seeds in points.items():
                found = {key: [x[index][key] for x in seeds] for key in seeds[0][index]}
                distances = found["to_teacher"]
                ranges.append((statistics.mean(distances), min(distances), max(distances)))
                shares = (
                    f"{statistics.mean(found[key]):.1%}" for key in ("prompt_match", "diversity")
                )
                distance = "{:.1f} ({:.1f} to {:.1f})".format(*ranges[-1])
                rows.append(
                    [*map(str, (STEPS[index], name, minutes, len(seeds))), distance, *shares]
                )
            means, lows, highs = zip(*ranges, strict=True)
            axes.plot(list(points), means, "o-", label=name)
            axes.fill_between(list(points), lows, highs, alpha=0.2)
        axes.set(title=f"{STEPS[index]}-step pictures", xlabel="minutes", yscale="log")
    figure.axes[0].set_ylabel("Fréchet distance to the teacher")
    figure.axes[1].legend(frameon=False)
    figure.savefig(folder / "time_to_quality.png", dpi=100)
    heading = ["Steps", "", "Minutes", "Seeds", "Distance", "Prompt match", "Diversity"]
    print_table("Mean over seeds, and range", [heading, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument(
        "--contenders", nargs="*", default=["plain@1e-3", "lcm-lora", "lcm-lora+dmd2"]
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    measure(options)
    summarise(options.output)


if __name__ == "__main__":
    main()
