"""Quality against wall time, encoding included.

    python -m benchmarks.time_to_quality IMAGES --output FOLDER [--contenders NAME ...]

IMAGES holds captioned .png files, such as scripts/emoji_images.py makes for the bundled teacher.
Another --teacher draws its own if there are none, and is scored by DINOv2. A contender is a method,
or `plain@RATE`: diffusers + peft as in the example script, at that learning rate. It takes
lcm-lora's rank, batch size, guidance and precision for that teacher. Each result is kept in FOLDER,
so that runs can be split over cores; the table and the plot show all that is there.
"""

import argparse
import copy
import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import lcm_toolkit
from benchmarks.dino_quality import DinoScorer
from benchmarks.emoji_quality import EmojiScorer
from benchmarks.harness import print_table
from benchmarks.plain_lcm import PlainTrainer
from lcm_toolkit.data.images import read_image
from lcm_toolkit.evaluation.baselines import Baseline, Trial
from lcm_toolkit.evaluation.results import Row
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.methods import training_settings
from lcm_toolkit.runtime.precision import DTYPES
from lcm_toolkit.settings import BUNDLED, TrainSettings
from lcm_toolkit.training.plan import Plan

STEPS = (1, 4)


def plain_students(
    options: argparse.Namespace, usual: TrainSettings, rate: float, seed: int
) -> Iterator[tuple[float, Any]]:
    """Its rate is constant, so one run gives every point. Reading files is not timed."""
    torch.manual_seed(seed)
    folder, side = ModelSource(options.teacher).folder, usual.resolution
    dtype = DTYPES[usual.mixed_precision or "no"]
    trainer = PlainTrainer(folder, dtype, side, usual.lora_rank, rate, usual.guidance[0])
    files, seconds = sorted(options.images.glob("*.png")), 0.0
    pixels = torch.stack([read_image(file, side)[0] for file in files])
    prompts = [file.with_suffix(".txt").read_text() for file in files]
    for minutes in options.plain_minutes:
        while seconds < 60 * minutes:
            chosen, started = torch.randperm(len(files))[: usual.batch_size], time.perf_counter()
            trainer.step(pixels[chosen], [prompts[index] for index in chosen])
            seconds += time.perf_counter() - started
        pipeline = copy.copy(trainer.pipeline)
        pipeline.unet, pipeline.scheduler = trainer.student, trainer.scheduler
        yield minutes, pipeline


def our_students(
    options: argparse.Namespace, method: str, seed: int
) -> Iterator[tuple[float, Any]]:
    for minutes in options.minutes:
        with tempfile.TemporaryDirectory() as scratch:
            run = lcm_toolkit.train(
                method,
                teacher=options.teacher,
                data=options.images,
                output=Path(scratch, "run"),
                cache_dir=Path(scratch, "cache"),
                max_minutes=minutes,
                seed=seed,
                validate_every=0,
            )
            yield minutes, lcm_toolkit.load(run)


def scorer_for(options: argparse.Namespace, plan: Plan) -> Any:
    usual = plan.settings
    if options.teacher == BUNDLED:
        return EmojiScorer(usual.guidance[0])
    captions = sorted({file.read_text() for file in options.images.glob("*.txt")})
    trial = Trial(captions[: options.samples // 2] or [""], options.samples, usual.resolution, 0)
    saved = options.output / "reference.pt"
    scorer = DinoScorer(plan.family, trial, usual.guidance[0], options.teacher_steps, saved)
    if not options.images.exists():
        options.images.mkdir(parents=True)
        for numbers in trial.batches():
            pictures = scorer.teacher.generate(replace(trial, seed=1), numbers)
            for number, picture in zip(numbers, pictures, strict=True):
                picture.save(options.images / f"{number}.png")
                (options.images / f"{number}.txt").write_text(trial.prompt(number))
    return scorer


def measure(options: argparse.Namespace) -> None:
    plan = Plan(training_settings("lcm-lora", teacher=options.teacher, dry_run=True))
    scorer = scorer_for(options, plan)
    for seed, name in itertools.product(options.seeds, options.contenders):
        rate = name.partition("@")[2]
        students = (
            plain_students(options, plan.settings, float(rate), seed)
            if rate
            else our_students(options, name, seed)
        )
        for minutes, pipeline in students:
            pipeline.set_progress_bar_config(disable=True)
            ways = (
                Baseline(Row(name, "student", n, n), pipeline, pipeline.scheduler, 1.0)
                for n in STEPS
            )
            scores = [scorer.scores(scorer.features(way)[0])._asdict() for way in ways]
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
                    f"{statistics.mean(found[key]):.1%}" if key in found else ""
                    for key in ("prompt_match", "diversity")
                )
                distance = "{:.1f} ({:.1f} to {:.1f})".format(*ranges[-1])
                rows.append(
                    [*map(str, (STEPS[index], name, minutes, len(seeds))), distance, *shares]
                )
            means, lows, highs = zip(*ranges, strict=True)
            axes.plot(list(points), means, "o-", label=name)
            axes.fill_between(list(points), lows, highs, alpha=0.2)
        axes.set(title=f"{STEPS[index]}-step pictures", xlabel="minutes")
    figure.axes[0].set(ylabel="distance to the teacher", ylim=0)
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
    parser.add_argument("--contenders", nargs="*", default=["plain@1e-4", "lcm-lora", "auto"])
    parser.add_argument("--minutes", type=float, nargs="+", default=[0.8, 5.0])
    parser.add_argument("--plain-minutes", type=float, nargs="+", default=[0.8, 5.0, 8.0])
    parser.add_argument("--teacher", default=BUNDLED)
    parser.add_argument("--samples", type=int, default=400, help="for another teacher")
    parser.add_argument("--teacher-steps", type=int, default=25, help="for another teacher")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    measure(options)
    summarise(options.output)


if __name__ == "__main__":
    main()
