"""Writing a trained student as files that stock diffusers loads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.diffusion.guidance import add_guidance_input
from lcm_toolkit.diffusion.randomness import seeded
from lcm_toolkit.diffusion.schedule import SAMPLING_STEPS
from lcm_toolkit.export.workflow import write_workflow
from lcm_toolkit.export.writers import (
    write_checkpoint,
    write_manifest,
    write_pipeline,
    write_tensors,
)
from lcm_toolkit.families import Family
from lcm_toolkit.inference.manifest import TEACHER_FIELDS
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.methods.base import Method, Outcome
from lcm_toolkit.models.lora import factors_of
from lcm_toolkit.pipelines.scheduling_few_step import follows_path


@dataclass(frozen=True)
class Student:
    method: Method
    # The trained weights only, by parameter name.
    weights: dict[str, Tensor]
    step: int
    collapsed: bool = False
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def settings(self) -> Any:
        return self.method.settings

    @property
    def family(self) -> Family:
        return self.method.family

    @property
    def needs_custom_code(self) -> bool:
        return follows_path(self.method.spec.schedule.scheduler)

    @property
    def fits_lora_file(self) -> bool:
        """An input for a jump's end is no LoRA, so such a student is always merged."""
        is_lora = self.settings.lora_rank > 0
        return is_lora and self.family.loads_lora_files and not self.needs_custom_code

    @property
    def has_guidance_input(self) -> bool:
        """When exported whole. A merged LoRA gets one too, or stock pipelines would guide again."""
        return self.family.reads_text and self.family.takes_timestep_cond

    def sampling(self) -> dict[str, Any]:
        """What the custom pipeline defaults to."""
        spec, guidance = self.method.spec, self.method.spec.guidance
        sampling: dict[str, Any] = {
            "steps": self.method.sampling_steps,
            "resolution": self.settings.resolution,
            "guidance_scale": guidance.scale,
            "guidance_range": [guidance.low, guidance.high],
        }
        if spec.schedule.scheduler.config.get("original_inference_steps") == SAMPLING_STEPS:
            sampling["original_inference_steps"] = SAMPLING_STEPS
        if length := self.settings.max_sequence_length:
            sampling["max_sequence_length"] = length
        if self.family.needs_flow_map_scheduler:
            sampling |= {
                "sampling_guidance": guidance.scale if guidance.calls > 1 else 1.0,
                "classes": self.family.classes,
                "latent_shift": self.family.latent_shift,
            }
        return sampling

    def manifest(self) -> dict[str, Any]:
        """All that is needed to sample it, and to find its teacher again. It names no path."""
        family = self.family
        return {
            "method": self.method.name,
            "step": self.step,
            "teacher": self.settings.model_dump(include=TEACHER_FIELDS, exclude_defaults=True),
            "sources": family.source.marks(),
            "sampling": self.sampling(),
        } | ({} if family.needs_flow_map_scheduler else {"schedule": family.schedule.config})

    @torch.no_grad()
    def network(self) -> Any:
        """The whole of it, with any LoRA merged in."""
        settings, family = self.settings, self.family
        with seeded(settings.seed):  # a preset makes random weights, which are then replaced
            network = family.source.load(family.component)
            if self.has_guidance_input or self.method.spec.schedule.reads_end:
                add_guidance_input(network)
        for path, factors in factors_of(self.weights, settings.lora_alpha).items():
            network.get_submodule(path).weight += factors.update()
        for name, weight in self.weights.items():
            if ".lora_" not in name:
                network.get_parameter(name).copy_(weight)
        if "sample_size" in network.config:
            network.register_to_config(sample_size=family.latent_shape(settings.resolution)[-1])
        return network


def write_lora_file(student: Student, path: Path) -> None:
    layers = factors_of(student.weights, student.settings.lora_alpha)
    tensors = student.family.lora_tensors(layers)
    write_tensors(student.family, tensors, student.manifest(), path, is_lora=True)


def write_single_file(student: Student, path: Path, guidance_scale: float | None) -> None:
    write_checkpoint(student.family, student.network, student.manifest(), path, guidance_scale)


def write_folder(student: Student, folder: Path, as_lora: bool) -> None:
    """Into an empty folder: the weights, what runs them, and a manifest that lists it all."""
    family, manifest = student.family, student.manifest()
    if as_lora:
        write_lora_file(student, folder / LORA_FILE)
    else:
        # The scheduler is the one that it was trained for, even where a LoRA is merged.
        scheduler = student.method.spec.schedule.scheduler
        write_pipeline(family, student.network(), scheduler, manifest, folder)
    if not student.needs_custom_code:
        write_workflow(family, manifest, folder, as_lora)
    write_manifest(family, manifest, folder)
