"""Flow matching (arXiv 2210.02747): ordinary many-step training, which makes teachers."""

from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.methods.base import Loss, Turn
from lcm_toolkit.methods.flow_map import FlowMap
from lcm_toolkit.models.families import Condition


class FlowMatching(FlowMap):
    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        t, noise = self.start(self.time(random), random), random.normal(clean.shape[1:])
        noisy, condition = self.path.mix(clean, noise, t), self.perturbed(condition, random)
        target = self.path.velocity(clean, noise, t)
        return self.scored(self.velocity(noisy, t, condition, t), target, t, t)
