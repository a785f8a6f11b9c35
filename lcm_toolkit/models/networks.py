"""Teacher, student, target and critic, built from as few copies of the U-Net as the run allows."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lcm_toolkit.diffusion.randomness import seeded
from lcm_toolkit.diffusion.samplers import LCM_GRID_SIZE, SAMPLING_STEPS
from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.models.denoiser import Denoiser, add_guidance_input, smooth_guidance_features
from lcm_toolkit.models.dropout import Dropout
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.families import Family, Flow
from lcm_toolkit.models.flow_denoiser import FlowDenoiser, flow_scheduler
from lcm_toolkit.models.lora import with_adapters
from lcm_toolkit.pipelines.scheduling_flow_map import FlowMapScheduler
from lcm_toolkit.runtime.attention import kernel_for, set_attention
from lcm_toolkit.runtime.cpu_kernels import use_cpu_kernels
from lcm_toolkit.runtime.rewrites import pack_projections
from lcm_toolkit.runtime.sharding import own_slice, shard
from lcm_toolkit.runtime.twins import Streamliner, can_fuse

type Weights = dict[str, nn.Parameter]
# The role, and checkpoint part, of the average that stands for the student.
EXPORTED = "average"

# An epsilon network's errors reach its clean estimate times 1 / alpha: at most 15 in Stable
# Diffusion, but 157 at the end of DDPM's linear schedule.
MAX_ERROR_GAIN = 26


def _usual_spacing(schedule: NoiseSchedule) -> int:
    return math.gcd(len(schedule), max(1, len(schedule) // LCM_GRID_SIZE))


def grid_spacing(family: Family, settings: Any) -> int:
    """The gap between the timesteps that the student's LCMScheduler chooses from."""
    if settings.has_own_timesteps:
        return len(student_schedule(family, settings.lora_rank > 0)) // SAMPLING_STEPS
    return _usual_spacing(family.schedule)


