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
from lcm_toolkit.evaluation.results import Role, Row
from lcm_toolkit.families import Family
from lcm_toolkit.families.pipeline_classes import build_pipeline
from lcm_toolkit.inference.loading import load_located, pipeline_dtype
from lcm_toolkit.inference.locating import Located
from lcm_toolkit.pipelines.few_step import network_of, seeded_steps
from lcm_toolkit.pipelines.scheduling_few_step import even_steps

STEPS = (1, 2, 4)
SOLVER_NAMES = {"dpm-solver++": "DPM-Solver++", "ddim": "Euler"}


@dataclass(frozen=True)
class Trial:
    """What every baseline is asked to generate."""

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
        """The reference set has seeds of its own; all baselines share the others."""
        entropy = np.random.SeedSequence([self.seed, Stream.EVALUATION, number, as_reference])
        return torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))


@dataclass
class Baseline:
    row: Row
    pipeline: Any
    scheduler: Any
    # None leaves it to the pipeline.
    guidance: float | None
    # Where a stock pipeline is run, its family, which knows how it takes its guidance.
    stock: Family | None = None

    def generate(
        self, trial: Trial, numbers: range, as_reference: bool = False
    ) -> list[Image.Image]:
        options: dict[str, Any] = {"batch_size": len(numbers)}
        if hasattr(self.pipeline, "tokenizer"):
            options = {"prompt": [trial.prompt(number) for number in numbers]}
            options |= {"height": trial.resolution, "width": trial.resolution}
            options |= self._text_options(trial.negative_prompt, len(numbers))
        elif getattr(self.pipeline, "classes", None):
            options = {"prompt": list(map(trial.prompt, numbers)), "guidance_scale": self.guidance}
        if self.row.role != "teacher":
            options |= even_steps(self.scheduler, self.row.steps)
        self.pipeline.scheduler = self.scheduler
        generators = [trial.generator(number, as_reference) for number in numbers]
        options |= {"num_inference_steps": self.row.steps, "generator": generators}
        with seeded_steps(self.scheduler, generators):
            return self.pipeline(**options).images

    def _text_options(self, negative_prompt: str, count: int) -> dict[str, Any]:
        family, scale = self.stock, self.guidance
        if family is None or scale is None:
            return {} if scale is None else {"guidance_scale": scale}
        length = {"max_sequence_length": family.text_length} if family.text_length else {}
        if self.row.role == "undistilled":
            return length | family.unguided(scale)
        return length | family.guided_call(scale, negative_prompt and [negative_prompt] * count)

    def show_and_time(self, trial: Trial, count: int) -> None:
        """Generate the first images one at a time. The median leaves out the warm-up."""
        seconds = []
        for number in range(count):
            started = time.perf_counter()
            self.row.images += self.generate(trial, range(number, number + 1))
            seconds.append(time.perf_counter() - started)
        self.row.milliseconds = 1000 * statistics.median(seconds)

    def recipe(self) -> list[Any]:
        config = {k: v for k, v in self.scheduler.config.items() if not k.startswith("_")}
        sampler = [type(self.scheduler).__name__, sorted(config.items())]
        return [sampler, self.row.steps, self.guidance, str(network_of(self.pipeline).dtype)]


def _dtype(family: Family, device: torch.device) -> torch.dtype:
    """Not a CPU's bf16, in which fusing would round a faint LoRA away."""
    dtype = pipeline_dtype(family, device)
    return torch.float32 if dtype == torch.bfloat16 and device.type == "cpu" else dtype


def _for_measuring(pipeline: Any) -> Any:
    pipeline.set_progress_bar_config(disable=True)
    if getattr(pipeline, "safety_checker", None):
        pipeline.safety_checker = None  # its black squares would count against a baseline
    return pipeline


def student_baselines(
    student: Located, name: str, role: Role, guidance: float | None, device: torch.device
) -> list[Baseline]:
    pipeline = _for_measuring(
        load_located(student, device=device, dtype=_dtype(student.family, device))
    )
    if student.lora and pipeline.dtype != torch.bfloat16:  # timed as it would be deployed
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
    family, counts = student.family, list(STEPS)
    scale = guidance if family.has_guidance_input else None
    if family.needs_flow_map_scheduler:
        scale, counts = None, sorted({*STEPS, family.source.training["steps"]})
    return [Baseline(Row(name, role, n, n), pipeline, pipeline.scheduler, scale) for n in counts]


def teacher_baselines(
    teacher: Family, student_scheduler: Any, guidance: float, steps: int, device: torch.device
) -> list[Baseline]:
    """The teacher at full steps first, then its two ways to match the student's cost."""
    pipeline = build_pipeline(teacher.pipeline_class(), teacher.source, _dtype(teacher, device))
    pipeline, solver = _for_measuring(pipeline.to(device)), teacher.schedule.scheduler
    each = teacher.guidance(guidance, guidance).calls
    entries = [(Row("Teacher", "teacher", steps, steps * each), solver, guidance)]
    undistilled = solver if teacher.needs_flow_map_scheduler else student_scheduler
    scale = guidance if teacher.reads_guidance else 1.0
    entries += [(Row("Undistilled", "undistilled", n, n), undistilled, scale) for n in STEPS]
    name = SOLVER_NAMES[teacher.schedule.sampler]
    for calls in () if undistilled is solver else (*STEPS, 2 * STEPS[-1]):
        if calls >= each:  # one call is one unguided step: the undistilled row
            own = solver
            if calls == each and solver.config.get("shift_terminal"):  # one step cannot stretch
                own = solver.from_config(solver.config, shift_terminal=None)
            entries.append((Row(name, "solver", calls // each, calls), own, guidance))
    return [Baseline(row, pipeline, sampler, scale, teacher) for row, sampler, scale in entries]
