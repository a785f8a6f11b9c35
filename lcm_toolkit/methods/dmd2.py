"""Improved distribution matching distillation (arXiv 2405.14867).

The critic, the paper's fake denoiser, learns to denoise the student's samples. Its estimate less
the teacher's is the gradient of the KL divergence from the student to the teacher (equation 2).
A head on the critic's inner features also tells the student's samples from real ones.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field
lazy import torch
lazy from torch import Tensor, nn
lazy from torch.nn.functional import softplus

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.adversarial import ONE_STEP_SHARE, Adversarial, AdversarialSettings
from lcm_toolkit.methods.base import Extras, Progress
from lcm_toolkit.methods.defaults import COMMON, BySize
from lcm_toolkit.settings import BY_MODEL, Positive
lazy from lcm_toolkit.diffusion.distances import squared_error
lazy from lcm_toolkit.diffusion.randomness import seeded
lazy from lcm_toolkit.diffusion.schedule import Estimate
lazy from lcm_toolkit.families import Condition, Family
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch, Turn
lazy from lcm_toolkit.models.discriminators import BottleneckHead
lazy from lcm_toolkit.models.networks import Networks, NetworkSpec
lazy from lcm_toolkit.runtime.sharing import frozen_copy

# The fraction of the levels at each end that distribution matching leaves out.
MARGIN = 0.02
CRITIC_GAN_WEIGHT = 0.01
# The defaults that `auto` shares.
CRITIC_DEFAULTS: dict[str, Any] = {
    "always": {
        "one_step_share": ONE_STEP_SHARE,
        "critic_steps": BySize(2, 2, 5),
        "adversarial_weight": 5e-3,
    },
    "lora": {"critic_learning_rate": BySize(2e-3, 3e-4, 5e-5)},
    "full": {"critic_learning_rate": BySize(2e-4, 4e-5, 5e-7)},
}
LORA_RATE, FULL_RATE = BySize(2e-4, 1e-4, 5e-5), BySize(5e-5, 1e-5, 5e-7)


class Dmd2Settings(AdversarialSettings):
    max_grad_norm: Positive = 10.0
    """Gradients are clipped to this norm."""
    critic_steps: Annotated[int, Field(ge=1, le=100)] = BY_MODEL
    """Batches that the critic learns from for each of the student's."""


def matching_gradient(generated: Tensor, fake: Tensor, real: Tensor) -> Tensor:
    """(fake - real) / mean |generated - real|, of the critic's and teacher's estimates."""
    size = (generated - real).abs().mean((1, 2, 3), keepdim=True)
    return torch.where(size == 0, 0, (fake - real) / size)


