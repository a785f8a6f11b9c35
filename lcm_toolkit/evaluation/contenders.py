"""The ways of sampling that an evaluation compares, each run through a diffusers pipeline."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from lcm_toolkit.data.encoding import chunks
from lcm_toolkit.diffusion.randomness import Stream
from lcm_toolkit.diffusion.samplers import dpm_solver
from lcm_toolkit.evaluation.results import Role, Row
from lcm_toolkit.inference.loading import Located, load_located, pipeline_dtype
from lcm_toolkit.inference.pipeline_classes import build_pipeline, stock_class_for
from lcm_toolkit.models.families import Family, Flow
from lcm_toolkit.pipelines.scheduling_few_step import training_of

STEPS = (1, 2, 4)


@dataclass(frozen=True)
class Trial:
    """What every contender is asked to draw."""

    prompts: Sequence[str]
    samples: int
    resolution: int
    seed: int
    # For the rows that the teacher guides.
    negative_prompt: str = ""

    def prompt(self, number: int) -> str:
        return self.prompts[number % len(self.prompts)]

    def batches(self) -> list[range]:
        return chunks(self.samples, self.resolution)

    def generator(self, number: int, as_reference: bool) -> torch.Generator:
        """The reference set has seeds of its own; all contenders share the others."""
        entropy = np.random.SeedSequence([self.seed, Stream.EVALUATION, number, as_reference])
        return torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))


@dataclass
class Contender:
    row: Row
    pipeline: Any
    scheduler: Any
    # None leaves it to the pipeline.
    guidance: float | None

    def draw(self, trial: Trial, numbers: range, as_reference: bool = False) -> list[Image.Image]:
        options: dict[str, Any] = {"batch_size": len(numbers)}
        if hasattr(self.pipeline, "tokenizer"):
            options = {"prompt": [trial.prompt(number) for number in numbers]}
            options |= {"height": trial.resolution, "width": trial.resolution}
            options |= {} if self.guidance is None else {"guidance_scale": self.guidance}
            if trial.negative_prompt and self.row.role in ("teacher", "solver"):
                options["negative_prompt"] = [trial.negative_prompt] * len(numbers)
        elif getattr(self.pipeline, "classes", None):
            options = {"prompt": list(map(trial.prompt, numbers)), "guidance_scale": self.guidance}
        self.pipeline.scheduler = self.scheduler
        generators = [trial.generator(number, as_reference) for number in numbers]
        return self.pipeline(
            num_inference_steps=self.row.steps, generator=generators, **options
        ).images

    def show_and_time(self, trial: Trial, count: int) -> None:
        """Draw the first pictures one at a time. The median leaves out the warm-up."""
        seconds = []
        for number in range(count):
            started = time.perf_counter()
            self.row.pictures += self.draw(trial, range(number, number + 1))
            seconds.append(time.perf_counter() - started)
        self.row.milliseconds = 1000 * statistics.median(seconds)

    def recipe(self) -> list[Any]:
        config = {k: v for k, v in self.scheduler.config.items() if not k.startswith("_")}
        sampler = [type(self.scheduler).__name__, sorted(config.items())]
        return [sampler, self.row.steps, self.guidance, str(self.pipeline.unet.dtype)]


def _dtype(family: Family, device: torch.device) -> torch.dtype:
    """Never bf16, in which fusing would round a faint LoRA away."""
    dtype = pipeline_dtype(family, device)
    return torch.float32 if dtype == torch.bfloat16 else dtype


def _for_measuring(pipeline: Any) -> Any:
    pipeline.set_progress_bar_config(disable=True)
    if getattr(pipeline, "safety_checker", None):
        pipeline.safety_checker = None  # its black squares would count against a contender
    return pipeline


def student_contenders(
    student: Located, name: str, role: Role, guidance: float | None, device: torch.device
) -> list[Contender]:
    pipeline = _for_measuring(
        load_located(student, device=device, dtype=_dtype(student.family, device))
    )
    if student.lora:  # so that it is timed as it would be deployed
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
    family, counts = student.family, list(STEPS)
    scale = guidance if family.has_guidance_input else 1.0
    if isinstance(family, Flow):
        scale, counts = None, sorted({*STEPS, training_of(family.flow)["steps"]})
    return [Contender(Row(name, role, n, n), pipeline, pipeline.scheduler, scale) for n in counts]


def teacher_contenders(
    teacher: Family, student_scheduler: Any, guidance: float, steps: int, device: torch.device
) -> list[Contender]:
    """The teacher at full steps first, then its two ways to match the student's cost."""
    if isinstance(teacher, Flow):
        pipeline = _for_measuring(load_located(Located(teacher, None, {}, None), device=device))
        solver = student_scheduler = pipeline.scheduler
    else:
        pipeline_class = stock_class_for(teacher.name)
        pipeline = build_pipeline(pipeline_class, teacher.source, _dtype(teacher, device))
        pipeline, solver = _for_measuring(pipeline.to(device)), dpm_solver(teacher.schedule)
    calls_per_step = 2 if guidance > 1 else 1
    entries = [(Row("Teacher", "teacher", steps, steps * calls_per_step), solver, guidance)]
    entries += [(Row("Undistilled", "undistilled", n, n), student_scheduler, 1.0) for n in STEPS]
    for calls in () if isinstance(teacher, Flow) else (*STEPS, 2 * STEPS[-1]):
        if calls >= calls_per_step:  # one call is one unguided step: the undistilled row
            entries.append(
                (Row("DPM-Solver++", "solver", calls // calls_per_step, calls), solver, guidance)
            )
    return [Contender(row, pipeline, scheduler, scale) for row, scheduler, scale in entries]
