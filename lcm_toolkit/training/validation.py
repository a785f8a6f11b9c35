"""A cheap quality score and a contact sheet, from seeds that training never sees."""

import itertools
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor

from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.encoding import MEAN, Encoder, chunks
from lcm_toolkit.data.examples import Dataset
from lcm_toolkit.data.images import to_images
from lcm_toolkit.diffusion.randomness import SeededStream, Stream, permutation
from lcm_toolkit.evaluation.distances import patch_distance, patches
from lcm_toolkit.evaluation.intervals import BLOCKS, Score, jackknife
from lcm_toolkit.evaluation.results import Comparison, Role, Row
from lcm_toolkit.evaluation.sheets import COLUMNS
from lcm_toolkit.methods.base import Method
from lcm_toolkit.models.autoencoder import Autoencoder
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.runtime.distributed import all_gather
from lcm_toolkit.runtime.precision import device_name
from lcm_toolkit.training.checkpoints import (
    DISTANCES,
    DIVERSITY,
    DIVERSITY_MARGIN,
    QUALITY,
    SAMPLES,
)

FEWER_STEPS, NOISES = (2, 1), 4
ROLES = ("teacher", "undistilled", "student")
TIME_FRACTION, FORWARDS_PER_DECODE = 0.07, 3
MIN_SAMPLES, MAX_SAMPLES, MAX_ROUNDS = 4, 256, 8


class Allowance:
    """How much validation a run can afford, counted in forward passes of one sample."""

    def __init__(
        self, method: Method, training_forwards: float, count: int, may_grow: bool
    ) -> None:
        """`count` is that of the run's earlier validations, if any."""
        forwards = TIME_FRACTION * training_forwards
        steps = (method.sampling_steps, *FEWER_STEPS)
        teacher = method.settings.draw_steps * method.guidance.calls
        once = teacher + 2 * sum(steps)  # the reference, and the final comparison
        affordable = max(MIN_SAMPLES, min(MAX_SAMPLES, int(forwards / 2 / once)))
        self.count = max(count, affordable) if may_grow or not count else count
        sheet = min(self.count, COLUMNS) * FORWARDS_PER_DECODE
        each = self.count * (steps[0] + 1) + sheet * (len(steps) + 1)
        self.final_forwards = self.count * 2 * sum(steps) + sheet * 2 * len(steps)
        self.rounds = max(0, min(MAX_ROUNDS, int((forwards - self.count * once) / each)))


def _diversity(latents: Tensor, reference: Tensor) -> Score:
    """The mean distance between the two seeds of each prompt, as a share of the reference's."""
    own, wanted = (
        (x[1::2] - x[:-1:2]).nan_to_num(0, 0, 0).flatten(1).norm(dim=1)
        for x in (latents, reference)
    )

    def share(kept: Tensor) -> dict[str, float]:
        return {DIVERSITY: float(own[kept].mean() / wanted[kept].mean().clamp(min=1e-12))}

    return jackknife(share, torch.arange(len(own)) % BLOCKS)[DIVERSITY]


