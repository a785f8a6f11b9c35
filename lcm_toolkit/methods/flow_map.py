"""The design space of arXiv 2512.11831: a path, times, a field, a solver and a distance.

A method samples a start t and an end r. It teaches the student's jump from t to r to agree with a
short step along the field, from t to s, followed by the rest of the jump. Settings choose each
part.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar

lazy import torch
lazy from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method, Progress
from lcm_toolkit.methods.flow_map_settings import DEFAULTS, FlowMapSettings
from lcm_toolkit.settings import flag
lazy from lcm_toolkit.diffusion.distances import DISTANCES, grouped_mmd
lazy from lcm_toolkit.diffusion.randomness import RandomStream, seeded
lazy from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule, flow_map_schedule
lazy from lcm_toolkit.diffusion.solvers import SOLVERS, Field
lazy from lcm_toolkit.diffusion.times import TimeRange, end_at_data_probability
lazy from lcm_toolkit.families import Condition, Family
lazy from lcm_toolkit.families.presets import Preset
lazy from lcm_toolkit.loaders.source import ModelSource
lazy from lcm_toolkit.methods.micro_batch import Inputs, Loss, MicroBatch
lazy from lcm_toolkit.models.dropout import KEYS
lazy from lcm_toolkit.models.loss_networks import LogVariance, Lpips
lazy from lcm_toolkit.models.networks import EXPORTED, Networks, NetworkSpec, Weights
lazy from lcm_toolkit.pipelines.scheduling_flow_map import PATHS, FlowMapScheduler

SHORTEST_JUMP = 1e-3
# The least and most noise over signal on EDM's path, which never reaches pure noise.
EDM_RATIOS = (0.002, 80.0)


class FlowMap(Method):
    Settings: ClassVar[type[FlowMapSettings]] = FlowMapSettings
    defaults = DEFAULTS
    # The settings that may name what a student starts from.
    starts: ClassVar[tuple[str, ...]] = ("model",)
    # Whether it learns --guidance without a teacher. If not, sampling applies it.
    learns_guidance: ClassVar[bool] = False
    # The least and most noise over signal, where the path and the teacher leave that open.
    noise_ratios: ClassVar[tuple[float, float]] = (0.0, math.inf)
    has_target: ClassVar[bool] = False
    compares_images: ClassVar[bool] = False
    takes_tangents: ClassVar[bool] = False

    def __init__(self, settings: Any, family: Family) -> None:
        super().__init__(settings, family)
        name, self.reads_end = settings.teacher, settings.end_time != "fixed"
        is_resized = settings.resolution != family.native_resolution
        if name and family.needs_flow_map_scheduler and is_resized:
            raise ToolkitError(f"{name} makes one size only; leave out --resolution.")
        if family.needs_flow_map_scheduler and (
            settings.prediction_type or settings.zero_snr is not None
        ):
            raise ToolkitError(
                f"{family.source.name} has no noise schedule for --prediction-type or --zero-snr."
            )
        if settings.distance == "lpips" and family.image_components:
            raise ToolkitError("--distance lpips compares images, so it cannot train on latents.")
        if settings.distance == "lpips" and not find_spec("torchmetrics"):
            raise ToolkitError("--distance lpips needs torchmetrics; install the lpips extra.")
        if self.reads_end and not family.takes_timestep_cond:
            raise ToolkitError(f"{name} has no input for a jump's end; use --end-time fixed.")
        # The one that it trains along.
        self.schedule = flow_map_schedule(self._scheduler())
        self.path, self.range = self.schedule.path, TimeRange(self.schedule)

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        super().check_settings(settings)
        given = [name for name in ("teacher", "model") if getattr(settings, name)]
        if len(given) != 1 or given[0] not in cls.starts:
            both = ", not both" if len(cls.starts) == len(given) == 2 else ""
            raise ToolkitError(f"{cls.name} takes {' or '.join(map(flag, cls.starts))}{both}.")
        settings.check_start()
        if settings.guidance and len(set(settings.guidance)) > 1:
            raise ToolkitError(f"{cls.name} takes one --guidance, not a range.")
        if settings.fsdp:
            raise ToolkitError(f"{cls.name} cannot shard its networks; leave out --fsdp.")
        if settings.distance in ("lpips", "mmd") and not cls.compares_images:
            raise ToolkitError(f"{cls.name} compares velocities; use --distance l2, l1 or huber.")
        if settings.ema_decay and not cls.has_target:
            raise ToolkitError(f"{cls.name} has no target network; leave out --ema-decay.")

    @classmethod
    def source(cls, settings: Any) -> ModelSource:
        if settings.teacher:
            return super().source(settings)
        shape = (settings.resolution, settings.channels or 3, settings.classes or [])
        return Preset(settings.model, *shape, settings.vae, settings.latent_shift)

    @property
    def restarts(self) -> bool:
        """Whether sampling jumps to data at every step, and adds noise again."""
        return not self.reads_end

    def _scheduler(self) -> FlowMapScheduler:
        """The method's path, as far as any teacher covers it. Limits are atan(noise / signal)."""
        settings, family = self.settings, self.family
        path = PATHS[settings.path](settings.data_spread)
        low, high = map(math.atan, EDM_RATIOS if settings.path == "edm" else self.noise_ratios)
        network = {"path": settings.path, "spread": path.std, "time_scale": settings.time_scale}
        clip_range = None if family.image_components else 1.0
        if settings.teacher:
            taught = family.few_step_schedule(settings.lora_rank > 0)
            network, clip_range = taught.parameterization.config, taught.clip_range
            alpha, sigma = taught.path.coefficients(taught.levels[[0, -1]])
            lowest, highest = torch.atan2(sigma, alpha).tolist()
            if family.needs_flow_map_scheduler:
                low, high = max(low, lowest), min(high, highest)
            else:  # a stock scheduler starts at the last level, if the path has a time for that
                low, high = lowest, highest if highest < math.pi / 2 else high
        limits = torch.tensor([low, high], dtype=torch.float64)
        first, last = path.time_of(limits.cos(), limits.sin()).tolist()
        return FlowMapScheduler(
            path=settings.path,
            spread=path.std,
            first=first,
            last=last,
            network=network,
            restarts=self.restarts,
            reads_end=self.reads_end,
            clip_range=clip_range,
        )

    def student_schedule(self, quartered: bool = False) -> NoiseSchedule:
        """A student that always jumps to data gets a stock scheduler, if its family has one."""
        is_stock = not (self.reads_end or self.family.needs_flow_map_scheduler)
        return super().student_schedule() if is_stock else self.schedule

    def average_decays(self) -> dict[str, float]:
        decay = self.settings.export_decay
        return super().average_decays() | ({EXPORTED: decay} if decay else {})

    @cached_property
    def spec(self) -> NetworkSpec:
        spec = replace(
            super().spec, dropout=self.settings.dropout, takes_tangents=self.takes_tangents
        )
        is_learned = self.settings.teacher or self.learns_guidance
        return spec if is_learned else replace(spec, guidance=self.guidance)

    def prepare(self, networks: Networks, embed_negative: Callable[[str], Condition]) -> None:
        super().prepare(networks, embed_negative)
        self.teacher, self.student, self.target = (
            replace(denoiser, schedule=self.schedule, guidance=self.guidance)
            for denoiser in (networks.teacher, networks.student, networks.target)
        )
        with seeded(self.settings.seed):
            self.log_variance = (
                LogVariance().to(self.device) if self.settings.learned_weighting else None
            )
            name = self.settings.distance
            self.distance: Any = Lpips(self.device) if name == "lpips" else DISTANCES.get(name)

    @property
    def players(self) -> dict[str, Weights]:
        head = self.log_variance
        return super().players | ({"weighting": dict(head.named_parameters())} if head else {})

    def adam_betas(self, player: str) -> tuple[float, float]:
        return self.settings.adam_beta1, self.settings.adam_beta2

    def annealed(self, progress: Progress) -> dict[str, float]:
        return {
            "end_at_data": end_at_data_probability(progress.fraction, self.settings.gradual_share)
        }

    def uniform(self, random: RandomStream) -> Tensor:
        """In fp64. Samples that an MMD compares share their number, and so their times."""
        numbers = random.sample(lambda generator: generator.random())
        if self.settings.distance != "mmd":
            return numbers
        rows = torch.arange(len(numbers), device=self.device)
        return numbers[rows // self.group_size * self.group_size]

    def time(self, random: RandomStream) -> Tensor:
        settings, uniform = self.settings, self.uniform(random)
        if settings.time_sampler == "uniform":
            return self.schedule.scheduler.time_within(uniform)
        return self.range.log_normal(uniform, settings.time_mean, settings.time_deviation)

    def start(self, t: Tensor, random: RandomStream) -> Tensor:
        """Move --one-step-share of the times to where sampling starts."""
        return t.masked_fill(self.uniform(random) < self.settings.one_step_share, self.range.last)

    def end(self, earlier: Tensor, batch: MicroBatch, at_data: float = 0.0) -> Tensor:
        """`earlier` is the random end. A fixed one is `at_data`."""
        if self.settings.end_time == "random":
            return earlier
        if self.settings.end_time == "fixed":
            return torch.full_like(earlier, at_data)
        return earlier.masked_fill(
            self.uniform(batch.random) < batch.annealed["end_at_data"], at_data
        )

    def with_dropout(self, batch: MicroBatch) -> Inputs:
        """The condition with some labels dropped, and the keys of the dropout masks."""
        condition, settings = dict(batch.condition), self.settings
        if "label" in condition and not settings.teacher:
            dropped = batch.random.uniform(0, 1) < settings.label_dropout
            condition["label"] = condition["label"].masked_fill(dropped, len(self.family.classes))
        return Inputs(condition, batch.random.integers(KEYS) if settings.dropout else None)

    def field(self, own: Estimate, inputs: Inputs) -> Field:
        """The guided teacher's ODE or, with no teacher, the line through the sample's own parts."""
        if not self.settings.teacher:
            return lambda x, t: own
        return lambda x, t: self.schedule.clip(self.teacher.guided(x, t, *inputs), t)

    def solved(self, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
        return SOLVERS[self.settings.solver](self.path, field, here, x, t, s)

    def velocity(self, x: Tensor, t: Tensor, inputs: Inputs, r: Tensor) -> Tensor:
        """The student's: on the linear path, the average velocity of its jump to `r`."""
        return self.path.velocity(*self.student(x, t, *inputs, end=r), t)

    def scored(
        self, prediction: Tensor, target: Tensor, t: Tensor, r: Tensor, weight: Tensor | None = None
    ) -> Loss:
        """The distance d, times `weight`, then as d / stopgrad(d + c)^p and as d / e^u + u."""
        settings, size = self.settings, prediction.shape[1:].numel()
        if settings.distance == "mmd":
            length = (self.path.position(t) - self.path.position(r)).clamp(min=SHORTEST_JUMP)
            width = (self.path.std * length).to(target)
            distance = size * grouped_mmd(prediction, target, width, self.group_size)
        else:
            distance = self.distance(prediction, target)
        loss = distance if weight is None else distance * weight.to(distance.dtype)
        if power := settings.adaptive_power:  # the papers' c is for an error summed over the sample
            summed = loss * size if settings.distance in ("l2", "l1") else loss
            loss = summed / (summed.detach() + settings.adaptive_constant) ** power
        losses = {"student": loss}
        if self.log_variance:
            u = self.log_variance(self.path.position(t))
            losses = {
                "student": loss * (-u.detach()).exp(),
                "weighting": loss.detach() * (-u).exp() + u,
            }
        stages = {"teacher" if settings.teacher else "target": target, "student": loss}
        return Loss(losses, stages, {"distance": distance})
