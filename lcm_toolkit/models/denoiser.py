"""The one call through which methods see every network."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule, per_sample
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.runtime.precision import autocast

GUIDANCE_FEATURES = 256
GUIDANCE_WEIGHT = "time_embedding.cond_proj.weight"
SMOOTH_RADIANS = 4


def _guidance_rates(device: torch.device | None) -> Tensor:
    half = GUIDANCE_FEATURES // 2
    return torch.exp(torch.arange(half, device=device) * -(math.log(1e4) / (half - 1)))


def guidance_features(guidance: Tensor) -> Tensor:
    """Embed a guidance scale as diffusers' pipelines do: sinusoids of 1000 * (scale - 1)."""
    angles = (guidance.float() - 1)[:, None] * 1000 * _guidance_rates(guidance.device)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def smooth_guidance_features(span: float) -> Tensor:
    """Which features turn less than once over a range. To a short run, the others are noise."""
    rates = _guidance_rates(None)
    return (1000 * span * rates).lt(SMOOTH_RADIANS).logical_or(rates == rates.min()).repeat(2)


def add_guidance_input(unet: nn.Module) -> nn.Module:
    """Give the U-Net a guidance input of zero weight, so that it still computes what it did."""
    first = unet.get_submodule("time_embedding.linear_1").weight
    assert isinstance(first, Tensor)
    projection = nn.Linear(GUIDANCE_FEATURES, first.shape[1], bias=False).to(first)
    nn.init.zeros_(projection.weight)
    unet.get_submodule("time_embedding").cond_proj = projection
    unet.register_to_config(time_cond_proj_dim=GUIDANCE_FEATURES)  # type: ignore[operator]
    return projection


@dataclass
class Denoiser:
    """A U-Net in one role. With LoRA, all roles share their frozen weights."""

    unet: nn.Module
    family: Family
    schedule: NoiseSchedule
    dtype: torch.dtype
    # The guidance features that it learns from; the weights of the others stay zero.
    guidance_mask: Tensor | None = None
    # Guidance's second branch; entries it lacks, such as SDXL's framing, are shared.
    unconditional: Condition = field(default_factory=dict)

    def __call__(
        self, noisy: Tensor, timesteps: Tensor, condition: Condition, guidance: Tensor | None = None
    ) -> Estimate:
        """One network call. `guidance` counts only for a student with a guidance input."""
        arguments = self.family.unet_arguments(condition)
        if self.guidance_mask is not None and guidance is not None:
            arguments["timestep_cond"] = guidance_features(guidance) * self.guidance_mask
        sample = noisy.contiguous(memory_format=torch.channels_last)
        if self.dtype != torch.float32:
            sample = sample.to(self.dtype)
        with autocast(noisy.device, self.dtype):
            output = self.unet(sample, timesteps, **arguments).sample
        return self.schedule.estimate(output.to(noisy.dtype), noisy, timesteps)

    def guided(
        self, noisy: Tensor, timesteps: Tensor, condition: Condition, guidance: Tensor | None
    ) -> Estimate:
        """Classifier-free guidance, both branches in one batch. `None` is a scale of 1."""
        if guidance is None:
            return self(noisy, timesteps, condition)
        both = {
            name: torch.cat([self.unconditional.get(name, value).expand_as(value), value])
            for name, value in condition.items()
        }
        estimate = self(torch.cat([noisy, noisy]), torch.cat([timesteps, timesteps]), both)
        scale = per_sample(guidance).to(noisy.dtype)
        count = len(noisy)
        return Estimate(*(part[:count].lerp(part[count:], scale) for part in estimate))
