"""Teacher, student, target and critic, built from as few copies of the weights as possible."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lcm_toolkit.diffusion.guidance import Guidance, add_guidance_input, smooth_guidance_features
from lcm_toolkit.diffusion.randomness import seeded
from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.families import Family
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.models.dropout import Dropout
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.lora import with_adapters
from lcm_toolkit.runtime.attention import kernel_for, set_attention
from lcm_toolkit.runtime.quantisation import quantise
from lcm_toolkit.runtime.sharding import own_slice, shard

type Weights = dict[str, nn.Parameter]
# The roles, and checkpoint parts, of the student's moving averages.
TARGET, EXPORTED = "target", "average"


@dataclass(frozen=True)
class NetworkSpec:
    """The networks that a method wants. It follows from settings and configs alone."""

    # How the student is sampled and guided.
    schedule: NoiseSchedule
    guidance: Guidance
    # None for a student that starts from scratch.
    teacher_guidance: Guidance | None
    # A rank of 0 trains all weights.
    lora_rank: int
    lora_alpha: float
    # The decay of each moving average of the student, by role.
    averages: Mapping[str, float]
    seed: int
    attention: str
    sharded: bool
    # Whether a guidance input learns from its smooth features only.
    smooth_guidance: bool
    # The 8-bit format of the frozen weights, if any.
    quantize: str | None
    # Whether a second denoiser learns beside the student.
    has_critic: bool = False
    # Whether the student is differentiated in forward mode.
    takes_tangents: bool = False
    dropout: float = 0.0

    def guidance_mask(self) -> Tensor | None:
        """The guidance features that the student reads, if it learns a range."""
        span = self.guidance.high - self.guidance.low
        return smooth_guidance_features(span if self.smooth_guidance else 0) if span else None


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
    """All its denoisers share one `unconditional`."""

    # With no teacher, the student stands in for it.
    teacher: Denoiser
    student: Denoiser
    critic: Denoiser | None
    averages: dict[str, Average]
    trainable: Weights
    critic_weights: Weights
    # The student's network on torch's own kernels, which can be differentiated in forward mode.
    unfused_student: Any

    @property
    def target(self) -> Denoiser:
        return self.averages[TARGET].denoiser if TARGET in self.averages else self.student

    @property
    def exported(self) -> Denoiser:
        return self.averages[EXPORTED].denoiser if EXPORTED in self.averages else self.student


def build_networks(
    family: Family,
    spec: NetworkSpec,
    device: torch.device,
    dtype: torch.dtype,
    start: EarlierStudent | None,
) -> Networks:
    """Frozen weights are held in `dtype`, and trainable ones in fp32."""
    frozen = None
    if spec.teacher_guidance:
        frozen = family.source.load(family.component, dtype)
        if spec.quantize:  # before it moves, since the device may not hold it whole
            quantise(family.blocks(frozen), spec.quantize)
        family.rewriter.place(frozen, device, constant=True)
    roles = _learners(family, spec, frozen, start)
    roles |= {role: copy.deepcopy(roles["student"]).requires_grad_(False) for role in spec.averages}
    for network in roles.values():
        if spec.sharded:
            shard(network, family.blocks(network), device)
        elif not spec.lora_rank:
            family.rewriter.place(network, device)
    weights = {role: trainable_weights(network) for role, network in roles.items()}
    for role in spec.averages:
        weights[role] = {name: roles[role].get_parameter(name) for name in weights["student"]}

    live = [weight for some in weights.values() for weight in some.values()]
    kernel = kernel_for(frozen or roles["student"], spec.attention, device, dtype)
    dropout = Dropout(spec.dropout) if spec.dropout else None
    fuse = family.rewriter.can_fuse(device) and not dropout
    rewriter = family.rewriter(dtype, kernel, fuse, live)

    def runnable(role: str, rewriter: Any = rewriter) -> nn.Module:
        if spec.sharded:  # FSDP hooks into the very modules that it was given
            set_attention(roles[role], kernel)
            return roles[role]
        network = rewriter.for_training(roles[role])
        if dropout:
            dropout.install(network)
        return network

    mask = spec.guidance_mask()
    student = Denoiser(runnable("student"), family, spec.schedule, dtype, spec.guidance)
    student.dropout, student.guidance_mask = dropout, None if mask is None else mask.to(device)
    teacher = student
    if frozen and spec.teacher_guidance:
        network, guidance = rewriter.for_training(frozen), spec.teacher_guidance
        teacher = Denoiser(network, family, family.schedule, dtype, guidance, student.unconditional)
    return Networks(
        teacher,
        student,
        replace(teacher, network=runnable("critic")) if spec.has_critic else None,
        {x: Average(replace(student, network=runnable(x)), weights[x]) for x in spec.averages},
        weights["student"],
        weights.get("critic", {}),
        runnable("student", rewriter.unfused()) if spec.takes_tangents else None,
    )


def _learners(
    family: Family, spec: NetworkSpec, frozen: Any, start: EarlierStudent | None
) -> dict[str, Any]:
    def learner() -> Any:
        if spec.lora_rank:
            return with_adapters(frozen, family.lora_targets, spec.lora_rank, spec.lora_alpha)
        return family.source.load(family.component).requires_grad_(True)

    with seeded(spec.seed):
        student, mask = learner(), spec.guidance_mask()
        if spec.schedule.reads_end:
            projection = add_guidance_input(student).requires_grad_(True).float()
            if not frozen:
                projection.reset_parameters()
        elif spec.guidance.kind == "embedded":
            add_guidance_input(student).requires_grad_(mask is not None)
        roles = {"student": student} | ({"critic": learner()} if spec.has_critic else {})
        if start and spec.lora_rank:
            start.fill_adapters(student, frozen, spec.lora_alpha / spec.lora_rank)
        elif start:
            start.fill_weights(student, spec.guidance.scale, mask)
    return roles


def trainable_weights(network: nn.Module) -> Weights:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
