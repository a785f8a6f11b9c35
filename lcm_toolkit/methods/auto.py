"""Our own recipe: latent consistency distillation, then a finish by distribution matching.

Consistency distillation gets near the teacher in a fraction of the time that matching would. With
first-order teacher steps it then levels off, with less variety than the teacher, which the finish
restores. With second-order ones it keeps that variety, and needs no finish.
"""

from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.methods.base import Loss, Turn
from lcm_toolkit.methods.dmd2 import DistributionMatching
from lcm_toolkit.methods.lcm import LatentConsistency
from lcm_toolkit.methods.settings import AutoSettings
from lcm_toolkit.models.families import Condition, Family

CONSISTENCY_TURN = Turn(variant=-1)
# A critic that has not yet learned the student's samples pushes it the wrong way.
CRITIC_WARMUP_STEPS = 60


class ConsistencyAlone(LatentConsistency):
    settings: AutoSettings

    @property
    def _finish_start(self) -> int:
        usual = round(self.total_steps * (1 - self.settings.finish_share))
        return min(max(usual, self.settings.earliest_finish), self.total_steps)

    def turns(self, step: int) -> list[Turn]:
        """Steps cost about the same in both parts, so a share of the steps is one of the time."""
        return [CONSISTENCY_TURN] * self.settings.batches_per_step

    def rate_share(self, player: str) -> float:
        each = self.settings.batches_per_step
        return self.settings.rate_share(self.step * each, self._finish_start * each)


class ConsistencyThenMatching(ConsistencyAlone, DistributionMatching):
    settings: AutoSettings

    @classmethod
    def check(cls, settings: AutoSettings, family: Family) -> None:  # type: ignore[override]
        DistributionMatching.check(settings, family)
        LatentConsistency.check(settings, family)

    def turns(self, step: int) -> list[Turn]:
        part = ConsistencyAlone if step < self._finish_start else DistributionMatching
        return part.turns(self, step)

    def rate_share(self, player: str) -> float:
        """Each part has a schedule of its own."""
        settings, start = self.settings, self._finish_start
        if self.step < start:
            return super().rate_share(player)
        share = settings.rate_share(self.step - start, self.total_steps - start)
        if player != "student":
            return share
        trust = min(1, (self.step - start + 1) / CRITIC_WARMUP_STEPS)
        return share * trust * settings.finish_learning_rate / settings.learning_rate

    def guidance_for(self, batch: Tensor) -> Tensor | None:
        scale = 1 + (self.settings.usual_guidance - 1) * self.settings.finish_guidance_share
        return self.networks.teacher.scales(scale, batch)

    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        part = LatentConsistency if turn == CONSISTENCY_TURN else DistributionMatching
        return part.loss(self, clean, condition, random, turn)
