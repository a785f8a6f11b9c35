"""Any family's network, read along a continuous path."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.models.dropout import Dropout
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.pipelines.scheduling_flow_map import PATHS, FlowMapScheduler

# The least and most noise over signal on EDM's path, which never reaches pure noise.
EDM_RATIOS = (0.002, 80.0)


def flow_scheduler(family: Family, settings: Any, taught: Any) -> FlowMapScheduler:
    """A flow-map method's path, as far as `taught`, the teacher's schedule if any, covers it."""
    path = PATHS[settings.path](settings.data_spread)
    low, high = map(math.atan, EDM_RATIOS if settings.path == "edm" else settings.noise_ratios)
    network = {"path": settings.path, "spread": path.spread, "time_scale": settings.time_scale}
    clip_range = None if family.image_components else 1.0
    if isinstance(taught, NoiseSchedule):
        angles = torch.atan2(taught.sigmas.double(), taught.alphas.double()).tolist()
        network = {"angles": angles, "prediction_type": taught.prediction_type}
        # Sampling starts at the last timestep, even one of no signal, where the path has a time.
        low, high = angles[0], min(angles[-1], high) if angles[-1] >= math.pi / 2 else angles[-1]
        clip_range = taught.config["clip_sample_range"] if taught.config["clip_sample"] else None
    elif taught:
        network = taught.config.network
        ends = torch.tensor([taught.config.first, taught.config.last], dtype=torch.float64)
        lowest, highest = torch.atan2(*reversed(taught.path.coefficients(ends))).tolist()
        low, high = max(low, lowest), min(high, highest)
    limits = torch.tensor([low, high], dtype=torch.float64)
    first, last = path.time_of(limits.cos(), limits.sin()).tolist()
    return FlowMapScheduler(
        path=settings.path,
        spread=path.spread,
        first=first,
        last=last,
        network=network,
        restarts=settings.restarts,
        reads_end=settings.reads_end,
        clip_range=clip_range,
    )


@dataclass
class FlowDenoiser(Denoiser):
    """Its times are those of a `FlowMapScheduler`'s path.

    A condition's `end` is where the jump ends, and its `dropout` holds the keys of the masks.
    """

    schedule: Any
    dropout: Dropout | None = None

    def __call__(
        self, noisy: Tensor, timesteps: Tensor, condition: Condition, guidance: Tensor | None = None
    ) -> Estimate:
        flow, arguments = self.schedule, self.family.unet_arguments(condition)
        if flow.config.reads_end and "end" in condition:
            arguments["timestep_cond"] = flow.jump_features(timesteps, condition["end"])
        if self.dropout:
            self.dropout.keys = condition.get("dropout")
        own_time = flow.network.timestep(timesteps).to(noisy.dtype)
        output = self.output(flow.network.input(noisy, timesteps), own_time, arguments)
        return Estimate(*flow.network.split(output, noisy, timesteps))

    def noisiest(self, count: int) -> Tensor:
        return self.schedule.visits(1)[0].repeat(count).to(self.device)

    def undistilled(self, teacher: Denoiser) -> Denoiser:
        return teacher

    def jump(self, noisy: Tensor, t: Tensor, condition: Condition, end: Tensor) -> Tensor:
        return self.schedule.path.mix(*self(noisy, t, condition | {"end": end}), end)

    def solve(self, noise: Tensor, condition: Condition, guidance: float, steps: int) -> Tensor:
        return replace(self, sampling_guidance=guidance).sample(noise[None], condition, steps)

    @torch.no_grad()
    def sample(self, noises: Tensor, condition: Condition, steps: int) -> Tensor:
        flow, sample = self.schedule, noises[0] * self.schedule.init_noise_sigma
        times = flow.visits(steps).to(sample.device)[:, None].expand(-1, len(sample)).contiguous()
        scales = self.scales(self.sampling_guidance, sample)
        for step in range(1, steps + 1):
            jump = condition | {"end": times[step]}
            estimate = self.guided(sample, times[step - 1], jump, scales)
            fresh = noises[step] if flow.config.restarts and step < steps else None
            sample = flow.landing(*estimate, times[step], fresh)
        return sample
