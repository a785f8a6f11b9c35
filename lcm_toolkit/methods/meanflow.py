"""MeanFlow (arXiv 2505.13447): the average velocity u of a jump obeys u = v - (t - r) du/dt.

Most samples have jumps of no length and learn v itself. Only the others pay for a derivative.
"""

import torch
from torch import Tensor

from lcm_toolkit.diffusion.flow_maps import Field
from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.methods.base import Loss, Turn, comes_up
from lcm_toolkit.methods.continuous import Continuous
from lcm_toolkit.methods.flow_map import chosen, first_parts, first_rows
from lcm_toolkit.models.families import Condition


class MeanFlow(Continuous):
    def singles_out(self, number: int) -> bool:
        """With no input for its end, a network learns one kind of jump only."""
        return comes_up(number, self.settings.jump_share) or not self.settings.reads_end

    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        count, (t, r) = turn.singled_out, self.span(random)
        own, r = Estimate(clean, random.normal(clean.shape[1:])), torch.cat([r[:count], t[count:]])
        noisy, seen = self.path.mix(*own, t), self.perturbed(condition, random)
        with torch.no_grad():
            own = self.unguided(own, t, condition, seen, random)
            guide = self.guided_field(own, seen)(noisy, t)
            target = self.path.velocity(*guide, t)
        if count:
            rows = first_rows(seen, count)
            field, here = (
                self.guided_field(first_parts(own, count), rows),
                first_parts(guide, count),
            )
            x, start, end, warmth = (y[:count] for y in (noisy, t, r, self.warmth(random)))
            velocity, drift = self.drift(field, here, x, start, end, rows, warmth)
            target[:count] = velocity + drift
        return self.scored(self.velocity(noisy, t, seen, r), target, t, r)

    def unguided(
        self, own: Estimate, t: Tensor, condition: Condition, seen: Condition, random: Draws
    ) -> Estimate:
        """The split that stands for the data's field. `seen` lacks the labels that were dropped."""
        return own

    def guided_field(self, own: Estimate, condition: Condition) -> Field:
        """With no teacher, the student guides itself by its velocities with and without class."""
        settings = self.settings
        if settings.teacher or settings.usual_guidance == 1:
            return self.field(own, condition)
        kappa, (low, high) = settings.guidance_kappa, settings.guided_times
        omega = settings.usual_guidance * (1 - kappa)

        def guided(x: Tensor, t: Tensor) -> Estimate:
            label = {"label": condition["label"]}
            without, given = self.student.branches(x, t, label, (self.student.unconditional, {}))
            parts = zip(own, given, without, strict=True)
            mixed = Estimate(
                *(omega * v + kappa * c + (1 - omega - kappa) * u for v, c, u in parts)
            )
            position, labelled = (
                self.path.position(t),
                condition["label"] < len(self.family.classes),
            )
            return chosen(labelled & (low <= position) & (position <= high), mixed, own)

        return guided
