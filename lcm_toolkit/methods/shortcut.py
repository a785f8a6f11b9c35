"""Shortcut models (arXiv 2410.12557): one jump must equal two of half its length.

Most samples learn the field itself, as the shortest jump. Each longer one bootstraps from there.
"""

import math

import torch
from torch import Tensor

from lcm_toolkit.diffusion.flow_maps import jump_coefficients
from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.schedule import per_sample
from lcm_toolkit.methods.base import Loss, Turn, comes_up
from lcm_toolkit.methods.flow_map import FlowMap, first_rows
from lcm_toolkit.models.families import Condition
from lcm_toolkit.pipelines.scheduling_flow_map import per_image

# Half-way samples and bootstrapped velocities are held to this many standard deviations.
LIMIT = 4


class Shortcut(FlowMap):
    def singles_out(self, number: int) -> bool:
        return comes_up(number, self.settings.jump_share)

    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        count, finest = turn.singled_out, self.settings.finest_steps
        levels = random.integers(int(math.log2(finest)))
        steps = torch.cat([2 ** levels[:count], torch.full_like(levels[count:], finest)]).double()
        place = (self.uniform(random) * steps).floor() + 1
        t, half_way, r = (self.flow.time_within((place - x) / steps) for x in (0, 0.5, 1))
        noise, condition = random.normal(clean.shape[1:]), self.perturbed(condition, random)
        noisy, target = self.path.mix(clean, noise, t), self.path.velocity(clean, noise, t)
        if count:
            x, start, middle, end = (y[:count] for y in (noisy, t, half_way, r))
            some, are_shortest = first_rows(condition, count), 2 * steps[:count] == finest
            target[:count] = self.two_halves(x, start, middle, end, some, are_shortest)
        return self.scored(self.velocity(noisy, t, condition, r), target, t, r)

    @torch.no_grad()
    def two_halves(
        self, x: Tensor, t: Tensor, s: Tensor, r: Tensor, condition: Condition, guided: Tensor
    ) -> Tensor:
        """Only the shortest halves are `guided`: longer jumps inherit it from them."""
        scales = self.target.scales(self.settings.usual_guidance, x)
        scales = None if scales is None else scales.where(guided, 1)
        limit = LIMIT * per_sample(self.path.coefficients(s)[1].clamp(min=1)).to(x)
        middle = self.path.mix(*self.target.guided(x, t, condition | {"end": s}, scales), s)
        middle = middle.clamp(-limit, limit)
        landed = self.path.mix(*self.target.guided(middle, s, condition | {"end": r}, scales), r)
        p, q = per_image(x, *jump_coefficients(self.path, t, r))
        return ((landed - p * x) / q).clamp(-LIMIT, LIMIT)
