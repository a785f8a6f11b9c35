"""Memory and disk estimates from configs alone, and the batch layout that follows from them."""

import math
from dataclasses import dataclass

import torch

from lcm_toolkit.console import gibibytes
from lcm_toolkit.families import Family
from lcm_toolkit.methods.base import Method
from lcm_toolkit.runtime.quantisation import quantised_layers
from lcm_toolkit.settings import TrainSettings

# Left for the framework's own buffers, workspaces and fragmentation.
USABLE_MEMORY = 0.85
WIDENED = 1.5
# What the imported libraries take of a CPU's memory.
LIBRARY_BYTES = 900 * 2**20
# Per trained number. Beside Muon, a critic still has AdamW's.
MOMENT_BYTES = {"adamw": 8, "adamw-8bit": 2, "muon": 6}


@dataclass(frozen=True)
class Layout:
    device_batch_size: int
    gradient_checkpointing: bool


@dataclass(frozen=True)
class MemoryEstimate:
    """All in bytes."""

    weights: int  # with gradients, optimiser state and the target's average
    activations: int  # per sample, without gradient checkpointing
    checkpointed_fraction: float  # of those, with it
    preparation: int  # while the text encoders are on the device too
    libraries: int
    checkpoint: int
    export: int
    cache_per_sample: int

    @classmethod
    def of(
        cls, method: Method, device: torch.device | None, dtype: torch.dtype, processes: int
    ) -> MemoryEstimate:
        """With no `device`, for a GPU that has Triton."""
        settings, family, extras = method.settings, method.family, method.extras(dtype)
        half = dtype != torch.float32
        # Under CUDA's autocast, torch's own norms keep fp32 values.
        widens = device and device.type == "cuda" and half and not family.rewriter.can_fuse(device)
        frozen = family.skeleton.num_parameters()
        frozen_bytes = frozen * dtype.itemsize
        if method.spec.quantize:
            layers = quantised_layers(family.blocks(family.skeleton))
            frozen_bytes -= (dtype.itemsize - 1) * sum(x.weight.numel() for x in layers)
        trained = _lora_parameters(family, settings.lora_rank) if settings.lora_rank else frozen
        export = 4 * (trained if family.loads_lora_files else frozen)
        activations = int(
            family.saved_activations(settings.resolution) * (WIDENED if widens else 1)
        )
        if method.spec.has_critic:
            # The student, and the critic on fakes, on reals and frozen.
            trained, activations = 2 * trained, 3 * activations
        trained += extras.trained_parameters
        activations += extras.activations_per_sample
        stored = trained * (4 + MOMENT_BYTES[settings.optimizer] + 4 * len(method.spec.averages))
        held = (stored + 4 * trained) // (processes if settings.fsdp else 1)  # with gradients
        latent = math.prod(family.latent_shape(settings.resolution))
        encoders = filter(family.source.has, family.text_encoders)
        text = sum(family.source.skeleton(name).num_parameters() for name in encoders)
        # Autocast keeps half-precision copies of trainable weights.
        return cls(
            weights=frozen_bytes + held + trained * 2 * half + extras.fixed_bytes,
            activations=activations * dtype.itemsize,
            checkpointed_fraction=family.checkpointed_fraction,
            preparation=frozen_bytes + text * dtype.itemsize + 4 * trained,
            libraries=LIBRARY_BYTES if device and device.type == "cpu" else 0,
            checkpoint=stored,
            export=export,
            cache_per_sample=latent * 8 + family.condition_size() * dtype.itemsize,
        )

    def peak(self, layout: Layout) -> int:
        fraction = self.checkpointed_fraction if layout.gradient_checkpointing else 1
        step = int(self.weights + self.activations * fraction * layout.device_batch_size)
        return max(step, self.preparation) + self.libraries

    def run_folder(self, settings: TrainSettings) -> int:
        """At its fullest: the kept checkpoints, the best one, and one being written."""
        count = settings.keep_checkpoints + 2
        if settings.max_steps and settings.checkpoint_every:
            count = min(count, math.ceil(settings.max_steps / settings.checkpoint_every) + 2)
        return self.checkpoint * count + self.export

    def layout(self, method: Method, memory: int, processes: int) -> Layout:
        """The fastest layout that fits, as far as the settings leave it open."""
        settings, unit, group = method.settings, method.smallest_micro_batch, method.group_size
        room = memory * USABLE_MEMORY - self.weights
        checkpointing = settings.gradient_checkpointing
        if checkpointing is None:
            checkpointing = room < self.activations * (settings.device_batch_size or unit)
        own = group * math.ceil(settings.batch_size / group / processes)
        fitting = room // (self.activations * (self.checkpointed_fraction if checkpointing else 1))
        even = unit * math.ceil(own / unit / math.ceil(own / unit / max(1, fitting // unit)))
        return Layout(min(settings.device_batch_size or even, own), checkpointing)

    def misfit(self, settings: TrainSettings, memory: int) -> str | None:
        """Why not even one sample fits, if so."""
        if self.weights + self.activations * self.checkpointed_fraction <= memory:
            return (
                f"The teacher and its text encoders need {gibibytes(self.preparation)} together, "
                f"which does not fit the device's {gibibytes(memory)}."
                if self.preparation > memory
                else None
            )
        remedy = (
            "lower --lora-rank or --resolution, or use --mixed-precision bf16"
            if settings.lora_rank
            else "choose a smaller --model or --resolution"
            if not settings.teacher
            else "use the method lcm-lora, or --fsdp on several GPUs"
        )
        return (
            f"This run's weights and optimiser need {gibibytes(self.weights)}, which with one "
            f"sample does not fit the device's {gibibytes(memory)}; {remedy}."
        )


def _lora_parameters(family: Family, rank: int) -> int:
    suffixes = tuple(f".{target}.weight" for target in family.lora_targets)
    weights = (p for name, p in family.skeleton.named_parameters() if name.endswith(suffixes))
    return sum(rank * (len(weight) + math.prod(weight.shape[1:])) for weight in weights)
