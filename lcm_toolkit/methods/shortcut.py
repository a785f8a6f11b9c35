"""Shortcut models (arXiv 2410.12557): one jump must equal two of half its length.

Most samples learn the field itself, as the shortest jump. Each longer one bootstraps from there.
"""

import math
from typing import Annotated, Any

from pydantic import Field
lazy import torch
lazy from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import comes_up
from lcm_toolkit.methods.defaults import BySize
from lcm_toolkit.methods.flow_map import FlowMap
from lcm_toolkit.methods.flow_map_settings import FlowMapSettings
from lcm_toolkit.settings import BY_MODEL
lazy from lcm_toolkit.diffusion.solvers import jump_coefficients
lazy from lcm_toolkit.methods.micro_batch import Inputs, Loss, MicroBatch
lazy from lcm_toolkit.pipelines.scheduling_flow_map import per_sample

# Half-way samples and bootstrapped velocities are held to this many standard deviations.
LIMIT = 4


class ShortcutSettings(FlowMapSettings):
    jump_share: Annotated[float, Field(gt=0, lt=1)] = BY_MODEL
    """Share of samples that learn a jump. The others learn the field."""
    finest_steps: Annotated[int, Field(ge=2, le=1024)] = BY_MODEL
    """The field is learned as this many steps: a power of 2."""


class Shortcut(FlowMap):
    """A shortcut model from scratch, which doubles its step by bootstrapping."""

    name = "shortcut"
    Settings = ShortcutSettings
    learns_guidance = has_target = True
    defaults = FlowMap.defaults.updated(
        always={
            "end_time": "random",
            "jump_share": BySize(0.25, 0.125, 0.125),
            "finest_steps": BySize(16, 128, 128),
            "ema_decay": BySize(0.0, 0.999, 0.999),
        }
    )

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        super().check_settings(settings)
        if settings.finest_steps and settings.finest_steps.bit_count() > 1:
            raise ToolkitError("--finest-steps must be a power of 2.")
        own = settings.end_time in (None, "random") and settings.time_sampler in (None, "uniform")
        if not own or settings.one_step_share:
            raise ToolkitError(
                "shortcut's times are halves, quarters and so on; leave out --end-time, "
                "--time-sampler and --one-step-share."
            )

    @property
    def forwards_per_sample(self) -> float:
        return 3 + 2 * self.settings.jump_share

    def singles_out(self, number: int) -> bool:
        return comes_up(number, self.settings.jump_share)

    def loss(self, batch: MicroBatch) -> Loss:
        clean, random = batch.clean, batch.random
        count, finest = batch.turn.singled_out, self.settings.finest_steps
        levels = random.integers(int(math.log2(finest)))
        steps = torch.cat([2 ** levels[:count], torch.full_like(levels[count:], finest)]).double()
        place = (self.uniform(random) * steps).floor() + 1
        t, s, r = (self.schedule.scheduler.time_within((place - y) / steps) for y in (0, 0.5, 1))
        noise, inputs = random.normal(clean.shape[1:]), self.with_dropout(batch)
        x, target = self.path.mix(clean, noise, t), self.path.velocity(clean, noise, t)
        if count:
            # Only the shortest halves are guided: longer jumps inherit it from them.
            scale = torch.where(2 * steps[:count] == finest, self.guidance.scale, 1.0)
            with torch.no_grad():
                target[:count] = self.two_halves(
                    x[:count], t[:count], s[:count], r[:count], inputs.first(count), scale
                )
        return self.scored(self.velocity(x, t, inputs, r), target, t, r)

    def two_halves(
        self, x: Tensor, t: Tensor, s: Tensor, r: Tensor, inputs: Inputs, scale: Tensor
    ) -> Tensor:
        """The velocity of one jump that lands where the target's jumps to `s` and then `r` do."""
        limit = LIMIT * self.path.coefficients_for(x, s)[1].clamp(min=1)
        middle = self.path.mix(*self.target.guided(x, t, *inputs, end=s, scale=scale), s)
        middle = middle.clamp(-limit, limit)
        landed = self.path.mix(*self.target.guided(middle, s, *inputs, end=r, scale=scale), r)
        p, q = (per_sample(y, x) for y in jump_coefficients(self.path, t, r))
        return ((landed - p * x) / q).clamp(-LIMIT, LIMIT)
