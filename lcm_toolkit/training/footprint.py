"""Memory and disk estimates from configs alone, and the batch layout that follows from them."""

import math
from dataclasses import dataclass

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D

from lcm_toolkit.console import gibibytes
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Extras
from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.models.families import Family
from lcm_toolkit.models.lora import TARGETS
from lcm_toolkit.pipelines.sit import SiT

# Left for the framework's own buffers, workspaces and fragmentation.
USABLE_MEMORY = 0.85
CHECKPOINTED_SHARE = 0.25
WIDENED = 1.5
# What a SiT block keeps per token and channel.
SIT_NUMBERS = 24
# Per trained number. Beside Muon, a critic still has AdamW's.
MOMENT_BYTES = {"adamw": 8, "adamw-8bit": 2, "muon": 6}


@dataclass(frozen=True)
class Layout:
    device_batch_size: int
    gradient_checkpointing: bool


@dataclass(frozen=True)
class Footprint:
    """All in bytes."""

    weights: int  # with gradients, optimiser state and the target's average
    activations: int  # per sample, without gradient checkpointing
    checkpoint: int
    export: int
    cache_per_sample: int

    @classmethod
    def of(
        cls,
        settings: MethodSettings,
        family: Family,
        dtype: torch.dtype,
        processes: int,
        extras: Extras,
        widens: bool = False,
    ) -> Footprint:
        """With `widens`, norms keep fp32 values, as under CUDA's autocast without Triton."""
        frozen = family.skeleton.num_parameters()
        trained = _lora_parameters(family, settings.lora_rank) if settings.lora_rank else frozen
        export = 4 * (trained if family.loads_lora_files else frozen)
        activations = _saved_activations(family, settings.resolution)
        activations = int(activations * (WIDENED if widens else 1))
        if settings.has_critic_denoiser:
            # The student, and the critic on fakes, on reals and frozen.
            trained, activations = 2 * trained, 3 * activations
        trained += extras.trained_parameters
        activations += extras.activations_per_sample
        averages = bool(settings.ema_decay) + bool(settings.exported_average)
        moments = MOMENT_BYTES[settings.optimizer]
        stored = trained * (4 + moments + 4 * averages)
        held = (stored + 4 * trained) // (processes if settings.fsdp else 1)  # with gradients
        latent = math.prod(family.latent_shape(settings.resolution))
        # Autocast keeps half-precision copies of trainable weights.
        half = dtype != torch.float32
        return cls(
            weights=frozen * dtype.itemsize + held + trained * 2 * half + extras.fixed_bytes,
            activations=activations * dtype.itemsize,
            checkpoint=stored,
            export=export,
            cache_per_sample=latent * 8 + family.condition_size() * dtype.itemsize,
        )

    def peak(self, layout: Layout) -> int:
        share = CHECKPOINTED_SHARE if layout.gradient_checkpointing else 1
        return int(self.weights + self.activations * share * layout.device_batch_size)

    def run_folder(self, settings: MethodSettings) -> int:
        """At its fullest: the kept checkpoints, the best one, and one being written."""
        count = settings.keep_checkpoints + 2
        if settings.max_steps and settings.checkpoint_every:
            count = min(count, math.ceil(settings.max_steps / settings.checkpoint_every) + 2)
        return self.checkpoint * count + self.export

    def layout(self, settings: MethodSettings, memory: int, processes: int) -> Layout:
        """The fastest layout that fits, as far as the settings leave it open."""
        room = memory * USABLE_MEMORY - self.weights
        checkpointing = settings.gradient_checkpointing
        if checkpointing is None:
            checkpointing = room < self.activations * (
                settings.device_batch_size or settings.smallest_pass
            )
        unit, group = settings.smallest_pass, settings.samples_per_group
        share = group * math.ceil(settings.batch_size / group / processes)
        fitting = room // (self.activations * (CHECKPOINTED_SHARE if checkpointing else 1))
        even = unit * math.ceil(share / unit / math.ceil(share / unit / max(1, fitting // unit)))
        return Layout(min(settings.device_batch_size or even, share), checkpointing)

    def check_fits(self, settings: MethodSettings, memory: int) -> None:
        if self.weights + self.activations * CHECKPOINTED_SHARE > memory:
            remedy = (
                "lower --lora-rank or --resolution, or use --mixed-precision bf16"
                if settings.lora_rank
                else "choose a smaller --model or --resolution"
                if settings.preset
                else "use the method lcm-lora, or --fsdp on several GPUs"
            )
            raise ToolkitError(
                f"This run's weights and optimiser need {gibibytes(self.weights)}, which with one "
                f"sample does not fit the device's {gibibytes(memory)}; {remedy}."
            )


def _lora_parameters(family: Family, rank: int) -> int:
    suffixes = tuple(f".{target}.weight" for target in TARGETS)
    weights = (p for name, p in family.skeleton.named_parameters() if name.endswith(suffixes))
    return sum(rank * (len(weight) + math.prod(weight.shape[1:])) for weight in weights)


def _saved_activations(family: Family, resolution: int) -> int:
    """Numbers that one sample's forward pass keeps for the backward pass."""
    unet, side = family.skeleton, family.latent_shape(resolution)[-1]
    if isinstance(unet, SiT):
        config = unet.config
        return SIT_NUMBERS * config.width * config.depth * (side // config.patch_size) ** 2
    deepest = len(unet.down_blocks) - 1
    blocks = [
        *enumerate(unet.down_blocks),
        *([(deepest, unet.mid_block)] if unet.mid_block else []),
        *enumerate(reversed(unet.up_blocks)),
    ]
    total = 0
    for depth, block in blocks:
        channels = 0
        for module in block.modules():
            if isinstance(module, ResnetBlock2D):
                channels += 4 * (module.in_channels + module.out_channels)
            elif isinstance(module, BasicTransformerBlock):
                channels += 34 * module.dim
        total += channels * math.ceil(side / 2**depth) ** 2
    return total
