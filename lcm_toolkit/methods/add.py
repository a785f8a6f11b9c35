"""Adversarial diffusion distillation (arXiv 2311.17042, section 3).

Heads on frozen DINOv2 features judge the student's decoded pictures, while the teacher, shown them
under fresh noise, says what they should have been. Both players learn from the same pass.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from lcm_toolkit.diffusion.augmentation import CHOICES, augmented
from lcm_toolkit.diffusion.distances import squared_error
from lcm_toolkit.diffusion.randomness import Draws, seeded
from lcm_toolkit.diffusion.schedule import per_sample
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.adversarial import Adversarial
from lcm_toolkit.methods.base import Extras, Loss, Turn
from lcm_toolkit.methods.settings import AddSettings
from lcm_toolkit.models.autoencoder import Autoencoder, tracked_decoder_bytes
from lcm_toolkit.models.clip import clip_identity
from lcm_toolkit.models.dino import TAPS, DinoFeatures, DinoSource
from lcm_toolkit.models.discriminators import FeatureHead, SpectralConv
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.runtime.twins import frozen_twin

# R1 costs a second backward pass, so it is taken on one step in this many, that much stronger.
R1_EVERY = 4
# NFSD (arXiv 2310.17590): above this share of the schedule, it also steers from poor pictures.
NFSD_SWITCH = 0.2
NFSD_PROMPT = "blurry, grainy, washed out, low resolution, badly drawn, unrealistic"
# For memory estimates, as on DINOv2-small.
DINO_PARAMETERS, HEAD_PARAMETERS, DINO_NUMBERS_PER_PIXEL = 22_000_000, 8_000_000, 600


def judge(heads: nn.Module, features: Sequence[Tensor], condition: Tensor) -> Tensor:
    """Logits as (samples, heads, tokens)."""
    pairs = zip(heads.children(), features, strict=True)
    return torch.stack([head(tokens, condition) for head, tokens in pairs], dim=1)


def r1_penalty(logits: Tensor, features: Sequence[Tensor]) -> Tensor:
    slopes = torch.autograd.grad(logits.sum(), features, create_graph=True)
    return torch.stack([slope.square().flatten(1).sum(1) for slope in slopes]).sum(0)


class AdversarialDiffusion(Adversarial):
    settings: AddSettings

    @classmethod
    def check(cls, settings: AddSettings, family: Family) -> None:
        super().check(settings, family)
        patch = DinoSource(settings.discriminator).config("model")["patch_size"]
        if settings.discriminator_size % patch or settings.discriminator_size < 2 * patch:
            raise ToolkitError(
                f"--discriminator-size must be a multiple of {patch}, from {2 * patch}."
            )
        if not family.reads_text and (settings.clip_model or settings.weighting == "nfsd"):
            raise ToolkitError(
                "--clip-model and --weighting nfsd need a teacher that takes prompts."
            )

    @classmethod
    def extras(cls, settings: AddSettings, family: Family, dtype: torch.dtype) -> Extras:
        return Extras(
            HEAD_PARAMETERS,
            DINO_NUMBERS_PER_PIXEL * settings.discriminator_size**2,
            4 * DINO_PARAMETERS + tracked_decoder_bytes(family, settings.resolution, dtype),
        )

    @classmethod
    def inputs(cls, settings: AddSettings) -> dict[str, list[str]]:
        clip = {"clip_model": [clip_identity(settings.clip_model)]} if settings.clip_model else {}
        return clip | {"discriminator": [DinoSource(settings.discriminator).fingerprint("model")]}

    def prepare(self, embed: Callable[[str], Condition]) -> None:
        super().prepare(embed)
        settings, student = self.settings, self.networks.student
        self.autoencoder = Autoencoder(
            student.family, self.device, student.dtype, without="encoder"
        )
        side = settings.discriminator_size
        self.dino = DinoFeatures(settings.discriminator, side, self.device, student.dtype)
        self._timesteps = torch.tensor(self.visited, device=self.device)
        self.poor = embed(NFSD_PROMPT) if settings.weighting == "nfsd" else {}
        text = self._text(self.networks.teacher.unconditional)
        width = self.dino.width + sum(part.shape[1] for part in text)
        with seeded(settings.seed):
            heads = nn.ModuleList(FeatureHead(self.dino.width, width) for _ in range(TAPS))
        self.head = heads.to(self.device)
        self.frozen_head = frozen_twin(self.head)

    def checkpoint_gradients(self) -> None:
        super().checkpoint_gradients()
        self.autoencoder.checkpoint_gradients()

    def turns(self, step: int) -> list[Turn]:
        return [Turn(("student", "critic"), variant=step % R1_EVERY == 0)]

    def after_step(self) -> None:
        for layer in self.head.modules():
            if isinstance(layer, SpectralConv):
                layer.refine()

    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        settings, networks, shape = self.settings, self.networks, clean.shape[1:]
        from_noise, noise = random.uniform(0, 1) < settings.one_step_share, random.normal(shape)
        start = self._timesteps[~from_noise * (1 + random.integers(len(self.visited) - 1))]
        noised = networks.schedule.mix(clean, noise, start)
        noisy = torch.where(per_sample(from_noise), noise, noised)
        augment = partial(
            augmented,
            side=settings.discriminator_size,
            choices=random.uniform(0, 1, CHOICES),
            jitter=settings.colour_jitter,
        )
        with torch.no_grad():
            real, picture = self.dino(augment(self.autoencoder.decode(clean)))
        # From pure noise the student cannot know the real picture, so the heads are not told it.
        told = torch.cat([picture * ~from_noise[:, None], *self._text(condition)], dim=1)

        latents = networks.student(noisy, start, condition).clean
        pixels = self.autoencoder.decode(latents)
        fake, _ = self.dino(augment(pixels))
        student = -settings.adversarial_weight * judge(self.frozen_head, fake, told).mean(2).sum(1)
        figures = {}
        if settings.distillation_weight:
            renoised = random.integers(len(networks.schedule)), random.normal(shape)
            figures["distillation"] = self.distillation(latents, pixels, condition, *renoised)
            student = student + settings.distillation_weight * figures["distillation"]

        with_r1 = bool(turn.variant and settings.r1_weight)
        real = [tokens.requires_grad_(with_r1) for tokens in real]
        real_logits = judge(self.head, real, told)
        fake_logits = judge(self.head, [tokens.detach() for tokens in fake], told)
        critic = ((1 - real_logits).relu() + (1 + fake_logits).relu()).mean(2).sum(1)
        if with_r1:
            critic = critic + R1_EVERY * settings.r1_weight * r1_penalty(real_logits, real)
        figures |= {"real_logit": real_logits.mean((1, 2)), "fake_logit": fake_logits.mean((1, 2))}
        stages = {"student": latents, "VAE decoder": pixels, "discriminator": critic}
        return Loss({"student": student, "critic": critic}, stages | {"teacher": student}, figures)

    def distillation(
        self,
        latents: Tensor,
        pixels: Tensor,
        condition: Condition,
        timesteps: Tensor,
        noise: Tensor,
    ) -> Tensor:
        in_pixels = self.settings.distil_in == "pixels"
        with torch.no_grad():
            target = self._taught(latents, condition, timesteps, noise)
            if in_pixels:
                target = self.autoencoder.decode(target)
        alpha, sigma = (x.flatten() for x in self.networks.schedule.coefficients(timesteps))
        weight = alpha if self.settings.weighting == "exponential" else alpha * sigma / 2
        return weight * squared_error(pixels if in_pixels else latents, target)

    def _taught(
        self, latents: Tensor, condition: Condition, timesteps: Tensor, noise: Tensor
    ) -> Tensor:
        teacher, schedule = self.networks.teacher, self.networks.schedule
        noisy = schedule.mix(latents, noise, timesteps)
        if self.settings.weighting != "nfsd":
            taught = teacher.guided(noisy, timesteps, condition, self.guidance_for(noisy))
            return schedule.clip(taught, noisy, timesteps).clean
        texts: list[Condition] = [teacher.unconditional, self.poor, {}]
        null, poor, wanted = (x.noise for x in teacher.branches(noisy, timesteps, condition, texts))
        is_noisy = per_sample(timesteps >= NFSD_SWITCH * len(teacher.schedule))
        residual = null - is_noisy * poor + self.settings.usual_guidance * (wanted - null)
        alpha, sigma = schedule.coefficients(timesteps)
        return latents - torch.where(alpha > 0, sigma / alpha, 0) * residual

    def _text(self, condition: Condition) -> list[Tensor]:
        """The prompt as one vector, if the teacher takes prompts."""
        family = self.networks.student.family
        if not family.reads_text:
            return []
        summary = condition["clip"] if self.settings.clip_model else family.text_summary(condition)
        return [functional.layer_norm(summary.float(), summary.shape[1:])]
