"""The one call through which methods see every network."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.samplers import jump_and_renoise, lcm_scheduler, solve_ode
from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule, per_sample
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.runtime.graphs import recomputed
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
    """Give the U-Net a guidance input of zero weight, so that it still computes what it did.

    A student that is told where its jump ends reads that through this input instead.
    """
    first = unet.get_submodule("time_embedding.linear_1").weight
    assert isinstance(first, Tensor)
    projection = nn.Linear(GUIDANCE_FEATURES, first.shape[1], bias=False).to(first)
    nn.init.zeros_(projection.weight)
    unet.get_submodule("time_embedding").cond_proj = projection
    unet.register_to_config(time_cond_proj_dim=GUIDANCE_FEATURES)  # type: ignore[operator]
    return projection


@torch.no_grad()
def bake_guidance(unet: Any, guidance: float) -> None:
    """Remove the guidance input, folding one value of it into the next layer's bias."""
    embedding = unet.time_embedding
    shift = embedding.cond_proj(guidance_features(torch.tensor([guidance])))[0]
    embedding.linear_1.bias += embedding.linear_1.weight @ shift
    embedding.cond_proj = None


class _BottleneckReached(Exception):
    """Ends a forward pass half way."""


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
    # How `sample` runs it: the gap between the timesteps to choose from, and the guidance.
    grid_spacing: int = 0
    sampling_guidance: float = 1.0

    @property
    def device(self) -> torch.device:
        return next(self.unet.parameters()).device

    def __call__(
        self, noisy: Tensor, timesteps: Tensor, condition: Condition, guidance: Tensor | None = None
    ) -> Estimate:
        """One network call. `guidance` counts only for a student with a guidance input."""
        arguments = self.family.unet_arguments(condition)
        if self.guidance_mask is not None and guidance is not None:
            arguments["timestep_cond"] = guidance_features(guidance) * self.guidance_mask
        return self.schedule.estimate(self.output(noisy, timesteps, arguments), noisy, timesteps)

    def output(self, noisy: Tensor, timesteps: Tensor, arguments: dict[str, Any]) -> Tensor:
        sample = noisy.contiguous(memory_format=torch.channels_last)
        if self.dtype != torch.float32:
            sample = sample.to(self.dtype)
        with autocast(noisy.device, self.dtype):
            return self.unet(sample, timesteps, **arguments).sample.to(noisy.dtype)

    def noisiest(self, count: int) -> Tensor:
        """Where sampling starts."""
        return torch.full((count,), len(self.schedule) - 1, device=self.device)

    def undistilled(self, teacher: Denoiser) -> Denoiser:
        """This student's teacher, at the same timesteps where both have them."""
        return replace(teacher, schedule=self.schedule)

    @staticmethod
    def scales(guidance: float, batch: Tensor) -> Tensor | None:
        """One guidance for a whole batch, as `guided` takes it."""
        return torch.full((len(batch),), guidance, device=batch.device) if guidance > 1 else None

    def solve(self, noise: Tensor, condition: Condition, guidance: float, steps: int) -> Tensor:
        """A teacher's many-step samples."""
        denoise = partial(self.guided, condition=condition, guidance=self.scales(guidance, noise))
        return solve_ode(denoise, self.schedule, noise, steps)

    def sample(self, noises: Tensor, condition: Condition, steps: int) -> Tensor:
        """Few-step samples, as the pipeline draws them. Step `i` adds `noises[i]`."""
        scheduler = lcm_scheduler(self.schedule, self.grid_spacing)
        scheduler.set_timesteps(steps)
        guidance = torch.full((noises.shape[1],), self.sampling_guidance, device=noises.device)
        denoise = partial(self, condition=condition, guidance=guidance)
        return jump_and_renoise(denoise, self.schedule, noises, scheduler.timesteps.tolist())

    def guided(
        self, noisy: Tensor, timesteps: Tensor, condition: Condition, guidance: Tensor | None
    ) -> Estimate:
        """Classifier-free guidance, both branches in one batch. `None` is a scale of 1."""
        if guidance is None:
            return self(noisy, timesteps, condition)
        without, given = self.branches(noisy, timesteps, condition, (self.unconditional, {}))
        scale = per_sample(guidance).to(noisy.dtype)
        return Estimate(
            without.clean.lerp(given.clean, scale), without.noise.lerp(given.noise, scale)
        )

    def branches(
        self, noisy: Tensor, timesteps: Tensor, condition: Condition, texts: Sequence[Condition]
    ) -> list[Estimate]:
        """One estimate for each of `texts`, which replace entries of the condition."""
        count = len(texts)
        conditions = {
            name: torch.cat([text.get(name, value).expand_as(value) for text in texts])
            for name, value in condition.items()
        }
        clean, noise = self(torch.cat([noisy] * count), timesteps.repeat(count), conditions)
        return list(map(Estimate, clean.chunk(count), noise.chunk(count), strict=True))

    def with_bottleneck(
        self, noisy: Tensor, timesteps: Tensor, condition: Condition
    ) -> tuple[Estimate, Tensor]:
        """Also return the network's innermost features."""
        seen: list[Tensor] = []
        middle = self.unet.get_submodule("mid_block")
        with middle.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            return self(noisy, timesteps, condition), seen[0]

    def bottleneck(self, noisy: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        """The innermost features alone, at half the cost."""
        seen: list[Tensor] = []

        def stop(module: nn.Module, inputs: Any, output: Tensor) -> None:
            seen.append(output)
            raise _BottleneckReached

        middle = self.unet.get_submodule("mid_block")
        with middle.register_forward_hook(stop), suppress(_BottleneckReached):
            self(noisy, timesteps, condition)
        return seen[0]

    def checkpoint_gradients(self) -> None:
        self.unet.enable_gradient_checkpointing(recomputed)  # type: ignore[operator]
