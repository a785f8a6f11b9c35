"""What sCM, MeanFlow and ESC share: where a jump lands must not change along the field."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

lazy import torch
lazy from torch import Tensor

from lcm_toolkit.methods.base import Progress
from lcm_toolkit.methods.flow_map import FlowMap
from lcm_toolkit.methods.flow_map_settings import FlowMapSettings, GridSize, Share
from lcm_toolkit.settings import BY_MODEL
lazy from lcm_toolkit.diffusion.schedule import Estimate
lazy from lcm_toolkit.diffusion.solvers import Field, jump_coefficients
lazy from lcm_toolkit.families import Condition
lazy from lcm_toolkit.methods.micro_batch import Inputs, MicroBatch
lazy from lcm_toolkit.models.networks import Networks
lazy from lcm_toolkit.pipelines.scheduling_flow_map import per_sample
lazy from lcm_toolkit.runtime.tangents import with_tangent


class ContinuousSettings(FlowMapSettings):
    grid_size: GridSize | None = None
    """Train in discrete time, on steps of a grid of this size. Default: continuous time."""
    solver: Literal["euler", "ddim", "heun"] = BY_MODEL
    """For those steps."""
    tangent_warmup: Share = BY_MODEL
    """Share of the run over which the derivative's weight rises from 0 to 1."""


class Continuous(FlowMap):
    Settings: ClassVar[type[ContinuousSettings]] = ContinuousSettings
    starts: ClassVar[tuple[str, ...]] = ("teacher", "model")
    defaults = FlowMap.defaults.updated(always={"solver": "ddim", "tangent_warmup": 0.0})
    takes_tangents = True

    def prepare(self, networks: Networks, embed_negative: Callable[[str], Condition]) -> None:
        super().prepare(networks, embed_negative)
        self.unfused = replace(self.student, network=networks.unfused_student)

    def annealed(self, progress: Progress) -> dict[str, float]:
        length = self.settings.tangent_warmup
        weight = min(1.0, progress.fraction / length) if length else 1.0
        return super().annealed(progress) | {"tangent_weight": weight}

    def times(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """A jump's start and end: the later and the earlier of two times, if both are random."""
        t = self.time(batch.random)
        other = self.time(batch.random) if self.reads_end else t
        return self.start(t.maximum(other), batch.random), self.end(t.minimum(other), batch)

    def drift(
        self,
        field: Field,
        here: Estimate,
        x: Tensor,
        t: Tensor,
        r: Tensor,
        inputs: Inputs,
        weight: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The student's velocity w, and how fast its landing p * x + q * w moves along the field.

        That is p * (v - w) + weight * q * (dw/dt + curvature * x), where v is the velocity of
        `here`, the field's value at `x` and `t`. Call it without gradients.
        """
        path, (p, q) = self.path, jump_coefficients(self.path, t, r)
        velocity, p, weighted_q = (
            path.velocity(*here, t),
            per_sample(p, x),
            per_sample(weight * q, x),
        )
        if self.settings.grid_size:
            own, whole = self._secant(field, here, x, t, r, inputs)
            return own, torch.lerp(p * (velocity - own), whole, per_sample(weight, x))

        def own_velocity(x: Tensor, t: Tensor) -> Tensor:
            return path.velocity(*self.unfused(x, t, *inputs, end=r), t)

        # Scaling the direction, not the result, keeps it within half precision's range.
        own, change = with_tangent(own_velocity, (x, t), (weighted_q * velocity, weight * q))
        return own, p * (velocity - own) + change + path.curvature * weighted_q * x

    def _secant(
        self, field: Field, here: Estimate, x: Tensor, t: Tensor, r: Tensor, inputs: Inputs
    ) -> tuple[Tensor, Tensor]:
        """In discrete time: the difference over one step of a grid."""
        path, (low, high) = self.path, self.range.positions
        step = (high - low) / (self.settings.grid_size - 1)
        s = path.time_at((path.position(t) - step).clamp(min=low)).maximum(r)
        later = self.student.jump(self.solved(field, here, x, t, s), s, *inputs, end=r)
        estimate, length = self.student(x, t, *inputs, end=r), (t - s).clamp(min=1e-4)
        return path.velocity(*estimate, t), (path.mix(*estimate, r) - later) / per_sample(length, x)
