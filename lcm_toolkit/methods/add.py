"""Adversarial diffusion distillation (arXiv 2311.17042, section 3).

Heads on frozen DINOv2 features score the student's decoded images with a hinge loss (equations 2
and 3). The teacher, shown those images under fresh noise, says what they should have been
(equation 4). Both players learn from the same forward pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field
lazy import torch
lazy from torch import Tensor, nn
lazy from torch.nn import functional

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.adversarial import ONE_STEP_SHARE, Adversarial, AdversarialSettings
from lcm_toolkit.methods.base import Extras, Progress
from lcm_toolkit.methods.defaults import COMMON, BySize
from lcm_toolkit.settings import BY_MODEL, Location, NonNegative
lazy from lcm_toolkit.diffusion.augmentation import CHOICES, augmented
lazy from lcm_toolkit.diffusion.distances import squared_error
lazy from lcm_toolkit.diffusion.randomness import seeded
lazy from lcm_toolkit.families import Condition, Family
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch, Turn
lazy from lcm_toolkit.models.autoencoder import Autoencoder, tracked_decoder_bytes
lazy from lcm_toolkit.models.clip import clip_identity
lazy from lcm_toolkit.models.dino import TAPS, DinoFeatures, DinoSource
lazy from lcm_toolkit.models.discriminators import FeatureHead, SpectralConv
lazy from lcm_toolkit.models.networks import Networks
lazy from lcm_toolkit.runtime.sharing import frozen_copy

# R1 costs a second backward pass, so it is taken on one step in this many, that much stronger.
R1_EVERY = 4
# NFSD (arXiv 2310.17590): above this fraction of the schedule, it also steers from poor images.
NFSD_SWITCH = 0.2
NFSD_PROMPT = "blurry, grainy, washed out, low resolution, badly drawn, unrealistic"
# For estimates of memory and time, as on DINOv2-small.
DINO_PARAMETERS, HEAD_PARAMETERS, DINO_NUMBERS_PER_PIXEL = 22_000_000, 8_000_000, 600
DECODING_FORWARDS = 15


class AddSettings(AdversarialSettings):
    distillation_weight: NonNegative = 2.5
    """Weight of the score distillation loss."""
    weighting: Literal["exponential", "sds", "nfsd"] = BY_MODEL
    """How that loss counts each noise level: exponential, sds or nfsd."""
    distil_in: Literal["pixels", "latents"] = "pixels"
    """Where that loss is taken: pixels or latents."""
    colour_jitter: Annotated[float, Field(ge=0, le=1)] = BY_MODEL
    """Strength of the colour changes in the images that the heads see; 1 is DiffAugment's."""
    r1_weight: NonNegative = 1e-5
    """Weight of the penalty on the heads' slopes."""
    discriminator: Location = "facebook/dinov2-small"
    """Hub id or folder of the frozen DINOv2 under the heads."""
    discriminator_size: Annotated[int, Field(ge=1, le=2048)] = BY_MODEL
    """Side of the images that it sees: a multiple of 14."""
    clip_model: str | None = None
    """An open_clip model (hf-hub:ID) to read the heads' prompts. Default: the teacher's own."""


def head_logits(heads: nn.Module, features: Sequence[Tensor], condition: Tensor) -> Tensor:
    """(batch, heads, tokens), from each head's (batch, width, tokens)."""
    pairs = zip(heads.children(), features, strict=True)
    return torch.stack([head(tokens, condition) for head, tokens in pairs], dim=1)


def r1_penalty(logits: Tensor, features: Sequence[Tensor]) -> Tensor:
    """Each sample's squared gradient of the logits by the features."""
    slopes = torch.autograd.grad(logits.sum(), features, create_graph=True)
    return torch.stack([slope.square().flatten(1).sum(1) for slope in slopes]).sum(0)


