"""Consistency distillation and training (arXiv 2303.01469), and improved training (2310.14189).

The jump from one point of a grid must land where the jump from the point before it does. The three
methods differ in their settings alone. A jump of no length is the identity, which anchors them.
"""

import torch
from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.methods.base import Loss, Turn
from lcm_toolkit.methods.flow_map import FlowMap
from lcm_toolkit.models.families import Condition
from lcm_toolkit.pipelines.scheduling_flow_map import DiscreteNetwork


class Consistency(FlowMap):
    def times(self, random: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """The start, the step's end and the jump's end."""
        span, gaps = self.range, random.draw(lambda _: self.grid_size - 1.0)
        is_uniform = self.settings.time_sampler == "uniform"
        t = span.karras_time(self.uniform(random)) if is_uniform else self.time(random)
        place = span.karras_level(self.start(t, random)) * gaps
        # LCMScheduler will visit timesteps of its own, so there the grid slides over all of them.
        slides = isinstance(self.flow.network, DiscreteNetwork)
        place = (place + 0.5 if slides else place.ceil().clamp(min=1)).minimum(gaps)
        t, s = span.karras_time(place / gaps), span.karras_time((place - 1).clamp(min=0) / gaps)
        return t, s, self.end_before(s, random)

    def end_before(self, latest: Tensor, random: Draws) -> Tensor:
        low, high = self.flow.positions[0], self.path.position(latest)
        earlier = self.path.time_at(low + self.uniform(random) * (high - low))
        return self.end(earlier, random, at_data=self.range.first)

    def weight(self, t: Tensor, s: Tensor) -> Tensor | None:
        return 1 / (t - s) if self.settings.gap_weighting else None

    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        (t, s, r), own = self.times(random), Estimate(clean, random.normal(clean.shape[1:]))
        noisy, condition = self.path.mix(*own, t), self.perturbed(condition, random)
        with torch.no_grad():
            field = self.field(own, condition)
            stepped = self.solved(field, field(noisy, t), noisy, t, s)
            target = self.target.jump(stepped, s, condition, r)
        prediction = self.student.jump(noisy, t, condition, r)
        return self.scored(prediction, target, t, r, self.weight(t, s))

    def target_decay(self) -> float:
        """It nears 1 as a grid grows."""
        sizes = self.settings.grid_size
        power = sizes[0] / max(self.grid_size - 1, sizes[0]) if len(set(sizes)) > 1 else 1
        return self.settings.ema_decay**power
