"""What sCM, MeanFlow and ESC share: where a jump lands must not change along the field."""

from dataclasses import replace

import torch
from torch import Tensor

from lcm_toolkit.diffusion.flow_maps import Field, jump_coefficients
from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.methods.flow_map import FlowMap
from lcm_toolkit.methods.flow_settings import ContinuousSettings
from lcm_toolkit.models.families import Condition
from lcm_toolkit.models.networks import Networks
from lcm_toolkit.pipelines.scheduling_flow_map import per_image
from lcm_toolkit.runtime.tangents import with_tangent


class Continuous(FlowMap):
    def __init__(self, settings: ContinuousSettings, networks: Networks) -> None:
        super().__init__(settings, networks)
        self.unfused = replace(self.student, unet=networks.unfused_student)

    def span(self, random: Draws) -> tuple[Tensor, Tensor]:
        """A jump's start and end: the later and the earlier of two times, if both are drawn."""
        t = other = self.time(random)
        if self.settings.reads_end:
            other = self.time(random)
        return self.start(t.maximum(other), random), self.end(t.minimum(other), random)

    def warmth(self, random: Draws) -> Tensor:
        """The weight of the derivative, which may rise from 0 over the first steps."""
        length = self.settings.tangent_warmup
        return random.draw(lambda _: min(1.0, self.progress / length) if length else 1.0)

    @torch.no_grad()
    def drift(
        self,
        field: Field,
        here: Estimate,
        x: Tensor,
        t: Tensor,
        r: Tensor,
        condition: Condition,
        warmth: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The student's velocity w, and how fast its landing p * x + q * w moves along the field.

        That is p * (v - w) + warmth * q * (dw/dt + curvature * x), where v is the velocity of
        `here`, the field's value at `x` and `t`.
        """
        path, (p, q) = self.path, jump_coefficients(self.path, t, r)
        velocity, (p, warm_q, weight) = path.velocity(*here, t), per_image(x, p, warmth * q, warmth)
        if self.settings.grid_size:
            own, whole = self._secant(field, here, x, t, r, condition)
            return own, torch.lerp(p * (velocity - own), whole, weight)

        def own_velocity(x: Tensor, t: Tensor) -> Tensor:
            return path.velocity(*self.unfused(x, t, condition | {"end": r}), t)

        # Scaling the direction, not the result, keeps it within half precision's range.
        own, change = with_tangent(own_velocity, (x, t), (warm_q * velocity, warmth * q))
        return own, p * (velocity - own) + change + path.curvature * warm_q * x

    def _secant(
        self, field: Field, here: Estimate, x: Tensor, t: Tensor, r: Tensor, condition: Condition
    ) -> tuple[Tensor, Tensor]:
        """In discrete time: the difference over one step of a grid."""
        path, (low, high) = self.path, self.flow.positions
        step = (high - low) / (self.settings.grid_size - 1)
        s = path.time_at((path.position(t) - step).clamp(min=low)).maximum(r)
        later = self.student.jump(self.solved(field, here, x, t, s), s, condition, r)
        estimate = self.student(x, t, condition | {"end": r})
        length = per_image(x, (t - s).clamp(min=1e-4))[0]
        return path.velocity(*estimate, t), (path.mix(*estimate, r) - later) / length