class Dmd2(Adversarial):
    """Distribution matching with a GAN term, as in DMD2."""

    name = "dmd2"
    Settings = Dmd2Settings
    defaults = COMMON.updated(**CRITIC_DEFAULTS).updated(
        always={"guidance": BySize([1.5], [1.5], [8.0])},
        lora={"learning_rate": LORA_RATE},
        full={"learning_rate": FULL_RATE},
    )
    head: nn.Module

    def __init__(self, settings: Dmd2Settings, family: Family) -> None:
        super().__init__(settings, family)
        if self.has_critic and settings.fsdp:
            raise ToolkitError(
                f"{self.name} cannot shard its critic; leave out --fsdp, or train a LoRA."
            )
        if self.has_critic and family.feature_tap(family.skeleton) is None:
            raise ToolkitError(
                f"{self.name} needs a network with a middle block; {settings.teacher} has none."
            )
        self.batches_per_step = settings.critic_steps
        self.matching_scale = self.guidance.scale

    @property
    def forwards_per_sample(self) -> float:
        return 6 + 7 * self.settings.critic_steps

    @property
    def has_critic(self) -> bool:
        return True

    @cached_property
    def spec(self) -> NetworkSpec:
        return replace(super().spec, has_critic=self.has_critic)

    def extras(self, dtype: torch.dtype) -> Extras:
        return Extras(trained_parameters=18 * self.family.feature_width**2 * self.has_critic)

    def prepare(self, networks: Networks, embed_negative: Callable[[str], Condition]) -> None:
        super().prepare(networks, embed_negative)
        if networks.critic:
            self.critic = networks.critic
            with seeded(self.settings.seed):
                self.head = BottleneckHead(self.family.feature_width).to(self.device)
            self.frozen_head = frozen_copy(self.head)
            self.frozen_critic = replace(self.critic, network=frozen_copy(self.critic.network))
            guidance = replace(self.guidance, low=self.matching_scale, high=self.matching_scale)
            self.teacher = replace(networks.teacher, guidance=guidance)

    def checkpoint_gradients(self) -> None:
        super().checkpoint_gradients()
        if self.has_critic:
            self.frozen_critic.checkpoint_gradients()

    def turns(self, progress: Progress) -> list[Turn]:
        """A turn's variant is the sampling step that it trains. They come in rotation."""
        return [
            Turn(
                ("critic",) if turn else ("student", "critic"),
                self._trained_step(progress.step + turn),
            )
            for turn in range(self.settings.critic_steps)
        ]

    def _trained_step(self, place: int) -> int:
        firsts, then = (int(x * self.settings.one_step_share) for x in (place, place + 1))
        return 0 if then > firsts else 1 + (place - firsts) % (self.sampling_steps - 1)

    def loss(self, batch: MicroBatch) -> Loss:
        with torch.set_grad_enabled("student" in batch.turn.players):
            generated = self.generate(batch)
        losses, stages = {}, {"student": generated}
        if "student" in batch.turn.players:
            losses["student"], stages["teacher"] = self.student_loss(generated, batch)
        losses["critic"], metrics = self.critic_loss(generated.detach(), batch)
        return Loss(losses, stages | {"critic": losses["critic"]}, metrics)

    def generate(self, batch: MicroBatch) -> Tensor:
        """Backward simulation: reach the turn's step as sampling does, and train it alone."""
        student, step = self.networks.student, batch.turn.variant
        noises = batch.random.normal((step + 1, *batch.clean.shape[1:])).transpose(0, 1)
        x = student.sample(noises, batch.condition, self.grid[: step + 1])
        t = x.new_full((len(x),), self.grid[step].t, dtype=torch.float64)
        return student(x, t, batch.condition).clean

    def student_loss(self, generated: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Also return the teacher's estimate."""
        schedule, random = self.spec.schedule, batch.random
        margin = round(MARGIN * len(schedule))
        t = schedule.time(margin + random.integers(len(schedule) - 2 * margin))
        x = schedule.path.mix(generated, random.normal(generated.shape[1:]), t)
        with torch.no_grad():
            real = self.teacher.guided(x, t, batch.condition)
        with torch.set_grad_enabled(self.settings.adversarial_weight > 0):
            fake, features = self.frozen_critic.with_features(x, t, batch.condition)
        with torch.no_grad():
            target = generated - matching_gradient(generated, fake.clean, real.clean)
        fooling = self.settings.adversarial_weight * softplus(-self.frozen_head(features))
        return squared_error(generated, target) / 2 + fooling, real.clean

    def critic_loss(self, generated: Tensor, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The teacher's own denoising loss on the student's samples, plus the head's GAN loss."""
        schedule, (clean, condition, random, *_) = self.spec.schedule, batch
        t, noise = schedule.time(random.integers(len(schedule))), random.normal(clean.shape[1:])
        estimate, features = self.critic.with_features(
            schedule.path.mix(generated, noise, t), t, condition
        )
        denoising = squared_error(
            *(schedule.output(x, t) for x in (estimate, Estimate(generated, noise)))
        )
        if not self.settings.adversarial_weight:
            return denoising, {}
        real = self.head(self.critic.features(schedule.path.mix(clean, noise, t), t, condition))
        fake = self.head(features)
        telling = CRITIC_GAN_WEIGHT * (softplus(fake) + softplus(-real))
        return denoising + telling, {"real_logit": real, "fake_logit": fake}
