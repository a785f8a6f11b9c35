"""Improved distribution matching distillation (arXiv 2405.14867).

The critic, the paper's fake denoiser, learns to denoise the student's samples. Where its estimate
and the teacher's differ, the student's distribution is off, and that difference is its gradient.
A head on the critic's bottleneck also tells the student's samples from real ones.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lcm_toolkit.diffusion.distances import squared_error
from lcm_toolkit.diffusion.randomness import Draws, seeded
from lcm_toolkit.diffusion.samplers import jump_and_renoise
from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.adversarial import Adversarial
from lcm_toolkit.methods.base import Extras, Loss, Turn
from lcm_toolkit.methods.settings import Dmd2Settings
from lcm_toolkit.models.discriminators import BottleneckHead
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.runtime.twins import frozen_twin

# The share of timesteps at each end that distribution matching leaves out.
MARGIN = 0.02
CRITIC_GAN_WEIGHT = 0.01


def matching_gradient(generated: Tensor, fake: Tensor, real: Tensor) -> Tensor:
    """`fake` and `real` are the critic's and the teacher's clean estimates."""
    size = (generated - real).abs().mean((1, 2, 3), keepdim=True)
    return torch.where(size == 0, 0, (fake - real) / size)


class DistributionMatching(Adversarial):
    settings: Dmd2Settings

    @classmethod
    def check(cls, settings: Dmd2Settings, family: Family) -> None:
        super().check(settings, family)
        if settings.fsdp:
            raise ToolkitError(
                f"{settings.method} cannot shard its critic; leave out --fsdp, or train a LoRA."
            )
        if family.skeleton.mid_block is None:
            raise ToolkitError(
                f"{settings.method} needs a U-Net with a middle block; {settings.teacher} has none."
            )

    @classmethod
    def extras(cls, settings: Dmd2Settings, family: Family, dtype: torch.dtype) -> Extras:
        return Extras(trained_parameters=18 * family.bottleneck_width**2)

    def prepare(self, embed: Callable[[str], Condition]) -> None:
        super().prepare(embed)
        assert self.networks.critic
        self.critic = self.networks.critic
        with seeded(self.settings.seed):
            self.head = BottleneckHead(self.critic.family.bottleneck_width).to(self.device)
        self.frozen_head = frozen_twin(self.head)
        self.frozen_critic = replace(self.critic, unet=frozen_twin(self.critic.unet))

    def checkpoint_gradients(self) -> None:
        super().checkpoint_gradients()
        self.frozen_critic.checkpoint_gradients()

    def turns(self, step: int) -> list[Turn]:
        """A turn's variant is the sampling step that it trains. They come in rotation."""
        return [
            Turn(("critic",) if turn else ("student", "critic"), self._visit(step + turn))
            for turn in range(self.settings.critic_steps)
        ]

    def _visit(self, place: int) -> int:
        firsts, then = (int(x * self.settings.one_step_share) for x in (place, place + 1))
        return 0 if then > firsts else 1 + (place - firsts) % (len(self.visited) - 1)

    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        with torch.set_grad_enabled("student" in turn.players):
            generated = self._generate(clean.shape[1:], condition, random, turn.variant)
        losses, stages = {}, {"student": generated}
        if "student" in turn.players:
            losses["student"], stages["teacher"] = self._student_loss(generated, condition, random)
        losses["critic"], figures = self._critic_loss(generated.detach(), clean, condition, random)
        return Loss(losses, stages | {"critic": losses["critic"]}, figures)

    def _generate(
        self, shape: torch.Size, condition: Condition, random: Draws, visit: int
    ) -> Tensor:
        """Backward simulation: reach this visit as sampling does, and train it alone."""
        student = partial(self.networks.student, condition=condition)
        noises = random.normal((visit + 1, *shape)).transpose(0, 1)
        noisy, schedule = noises[visit], self.networks.schedule
        timesteps = torch.full((len(noisy),), self.visited[visit], device=self.device)
        if visit:
            earlier = jump_and_renoise(student, schedule, noises, self.visited[:visit])
            noisy = schedule.mix(earlier, noisy, timesteps)
        return student(noisy, timesteps).clean

    def _student_loss(
        self, generated: Tensor, condition: Condition, random: Draws
    ) -> tuple[Tensor, Tensor]:
        teacher, schedule = self.networks.teacher, self.networks.schedule
        margin = round(MARGIN * len(schedule))
        timesteps = margin + random.integers(len(schedule) - 2 * margin)
        noisy = schedule.mix(generated, random.normal(generated.shape[1:]), timesteps)
        with torch.no_grad():
            real = teacher.guided(noisy, timesteps, condition, self.guidance_for(noisy))
        with torch.set_grad_enabled(self.settings.adversarial_weight > 0):
            fake, features = self.frozen_critic.with_bottleneck(noisy, timesteps, condition)
        with torch.no_grad():
            target = generated - matching_gradient(generated, fake.clean, real.clean)
        fooling = self.settings.adversarial_weight * softplus(-self.frozen_head(features))
        return squared_error(generated, target) / 2 + fooling, real.clean

    def _critic_loss(
        self, generated: Tensor, clean: Tensor, condition: Condition, random: Draws
    ) -> tuple[Tensor, dict[str, Tensor]]:
        schedule = self.networks.schedule
        timesteps, noise = random.integers(len(schedule)), random.normal(clean.shape[1:])
        noisy = schedule.mix(generated, noise, timesteps)
        estimate, features = self.critic.with_bottleneck(noisy, timesteps, condition)
        outputs = (schedule.output(x, timesteps) for x in (estimate, Estimate(generated, noise)))
        denoising = squared_error(*outputs)
        if not self.settings.adversarial_weight:
            return denoising, {}
        noisy_real = schedule.mix(clean, noise, timesteps)
        real = self.head(self.critic.bottleneck(noisy_real, timesteps, condition))
        fake = self.head(features)
        telling = CRITIC_GAN_WEIGHT * (softplus(fake) + softplus(-real))
        return denoising + telling, {"real_logit": real, "fake_logit": fake}
