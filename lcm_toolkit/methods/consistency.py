"""Consistency distillation and training (arXiv 2303.01469), and improved training (2310.14189).

The jump from one point t of a grid must land where the target's jump from the point s before it
does. A jump of no length is the identity, which anchors them. The three methods differ in their
settings alone.
"""

from typing import Annotated, Any, Literal

from pydantic import Field
lazy import torch
lazy from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.methods.defaults import BySize
from lcm_toolkit.methods.flow_map import EDM_RATIOS, FlowMap
from lcm_toolkit.methods.flow_map_settings import FlowMapSettings, GridSize
from lcm_toolkit.settings import BY_MODEL, Several
lazy from lcm_toolkit.diffusion.schedule import Estimate
lazy from lcm_toolkit.diffusion.times import grid_size
lazy from lcm_toolkit.families import Family
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch


class ConsistencySettings(FlowMapSettings):
    grid_size: Annotated[list[GridSize], Several, Field(min_length=1, max_length=2)] = BY_MODEL
    """Points of the time grid: one number, or those at the run's start and end."""
    curriculum: Literal["root", "doubling"] = BY_MODEL
    """How the grid grows from the one to the other."""
    solver: Literal["euler", "ddim", "heun"] = BY_MODEL
    """For the step from one point to the next."""
    gap_weighting: bool = BY_MODEL
    """Divide the loss by the length of that step."""
    group_size: Annotated[int, Field(ge=1, le=64)] = 4
    """Samples that --distance mmd compares as a set."""


class Consistency(FlowMap):
    Settings = ConsistencySettings
    defaults = FlowMap.defaults.updated(
        always={
            "path": "edm",
            "data_spread": 0.5,
            "solver": "ddim",
            "curriculum": "root",
            "gap_weighting": False,
        }
    )
    noise_ratios = EDM_RATIOS
    has_target = compares_images = takes_small_differences = True

    def __init__(self, settings: ConsistencySettings, family: Family) -> None:
        super().__init__(settings, family)
        self.group_size = settings.group_size if settings.distance == "mmd" else 1

    @property
    def forwards_per_sample(self) -> float:
        return 8 if self.settings.teacher else 4

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        super().check_settings(settings)
        if settings.grid_size and settings.grid_size[0] > settings.grid_size[-1]:
            raise ToolkitError("--grid-size takes the smaller size first.")

    def annealed(self, progress: Progress) -> dict[str, float]:
        points = grid_size(self.settings.curriculum, self.settings.grid_size, progress.fraction)
        return super().annealed(progress) | {"gaps": points - 1}

    def times(self, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The start t, the step's end s and the jump's end r."""
        span, random, gaps = self.range, batch.random, batch.annealed["gaps"]
        is_uniform = self.settings.time_sampler == "uniform"
        t = span.karras_time(self.uniform(random)) if is_uniform else self.time(random)
        place = span.karras_level(self.start(t, random)) * gaps
        # A stock scheduler will visit times of its own, so there the grid slides over all of them.
        slides = not self.family.needs_flow_map_scheduler
        place = (place + 0.5 if slides else place.ceil().clamp(min=1)).minimum(gaps)
        t, s = span.karras_time(place / gaps), span.karras_time((place - 1).clamp(min=0) / gaps)
        return t, s, self.end_before(s, batch)

    def end_before(self, latest: Tensor, batch: MicroBatch) -> Tensor:
        low, high = self.range.positions[0], self.path.position(latest)
        earlier = self.path.time_at(low + self.uniform(batch.random) * (high - low))
        return self.end(earlier, batch, at_data=self.range.first)

    def weight(self, t: Tensor, s: Tensor) -> Tensor | None:
        return 1 / (t - s) if self.settings.gap_weighting else None

    def loss(self, batch: MicroBatch) -> Loss:
        t, s, r = self.times(batch)
        own = Estimate(batch.clean, batch.random.normal(batch.clean.shape[1:]))
        x, inputs = self.path.mix(*own, t), self.with_dropout(batch)
        with torch.no_grad():
            field = self.field(own, inputs)
            target = self.target.jump(self.solved(field, field(x, t), x, t, s), s, *inputs, end=r)
        return self.scored(self.student.jump(x, t, *inputs, end=r), target, t, r, self.weight(t, s))

    def target_decay(self, progress: Progress) -> float:
        """It nears 1 as a grid grows."""
        sizes, gaps = self.settings.grid_size, self.annealed(progress)["gaps"]
        return self.settings.ema_decay ** (
            sizes[0] / max(gaps, sizes[0]) if len(set(sizes)) > 1 else 1
        )


class Cd(Consistency):
    """Consistency distillation."""

    name = "cd"
    starts = ("teacher",)
    takes_small_differences = False
    defaults = Consistency.defaults.updated(
        always={
            "solver": "heun",
            "grid_size": BySize([10], [18], [40]),
            "distance": BySize("huber", "l2", "l2"),
            "gap_weighting": BySize(True, False, False),
        },
        full={"ema_decay": BySize(0.5, 0.5, 0.95)},
    )


class Ct(Consistency):
    """Consistency training from scratch."""

    name = "ct"
    defaults = Consistency.defaults.updated(
        always={
            "grid_size": BySize([2, 12], [2, 151], [2, 201]),
            "ema_decay": BySize(0.5, 0.9, 0.95),
        }
    )


class Ict(Consistency):
    """Improved consistency training from scratch."""

    name = "ict"
    defaults = Consistency.defaults.updated(
        always={
            "time_sampler": "lognormal",
            "time_mean": -1.1,
            "time_deviation": 2.0,
            "curriculum": "doubling",
            "grid_size": BySize([11, 41], [11, 1281], [11, 1281]),
            "distance": "huber",
            "gap_weighting": True,
        }
    )