class Validator:
    def __init__(
        self,
        method: Method,
        dataset: Dataset,
        encoder: Encoder,
        batches: Batches,
        allowance: Allowance,
    ) -> None:
        settings, self.method, self.device = method.settings, method, encoder.device
        self.settings, self.teacher = settings, method.networks.teacher
        self.rounds, self.final_forwards = allowance.rounds, allowance.final_forwards
        self.student, self.batches = method.networks.exported, batches
        dataset = replace(dataset, examples=dataset.held_out or dataset.examples)
        # Training takes its examples from the front of this order. With no teacher they are the
        # reference, whose classes the samples must share.
        order = permutation(len(dataset.examples), settings.seed, epoch=0)
        order = order[::-1] if settings.teacher else order
        seeds_each = 2 if method.can_collapse else 1
        texts = [x.text() for x in itertools.islice(dataset.taken(order), allowance.count)]
        self.prompts = [texts[i // seeds_each % len(texts)] for i in range(allowance.count)]
        self.chunks = chunks(allowance.count, settings.resolution)
        conditions = (encoder.condition([self.prompts[i] for i in chunk]) for chunk in self.chunks)
        self.conditions = [{name: x.cpu() for name, x in some.items()} for some in conditions]
        self._blocks = torch.arange(allowance.count) // seeds_each % BLOCKS
        # A critic pulls the student toward the data, which may well be away from the teacher.
        real = self._training_latents() if method.can_collapse and dataset.has_images else []
        self._real = torch.stack(real) if real else None

    def run(self, final: bool) -> tuple[dict[str, Any], Comparison]:
        """Return the scores to log, and all rows."""
        results = [self._reference]
        method, settings, usual = self.method, self.settings, self.method.sampling_steps
        for steps in (usual, *FEWER_STEPS):
            if final and settings.teacher:
                results.append(self._few_steps("undistilled", self._undistilled, steps, True))
            scored = final or steps in (usual, 1)
            results.append(self._few_steps("student", self.student, steps, scored))
        results.sort(key=lambda result: (ROLES.index(result[0].role), result[0].steps))
        autoencoder = Autoencoder(
            self.student.family, self.device, self.student.dtype, without="encoder"
        )
        for row, latents in results:
            row.images = row.images or to_images(autoencoder.decode(latents[:COLUMNS]))
        rows = [row for row, _ in results]
        comparison = Comparison(
            rows,
            prompts=self.prompts[:COLUMNS],
            samples=len(self.prompts),
            reference="the teacher's latents from the same held-out seeds"
            if settings.teacher
            else "training images",
            timing=f"network only, per image in a batch, on {device_name(self.device)}",
            guidance_scale=self._guidance_scale(),
        )
        ends = {
            row.steps: (row, x)
            for row, x in results
            if row.role == "student" and row.steps in (1, usual)
        }
        distances = {f"{steps}/reference": row.score(QUALITY) for steps, (row, _) in ends.items()}
        scores: dict[str, Any] = {QUALITY: rows[-1].scores[QUALITY], SAMPLES: len(self.prompts)}
        if method.can_collapse:
            diversity = min(_diversity(x, self._reference[1]) for _, x in ends.values())
            scores |= {DIVERSITY: diversity.value, DIVERSITY_MARGIN: diversity.margin()}
        if self._real is not None:
            distances |= {f"{k}/data": self._distance(x, self._real) for k, (_, x) in ends.items()}
        return scores | {DISTANCES: distances}, comparison

    def _distance(self, latents: Tensor, reference: Tensor) -> Score:
        sets = patches(latents.nan_to_num(0, 0, 0)), patches(reference)

        def distance(kept: Tensor) -> dict[str, float]:
            return {QUALITY: patch_distance(*({k: x[kept] for k, x in y.items()} for y in sets))}

        return jackknife(distance, self._blocks)[QUALITY]

    def _training_latents(self) -> list[Tensor]:
        shape = self.batches.samples[0].shape
        samples = itertools.cycle(x for x in self.batches.samples if x.shape == shape)
        taken = itertools.islice(samples, len(self.prompts))
        return [self.batches.cache[sample.latent][MEAN] for sample in taken]

    def _guidance_scale(self) -> float | None:
        """What a stock pipeline is to be given."""
        if not self.student.family.reads_text or self.student.schedule.reads_end:
            return None
        guidance = self.student.guidance
        if guidance.kind == "embedded":
            return guidance.scale
        return self.student.family.unguided(guidance.scale).get("guidance_scale")

    @cached_property
    def _undistilled(self) -> Denoiser:
        """The unguided teacher, at the student's times if it can take them."""
        schedule = self.student.schedule
        if schedule.reads_end or self.student.family.needs_flow_map_scheduler:
            schedule = self.student.family.few_step_schedule(as_lora=True)
        return replace(
            self.teacher, schedule=schedule, guidance=replace(self.student.guidance, kind="baked")
        )

    @cached_property
    def _reference(self) -> tuple[Row, Tensor]:
        if not self.settings.teacher:
            return Row("Data", "teacher", 0, 0), torch.stack(self._training_latents())
        steps = self.settings.draw_steps
        latents, milliseconds = self._sample(self.teacher, steps, True)
        calls = steps * self.teacher.guidance.calls
        return Row("Teacher", "teacher", steps, calls, milliseconds), latents

    def _few_steps(
        self, role: Role, denoiser: Denoiser, steps: int, scored: bool
    ) -> tuple[Row, Tensor]:
        latents, milliseconds = self._sample(denoiser, steps, scored)
        row = Row(role.capitalize(), role, steps, steps, milliseconds)
        if scored:
            row.record({QUALITY: self._distance(latents, self._reference[1])})
        return row, latents

    def _sample(self, denoiser: Denoiser, steps: int, whole: bool) -> tuple[Tensor, float]:
        """Sample all seeds, or only those on the sheet. Also return milliseconds per image."""
        shape = (NOISES, *self.student.family.latent_shape(self.settings.resolution))
        # Processes take turns at the chunks. Under FSDP each must run every chunk.
        process = PartialState()
        rank, size = (
            (0, 1) if self.settings.fsdp else (process.process_index, process.num_processes)
        )
        grid = denoiser.schedule.grid(steps)
        if denoiser is self.teacher and self.settings.teacher:
            times = denoiser.family.teacher_times(steps, self.settings.resolution)
            grid = denoiser.schedule.points(times)
        started, own = time.perf_counter(), {}
        for chunk, condition in list(zip(self.chunks, self.conditions, strict=True))[rank::size]:
            numbers = chunk if whole else range(chunk.start, min(chunk.stop, COLUMNS))
            if numbers:
                random = SeededStream(self.settings.seed, Stream.VALIDATION, numbers, self.device)
                part = {name: x[: len(numbers)].to(self.device) for name, x in condition.items()}
                noises = random.normal(shape).transpose(0, 1)
                own[chunk.start] = denoiser.sample(noises, part, grid).cpu()
        pace = (time.perf_counter() - started) / max(1, sum(map(len, own.values())))
        parts = {**some for some in all_gather(own)}
        return torch.cat([parts[start] for start in sorted(parts)]), 1000 * pace
