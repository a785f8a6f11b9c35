"""A cheap quality figure and a contact sheet, from seeds that training never sees."""

import time
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from lcm_toolkit.data.encoding import Encoder, chunks, draw
from lcm_toolkit.data.examples import Dataset
from lcm_toolkit.data.images import to_images
from lcm_toolkit.diffusion.randomness import Randomness, Stream, permutation
from lcm_toolkit.diffusion.samplers import jump_and_renoise, lcm_scheduler
from lcm_toolkit.evaluation.distances import patch_distance, patches
from lcm_toolkit.evaluation.results import Comparison, Role, Row
from lcm_toolkit.evaluation.sheets import COLUMNS
from lcm_toolkit.methods.settings import MethodSettings
from lcm_toolkit.models.autoencoder import Autoencoder
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.models.families import Condition
from lcm_toolkit.models.networks import Networks
from lcm_toolkit.runtime.precision import device_name
from lcm_toolkit.training.budget import PASSES_PER_DECODE
from lcm_toolkit.training.checkpoints import DIVERSITY, QUALITY

STEPS = (4, 2, 1)
ROLES = ("teacher", "undistilled", "student")
TIME_SHARE = 0.07
MIN_SAMPLES, MAX_SAMPLES, MAX_ROUNDS = 4, 256, 8


class Allowance:
    """How much validation a run can afford, counted in U-Net passes over one sample."""

    def __init__(self, settings: MethodSettings, training_passes: float, count: int = 0) -> None:
        passes = TIME_SHARE * training_passes
        teacher = settings.draw_steps * (2 if settings.usual_guidance > 1 else 1)
        once = teacher + 2 * sum(STEPS)  # the reference, and the final comparison
        self.count = count or max(MIN_SAMPLES, min(MAX_SAMPLES, int(passes / 2 / once)))
        sheet = min(self.count, COLUMNS) * PASSES_PER_DECODE
        each = self.count * STEPS[0] + sheet * (len(STEPS) + 1)
        self.final_passes = self.count * 2 * sum(STEPS) + sheet * 2 * len(STEPS)
        self.rounds = max(0, min(MAX_ROUNDS, int((passes - self.count * once) / each)))


def _spread(latents: Tensor) -> float:
    """The mean distance between the two seeds of each prompt."""
    differences = latents[1::2] - latents[:-1:2]
    return differences.nan_to_num(0, 0, 0).flatten(1).norm(dim=1).mean().item()


class Validator:
    def __init__(
        self,
        settings: MethodSettings,
        networks: Networks,
        dataset: Dataset,
        encoder: Encoder,
        allowance: Allowance,
    ) -> None:
        self.settings, self.networks, self.device = settings, networks, encoder.device
        self.rounds, self.final_passes = allowance.rounds, allowance.final_passes
        self.student = networks.student
        # Training takes its examples from the front of this order.
        order = permutation(len(dataset.examples), settings.seed, epoch=0)[::-1]
        seeds_each = 2 if settings.can_collapse else 1
        chosen = (order[i // seeds_each % len(order)] for i in range(allowance.count))
        self.prompts = [dataset.examples[index].text() for index in chosen]
        self.chunks = chunks(allowance.count, settings.resolution)
        self.conditions = [
            {
                name: x.cpu()
                for name, x in encoder.condition([self.prompts[i] for i in chunk]).items()
            }
            for chunk in self.chunks
        ]

    def run(self, final: bool) -> tuple[dict[str, float], Comparison]:
        """Return the figures to log, and all rows."""
        results = [self._reference]
        for steps in STEPS:
            if final:
                results.append(self._few_steps("undistilled", self.networks.teacher, steps, True))
            scored = final or steps == STEPS[0] or (self.settings.can_collapse and steps == 1)
            results.append(self._few_steps("student", self.student, steps, scored))
        results.sort(key=lambda result: (ROLES.index(result[0].role), result[0].steps))
        autoencoder = Autoencoder(self.student.family, self.device, self.student.dtype)
        for row, latents in results:
            row.pictures = row.pictures or to_images(autoencoder.decode(latents[:COLUMNS]))
        rows = [row for row, _ in results]
        comparison = Comparison(
            rows,
            prompts=self.prompts[:COLUMNS],
            samples=len(self.prompts),
            reference="the teacher's latents from the same held-out seeds",
            timing=f"U-Net only, per image in a batch, on {device_name(self.device)}",
            guidance_scale=self._guidance_scale(),
        )
        scores = {QUALITY: rows[-1].scores[QUALITY]}
        if self.settings.can_collapse:
            students = (x for row, x in results if row.role == "student" and row.scores)
            scores[DIVERSITY] = min(map(_spread, students)) / _spread(self._reference[1])
        return scores, comparison

    def _guidance_scale(self) -> float | None:
        if not self.student.family.reads_text:
            return None
        return 1.0 if self.settings.lora_rank else self.settings.usual_guidance

    @cached_property
    def _reference(self) -> tuple[Row, Tensor]:
        guidance, steps = self.settings.usual_guidance, self.settings.draw_steps
        teacher = self.networks.teacher
        latents, milliseconds = self._sample(
            lambda noises, condition: draw(teacher, noises[0], condition, guidance, steps), True
        )
        calls = steps * (2 if guidance > 1 else 1)
        return Row("Teacher", "teacher", steps, calls, milliseconds), latents

    def _few_steps(
        self, role: Role, denoiser: Denoiser, steps: int, scored: bool
    ) -> tuple[Row, Tensor]:
        scheduler = lcm_scheduler(self.networks.schedule, self.networks.grid_spacing)
        scheduler.set_timesteps(steps)

        def sample(noises: Tensor, condition: Condition) -> Tensor:
            guidance = torch.full(
                (noises.shape[1],), self.settings.usual_guidance, device=self.device
            )
            denoise = partial(denoiser, condition=condition, guidance=guidance)
            return jump_and_renoise(
                denoise, self.networks.schedule, noises, scheduler.timesteps.tolist()
            )

        latents, milliseconds = self._sample(sample, scored)
        row = Row(role.capitalize(), role, steps, steps, milliseconds)
        if scored:
            row.scores[QUALITY] = patch_distance(
                patches(latents.nan_to_num(0, 0, 0)), patches(self._reference[1])
            )
        return row, latents

    def _sample(
        self, sampler: Callable[[Tensor, Condition], Tensor], whole: bool
    ) -> tuple[Tensor, float]:
        """Sample all seeds, or only those on the sheet. Also return milliseconds per image."""
        shape = (max(STEPS), *self.student.family.latent_shape(self.settings.resolution))
        started, batches = time.perf_counter(), []
        for chunk, condition in zip(self.chunks, self.conditions, strict=True):
            numbers = chunk if whole else range(chunk.start, min(chunk.stop, COLUMNS))
            if numbers:
                random = Randomness(self.settings.seed, Stream.VALIDATION, numbers, self.device)
                part = {name: x[: len(numbers)].to(self.device) for name, x in condition.items()}
                batches.append(sampler(random.normal(shape).transpose(0, 1), part).cpu())
        latents = torch.cat(batches)
        return latents, 1000 * (time.perf_counter() - started) / len(latents)