def student_schedule(family: Family, uses_lora: bool) -> NoiseSchedule:
    """The teacher's schedule, less any last timesteps too noisy for an epsilon student.

    A LoRA file cannot set a scheduler, so it trains on all of them.
    """
    schedule = family.schedule
    if schedule.prediction_type != "epsilon" or (uses_lora and family.loads_lora_files):
        return schedule
    usable, spacing = int((schedule.alphas * MAX_ERROR_GAIN >= 1).sum()), _usual_spacing(schedule)
    return schedule.truncated(usable // spacing * spacing)


def training_flow(family: Family, settings: Any) -> FlowMapScheduler:
    """The path that a flow-map method trains along."""
    taught: Any = None
    if settings.teacher:
        uses_lora = settings.lora_rank > 0
        taught = family.flow if isinstance(family, Flow) else student_schedule(family, uses_lora)
    return flow_scheduler(family, settings, taught)


def needs_flow_scheduler(family: Family, settings: Any) -> bool:
    """A diffusion teacher's student that always jumps to data is an LCM, whatever its method."""
    return isinstance(family, Flow) or settings.reads_end


def prepared_student(unet: Any, family: Family, settings: Any) -> Any:
    """Add the input that it reads besides the teacher's, if any."""
    if settings.reads_end:
        projection = add_guidance_input(unet).requires_grad_(True).float()
        if settings.preset:
            projection.reset_parameters()  # type: ignore[operator]
    elif family.reads_text and not settings.lora_rank:
        # Even at a fixed guidance: its presence stops stock pipelines guiding again.
        add_guidance_input(unet).requires_grad_(settings.guidance[-1] > settings.guidance[0])
    return unet


@dataclass
class Average:
    """A moving average of the student."""

    denoiser: Denoiser
    weights: Weights

    def update(self, student: Weights, decay: float) -> None:
        update: Any = get_ema_multi_avg_fn(decay)
        update(*(list(map(own_slice, x.values())) for x in (self.weights, student)), None)


@dataclass
class Networks:
    # With no teacher, the student stands in for it.
    teacher: Denoiser
    student: Denoiser
    # A second denoiser that learns, for the methods that want one.
    critic: Denoiser | None
    averages: dict[str, Average]
    trainable: Weights
    critic_weights: Weights
    # The student's network in a form that can be differentiated forwards, for those that do.
    unfused_student: Any

    @property
    def schedule(self) -> NoiseSchedule:
        return self.student.schedule

    @property
    def grid_spacing(self) -> int:
        return self.student.grid_spacing

    @property
    def target(self) -> Denoiser:
        return self.averages["target"].denoiser if "target" in self.averages else self.student

    @property
    def exported(self) -> Denoiser:
        return self.averages[EXPORTED].denoiser if EXPORTED in self.averages else self.student


def build_networks(
    family: Family,
    device: torch.device,
    dtype: torch.dtype,
    settings: Any,
    start: EarlierStudent | None,
) -> Networks:
    """`settings` are a method's. Frozen weights are held in `dtype`, trainable ones in fp32."""
    sharded, span, mask = settings.fsdp, settings.guidance[-1] - settings.guidance[0], None
    if span:
        mask = smooth_guidance_features(span if settings.guidance_boost > 1 else 0)
    frozen = _placed(family.source.load("unet", dtype), device) if settings.teacher else None
    if frozen:
        pack_projections(frozen)
    unets = _learners(family, settings, frozen, start, mask)
    decays = {"target": settings.ema_decay, EXPORTED: settings.exported_average}
    averaged = [role for role, decay in decays.items() if decay]
    unets |= {role: copy.deepcopy(unets["student"]).requires_grad_(False) for role in averaged}
    for unet in () if settings.lora_rank else unets.values():
        (shard if sharded else _placed)(unet, device)

    weights = {role: trainable_weights(unet) for role, unet in unets.items()}
    for role in averaged:
        weights[role] = {name: unets[role].get_parameter(name) for name in weights["student"]}
    dropout = Dropout(settings.dropout) if settings.preset and settings.dropout else None
    kernel = kernel_for(frozen or unets["student"], settings.attention, device, dtype)
    live = (weight for some in weights.values() for weight in some.values())
    streamliner = Streamliner(dtype, kernel, can_fuse(device) and not dropout, live)

    def streamlined(unet: Any, streamliner: Streamliner = streamliner) -> Any:
        if unet is frozen or not sharded:  # FSDP hooks into the very modules that it was given
            unet = streamliner.twin(unet)
        set_attention(unet, streamliner.kernel)
        if device.type == "cpu" and not sharded:
            use_cpu_kernels(unet, dtype)
        if dropout:
            dropout.install(unet)
        return unet

    def denoiser(unet: Any, schedule: Any) -> Denoiser:
        if isinstance(schedule, NoiseSchedule):
            spacing = grid_spacing(family, settings)
            return Denoiser(
                streamlined(unet), family, schedule.to(device), dtype, grid_spacing=spacing
            )
        return FlowDenoiser(streamlined(unet), family, schedule.to(device), dtype, dropout=dropout)

    if needs_flow_scheduler(family, settings):
        student = denoiser(unets["student"], training_flow(family, settings))
        student.sampling_guidance = settings.sampling_guidance
    else:
        student = denoiser(unets["student"], student_schedule(family, settings.lora_rank > 0))
        student.sampling_guidance = settings.usual_guidance
        student.guidance_mask = None if mask is None else mask.to(device)
    return Networks(
        denoiser(frozen, family.flow if isinstance(family, Flow) else family.schedule)
        if frozen
        else student,
        student,
        denoiser(unets["critic"], family.schedule) if "critic" in unets else None,
        {
            role: Average(replace(student, unet=streamlined(unets[role])), weights[role])
            for role in averaged
        },
        weights["student"],
        weights.get("critic", {}),
        streamlined(unets["student"], streamliner.unfused()) if settings.takes_tangents else None,
    )


def _learners(
    family: Family, settings: Any, frozen: Any, start: EarlierStudent | None, mask: Tensor | None
) -> dict[str, Any]:
    """`mask` marks the guidance features that the student reads."""

    def learner() -> Any:
        if settings.lora_rank:
            return with_adapters(frozen, settings.lora_rank, settings.lora_alpha)
        return family.source.load("unet").requires_grad_(True)

    with seeded(settings.seed):
        unets = {"student": prepared_student(learner(), family, settings)}
        if settings.has_critic_denoiser:
            unets["critic"] = learner()
        if start and settings.lora_rank:
            start.fill_adapters(unets["student"], frozen, settings.lora_alpha / settings.lora_rank)
        elif start:
            start.fill_weights(unets["student"], frozen, settings.usual_guidance, mask)
    return unets


def trainable_weights(network: nn.Module) -> Weights:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def _placed(unet: Any, device: torch.device) -> Any:
    return unet.to(device, memory_format=torch.channels_last)
