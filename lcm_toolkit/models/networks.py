"""Teacher, student and target, built from as few copies of the U-Net as the run allows."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lcm_toolkit.diffusion.samplers import LCM_GRID_SIZE
from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.models.denoiser import Denoiser, add_guidance_input, smooth_guidance_features
from lcm_toolkit.models.families import Family
from lcm_toolkit.models.lora import Adapters
from lcm_toolkit.runtime.sharding import own_slice, shard

# An epsilon network's errors reach its clean estimate times 1 / alpha: at most 15 in Stable
# Diffusion, but 157 at the end of DDPM's linear schedule.
MAX_ERROR_GAIN = 26


def grid_spacing(schedule: NoiseSchedule) -> int:
    """The gap between the timesteps that LCMScheduler chooses from; it divides the schedule."""
    return math.gcd(len(schedule), max(1, len(schedule) // LCM_GRID_SIZE))


def student_schedule(family: Family, uses_lora: bool) -> NoiseSchedule:
    """The teacher's schedule, less any last timesteps too noisy for an epsilon student.

    A LoRA file cannot set a scheduler, so it trains on all of them.
    """
    schedule = family.schedule
    if schedule.prediction_type != "epsilon" or (uses_lora and family.loads_lora_files):
        return schedule
    usable, spacing = int((schedule.alphas * MAX_ERROR_GAIN >= 1).sum()), grid_spacing(schedule)
    return schedule.truncated(usable // spacing * spacing)


@dataclass
class Networks:
    teacher: Denoiser
    student: Denoiser
    target: Denoiser
    schedule: NoiseSchedule
    grid_spacing: int
    trainable: dict[str, nn.Parameter]
    # The target's own copies of the trainable weights, if it keeps a moving average.
    averaged: dict[str, nn.Parameter]
    ema_decay: float

    def update_target(self) -> None:
        if self.averaged:
            update: Any = get_ema_multi_avg_fn(self.ema_decay)
            update(
                *(list(map(own_slice, x.values())) for x in (self.averaged, self.trainable)), None
            )


def build_networks(
    family: Family,
    device: torch.device,
    dtype: torch.dtype,
    *,
    lora_rank: int,
    lora_alpha: float,
    ema_decay: float,
    guidance_span: float,
    smooth_guidance: bool,
    sharded: bool,
    seed: int,
) -> Networks:
    """Frozen weights are held in `dtype`, trainable ones in fp32."""
    unet = family.source.load("unet", dtype if lora_rank else torch.float32)
    teacher = Denoiser(unet, family, family.schedule.to(device), dtype)
    student = replace(teacher, schedule=student_schedule(family, lora_rank > 0).to(device))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if lora_rank:
            teacher.role = Adapters(unet, lora_rank, lora_alpha).disabled
        else:
            teacher.unet = family.source.load("unet", dtype)
            unet.requires_grad_(True)
            if family.reads_text:
                # Even at a fixed guidance: its presence stops stock pipelines guiding again.
                add_guidance_input(unet).requires_grad_(guidance_span > 0)
            if guidance_span:
                mask = smooth_guidance_features(guidance_span if smooth_guidance else 0)
                student.guidance_mask = mask.to(device)
    target = replace(student)
    if ema_decay:
        target.unet = copy.deepcopy(unet).requires_grad_(False)
    for network in dict.fromkeys((teacher.unet, unet, target.unet)):
        if sharded and network is not teacher.unet:
            shard(network, device)
        else:
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    trainable = {name: p for name, p in unet.named_parameters() if p.requires_grad}
    averaged = {name: target.unet.get_parameter(name) for name in trainable if ema_decay}
    spacing = grid_spacing(family.schedule)
    return Networks(
        teacher, student, target, student.schedule, spacing, trainable, averaged, ema_decay
    )
