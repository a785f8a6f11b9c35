"""Continuous-time consistency models (arXiv 2410.11081): sCT, or sCD when there is a teacher."""

import torch
from torch import Tensor

from lcm_toolkit.diffusion.flow_maps import jump_coefficients
from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.schedule import Estimate, per_sample
from lcm_toolkit.methods.base import Loss, Turn
from lcm_toolkit.methods.continuous import Continuous
from lcm_toolkit.models.families import Condition

NORM_OFFSET = 0.1


class ContinuousConsistency(Continuous):
    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        (t, r), own = self.span(random), Estimate(clean, random.normal(clean.shape[1:]))
        noisy, condition = self.path.mix(*own, t), self.perturbed(condition, random)
        field, warmth = self.field(own, condition), self.warmth(random)
        with torch.no_grad():
            here = field(noisy, t)
        _, drift = self.drift(field, here, noisy, t, r, condition, warmth)
        # The paper's G, which already holds its prior weight.
        tangent = per_sample(jump_coefficients(self.path, t, r)[0]).to(drift) * drift
        norm = tangent.flatten(1).norm(dim=1)
        output = self.velocity(noisy, t, condition, r) / self.path.spread
        target = output.detach() + tangent / per_sample(norm + NORM_OFFSET)
        # The loss itself says little, since every tangent is scaled to about one size.
        return self.scored(output, target, t, r)._replace(figures={"tangent_norm": norm})
