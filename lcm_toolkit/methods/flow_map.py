"""The design space of arXiv 2512.11831: a path, times, a field, a solver and a distance.

A method draws a start t and an end r, and teaches the student's jump from t to r to agree with a
short step along the field followed by the rest of the jump. Settings choose each part.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.diffusion.distances import absolute_error, grouped_mmd, squared_error, whole_huber
from lcm_toolkit.diffusion.flow_maps import SOLVERS, Field
from lcm_toolkit.diffusion.randomness import Draws, seeded
from lcm_toolkit.diffusion.schedule import Estimate, per_sample
from lcm_toolkit.diffusion.times import TimeRange, gradual_share, grid_size
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Loss, Method, Turn
from lcm_toolkit.methods.flow_settings import FlowMapSettings
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.models.dropout import KEYS
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.models.flow_denoiser import FlowDenoiser
from lcm_toolkit.models.loss_networks import LogVariance, Lpips
from lcm_toolkit.models.networks import Networks, Weights, training_flow
from lcm_toolkit.pipelines.scheduling_flow_map import per_image

type Distance = Callable[[Tensor, Tensor], Tensor]
DISTANCES: dict[str, Distance] = {"l2": squared_error, "l1": absolute_error, "huber": whole_huber}
SHORTEST_JUMP = 1e-3


class FlowMap(Method):
    settings: Any

    def __init__(self, settings: FlowMapSettings, networks: Networks) -> None:
        super().__init__(settings, networks)
        self.family, self.device = networks.student.family, networks.student.device
        self.flow = training_flow(self.family, settings).to(self.device)
        self.path, self.range = self.flow.path, TimeRange(self.flow)
        self.teacher, self.student, self.target = map(
            self.on_path, (networks.teacher, networks.student, networks.target)
        )
        with seeded(settings.seed):
            self.log_variance = (
                LogVariance().to(self.device) if settings.learned_weighting else None
            )
            is_lpips = settings.distance == "lpips"
            self.distances = DISTANCES | ({"lpips": Lpips(self.device)} if is_lpips else {})

    @classmethod
    def check(cls, settings: FlowMapSettings, family: Family) -> None:
        if settings.distance == "lpips" and family.image_components:
            raise ToolkitError("--distance lpips compares pictures, so it cannot train on latents.")
        if settings.distance == "lpips" and not find_spec("torchmetrics"):
            raise ToolkitError("--distance lpips needs torchmetrics; install the lpips extra.")
        if settings.reads_end and not family.takes_second_time:
            raise ToolkitError(
                f"{settings.teacher} has no input for a jump's end; use --end-time fixed."
            )

    def on_path(self, denoiser: Denoiser) -> FlowDenoiser:
        if isinstance(denoiser, FlowDenoiser):
            return replace(denoiser, schedule=self.flow)
        return FlowDenoiser(denoiser.unet, self.family, self.flow, denoiser.dtype)

    def prepare(self, embed: Callable[[str], Condition]) -> None:
        super().prepare(embed)
        for denoiser in (self.teacher, self.student, self.target, self.networks.exported):
            denoiser.unconditional = self.networks.teacher.unconditional

    @property
    def players(self) -> dict[str, Weights]:
        head = self.log_variance
        return super().players | ({"weighting": dict(head.named_parameters())} if head else {})

    def turns(self, step: int) -> list[Turn]:
        return [Turn(tuple(self.players))]

    @property
    def progress(self) -> float:
        return self.step / self.total_steps

    @property
    def grid_size(self) -> int:
        return grid_size(self.settings.curriculum, self.settings.grid_size, self.progress)

    def uniform(self, random: Draws) -> Tensor:
        """In fp64. Samples that an MMD compares share their number, and so their times."""
        numbers = random.draw(lambda generator: generator.random())
        if self.settings.distance != "mmd":
            return numbers
        size = self.settings.samples_per_group
        return numbers[torch.arange(len(numbers), device=self.device) // size * size]

    def time(self, random: Draws) -> Tensor:
        settings, uniform = self.settings, self.uniform(random)
        if settings.time_sampler == "uniform":
            return self.flow.time_within(uniform)
        return self.range.log_normal(uniform, settings.time_mean, settings.time_deviation)

    def start(self, t: Tensor, random: Draws) -> Tensor:
        """Move a share of the times to where sampling starts."""
        return t.masked_fill(self.uniform(random) < self.settings.one_step_share, self.range.last)

    def end(self, earlier: Tensor, random: Draws, at_data: float = 0.0) -> Tensor:
        """`earlier` is the random end. A fixed one is `at_data`."""
        settings = self.settings
        if settings.end_time == "random":
            return earlier
        if settings.end_time == "fixed":
            return torch.full_like(earlier, at_data)
        share = random.draw(lambda _: gradual_share(self.progress, settings.gradual_share))
        return earlier.masked_fill(self.uniform(random) < share, at_data)

    def perturbed(self, condition: Condition, random: Draws) -> Condition:
        """With some labels dropped, and the keys of the dropout masks."""
        condition, settings = dict(condition), self.settings
        if "label" in condition and not settings.teacher:
            dropped = random.uniform(0, 1) < settings.label_dropout
            condition["label"] = condition["label"].masked_fill(dropped, len(self.family.classes))
        return condition | ({"dropout": random.integers(KEYS)} if settings.dropout else {})

    def field(self, own: Estimate, condition: Condition) -> Field:
        """The guided teacher's ODE or, with no teacher, the line through the sample's own parts."""

        def taught(x: Tensor, t: Tensor) -> Estimate:
            scales = self.teacher.scales(self.settings.usual_guidance, x)
            clean, noise = self.teacher.guided(x, t, condition, scales)
            if not (limit := self.flow.config.clip_range):
                return Estimate(clean, noise)
            (a, b), held = per_image(x, *self.path.coefficients(t)), clean.clamp(-limit, limit)
            return Estimate(held, noise + a / b.clamp(min=1e-6) * (clean - held))

        return taught if self.settings.teacher else lambda x, t: own

    def solved(self, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
        return SOLVERS[self.settings.solver](self.path, field, here, x, t, s)

    def velocity(self, x: Tensor, t: Tensor, condition: Condition, r: Tensor) -> Tensor:
        """The student's: on the linear path, the average velocity of its jump."""
        return self.path.velocity(*self.student(x, t, condition | {"end": r}), t)

    def scored(
        self, prediction: Tensor, target: Tensor, t: Tensor, r: Tensor, weight: Tensor | None = None
    ) -> Loss:
        settings, size = self.settings, prediction.shape[1:].numel()
        if settings.distance == "mmd":
            width = self.path.spread * (self.path.position(t) - self.path.position(r)).clamp(
                min=SHORTEST_JUMP
            )
            distance = size * grouped_mmd(prediction, target, width.to(target), settings.group_size)
        else:
            distance = self.distances[settings.distance](prediction, target)
        loss = distance if weight is None else distance * weight.to(distance.dtype)
        if settings.adaptive_power:  # the papers' constant is for an error summed over the sample
            summed = loss * size if settings.distance in ("l2", "l1") else loss
            loss = (
                summed / (summed.detach() + settings.adaptive_constant) ** settings.adaptive_power
            )
        losses = {"student": loss}
        if self.log_variance:
            level = self.log_variance(self.path.position(t))
            losses["student"] = loss * (-level.detach()).exp()
            losses["weighting"] = loss.detach() * (-level).exp() + level
        stages = {"teacher" if settings.teacher else "target": target, "student": loss}
        return Loss(losses, stages, {"distance": distance})


def first_rows(condition: Condition, count: int) -> Condition:
    return {name: value[:count] for name, value in condition.items()}


def first_parts(estimate: Estimate, count: int) -> Estimate:
    return Estimate(estimate.clean[:count], estimate.noise[:count])


def chosen(rows: Tensor, first: Estimate, others: Estimate) -> Estimate:
    """`first` where `rows` is true."""
    return Estimate(*(torch.where(per_sample(rows), *x) for x in zip(first, others, strict=True)))
