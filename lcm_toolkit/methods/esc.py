"""Explicit shortcut models (arXiv 2512.11831): MeanFlow with a less noisy velocity.

Its other additions are settings: groups of one class, the gradual end time and learned weighting.
"""

import torch
from torch import Tensor

from lcm_toolkit.diffusion.flow_maps import plug_in
from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.methods.flow_map import chosen
from lcm_toolkit.methods.meanflow import MeanFlow
from lcm_toolkit.models.families import Condition


class ExplicitShortcut(MeanFlow):
    def unguided(
        self, own: Estimate, t: Tensor, condition: Condition, seen: Condition, random: Draws
    ) -> Estimate:
        """A row is explained by those of its own class, or by all if its label was dropped."""
        if not self.settings.plug_in_share:
            return own
        allowed = torch.ones(len(t), len(t), dtype=torch.bool, device=self.device)
        if "label" in condition:
            wanted = seen["label"][:, None]
            allowed = (wanted == condition["label"]) | (wanted == len(self.family.classes))
        uses_it = random.uniform(0, 1) < self.settings.plug_in_share
        return chosen(uses_it, plug_in(self.path, own, t, allowed), own)