class Add(Adversarial):
    """Adversarial diffusion distillation, as made SD-Turbo, with heads on DINOv2."""

    name = "add"
    Settings = AddSettings
    defaults = COMMON.updated(
        always={
            "guidance": BySize([3.0], [3.0], [7.5]),
            "one_step_share": ONE_STEP_SHARE,
            "critic_learning_rate": 2e-3,
            "adversarial_weight": BySize(0.2, 1.0, 1.0),
            "colour_jitter": BySize(0.2, 0.2, 1.0),
            "weighting": BySize("exponential", "exponential", "nfsd"),
            "discriminator_size": BySize(56, 56, 224),
        },
        lora={"learning_rate": BySize(3e-4, 2e-4, 5e-5)},
        full={"learning_rate": BySize(1e-4, 2e-5, 1e-6)},
        one_branch={"weighting": "exponential"},
    )
    head: nn.Module

    def __init__(self, settings: AddSettings, family: Family) -> None:
        super().__init__(settings, family)
        if not family.reads_text and (settings.clip_model or settings.weighting == "nfsd"):
            raise ToolkitError(
                "--clip-model and --weighting nfsd need a teacher that takes prompts."
            )
        if family.reads_guidance and settings.weighting == "nfsd":
            raise ToolkitError("--weighting nfsd needs a teacher with classifier-free guidance.")
        self.extra_text_model = settings.clip_model

    @property
    def forwards_per_sample(self) -> float:
        return 6 + DECODING_FORWARDS * bool(self.family.image_components)

    @classmethod
    def check_settings(cls, settings: AddSettings) -> None:
        super().check_settings(settings)
        if settings.adversarial_weight == settings.distillation_weight == 0:
            raise ToolkitError("--adversarial-weight and --distillation-weight cannot both be 0.")

    def extras(self, dtype: torch.dtype) -> Extras:
        settings, side = self.settings, self.settings.discriminator_size
        patch = DinoSource(settings.discriminator).config("model")["patch_size"]
        if side % patch or side < 2 * patch:
            raise ToolkitError(
                f"--discriminator-size must be a multiple of {patch}, from {2 * patch}."
            )
        decoder = tracked_decoder_bytes(self.family, settings.resolution, dtype)
        return Extras(
            HEAD_PARAMETERS, DINO_NUMBERS_PER_PIXEL * side**2, 4 * DINO_PARAMETERS + decoder
        )

    def inputs(self) -> dict[str, list[str]]:
        settings = self.settings
        clip = {"clip_model": [clip_identity(settings.clip_model)]} if settings.clip_model else {}
        return clip | {"discriminator": [DinoSource(settings.discriminator).fingerprint("model")]}

    def prepare(self, networks: Networks, embed_negative: Callable[[str], Condition]) -> None:
        super().prepare(networks, embed_negative)
        settings, device, dtype = self.settings, self.device, networks.student.dtype
        self.autoencoder = Autoencoder(self.family, device, dtype, without="encoder")
        self.dino = DinoFeatures(settings.discriminator, settings.discriminator_size, device, dtype)
        self._starts = self.spec.schedule.sampling_times(self.sampling_steps).to(device)
        self.poor = embed_negative(NFSD_PROMPT) if settings.weighting == "nfsd" else {}
        width = self.dino.width + sum(
            x.shape[1] for x in self._text(networks.teacher.unconditional)
        )
        with seeded(settings.seed):
            heads = nn.ModuleList(FeatureHead(self.dino.width, width) for _ in range(TAPS))
        self.head = heads.to(device)
        self.frozen_head = frozen_copy(self.head)

    def checkpoint_gradients(self) -> None:
        super().checkpoint_gradients()
        self.autoencoder.checkpoint_gradients()

    def adam_betas(self, player: str) -> tuple[float, float]:
        return 0.0, 0.99

    def turns(self, progress: Progress) -> list[Turn]:
        return [Turn(("student", "critic"), variant=progress.step % R1_EVERY == 0)]

    def after_step(self, progress: Progress) -> None:
        for layer in self.head.modules():
            if isinstance(layer, SpectralConv):
                layer.refine()

    def loss(self, batch: MicroBatch) -> Loss:
        settings, schedule, (clean, condition, random, turn, _) = (
            self.settings,
            self.spec.schedule,
            batch,
        )
        from_noise = random.uniform(0, 1) < settings.one_step_share
        noise = random.normal(clean.shape[1:])
        t = self._starts[~from_noise * (1 + random.integers(len(self._starts) - 1))]
        x = torch.where(from_noise.view(-1, 1, 1, 1), noise, schedule.path.mix(clean, noise, t))
        augment = partial(
            augmented,
            side=settings.discriminator_size,
            choices=random.uniform(0, 1, CHOICES),
            jitter=settings.colour_jitter,
        )
        with torch.no_grad():
            real, embedding = self.dino(augment(self.autoencoder.decode(clean)))
        # From pure noise the student cannot know the real image, so the heads are not told it.
        told = torch.cat([embedding * ~from_noise[:, None], *self._text(condition)], dim=1)

        latents = self.networks.student(x, t, condition).clean
        pixels = self.autoencoder.decode(latents)
        fake, _ = self.dino(augment(pixels))
        student = -settings.adversarial_weight * head_logits(self.frozen_head, fake, told).mean(
            2
        ).sum(1)
        metrics = {}
        if settings.distillation_weight:
            renoised = random.integers(len(schedule)), random.normal(clean.shape[1:])
            metrics["distillation"] = self.distillation(latents, pixels, condition, *renoised)
            student = student + settings.distillation_weight * metrics["distillation"]

        with_r1 = bool(turn.variant and settings.r1_weight)
        real = [tokens.requires_grad_(with_r1) for tokens in real]
        real_logits = head_logits(self.head, real, told)
        fake_logits = head_logits(self.head, [tokens.detach() for tokens in fake], told)
        critic = ((1 - real_logits).relu() + (1 + fake_logits).relu()).mean(2).sum(1)
        if with_r1:
            critic = critic + R1_EVERY * settings.r1_weight * r1_penalty(real_logits, real)
        metrics |= {"real_logit": real_logits.mean((1, 2)), "fake_logit": fake_logits.mean((1, 2))}
        stages = {"student": latents, "VAE decoder": pixels, "discriminator": critic}
        return Loss({"student": student, "critic": critic}, stages | {"teacher": student}, metrics)

    def distillation(
        self, latents: Tensor, pixels: Tensor, condition: Condition, level: Tensor, noise: Tensor
    ) -> Tensor:
        """c(t) times the squared distance to the teacher's estimate from the renoised latents."""
        in_pixels, schedule = self.settings.distil_in == "pixels", self.spec.schedule
        with torch.no_grad():
            target = self._teacher_estimate(latents, condition, level, noise)
            if in_pixels:
                target = self.autoencoder.decode(target)
        alpha, sigma = schedule.path.coefficients(schedule.time(level))
        weight = alpha if self.settings.weighting == "exponential" else alpha * sigma / 2
        return weight.to(latents) * squared_error(pixels if in_pixels else latents, target)

    def _teacher_estimate(
        self, latents: Tensor, condition: Condition, level: Tensor, noise: Tensor
    ) -> Tensor:
        teacher, schedule = self.networks.teacher, self.spec.schedule
        t = schedule.time(level)
        x = schedule.path.mix(latents, noise, t)
        if self.settings.weighting != "nfsd":
            return schedule.clip(teacher.guided(x, t, condition), t).clean
        prompts: list[Condition] = [teacher.unconditional, self.poor, {}]
        null, poor, wanted = (y.noise for y in teacher.branches(prompts, x, t, condition))
        is_noisy = (level >= NFSD_SWITCH * len(teacher.schedule)).view(-1, 1, 1, 1)
        residual = null - is_noisy * poor + self.guidance.scale * (wanted - null)
        alpha, sigma = schedule.path.coefficients_for(x, t)
        return latents - torch.where(alpha > 1e-9, sigma / alpha, 0) * residual

    def _text(self, condition: Condition) -> list[Tensor]:
        """The prompt as one vector, if the teacher takes prompts."""
        if not self.family.reads_text:
            return []
        summary = (
            condition["clip"] if self.extra_text_model else self.family.text_summary(condition)
        )
        return [functional.layer_norm(summary.float(), summary.shape[1:])]
