"""Writing a trained student as files that stock diffusers loads."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from lcm_toolkit.diffusion.guidance import add_guidance_input
from lcm_toolkit.diffusion.randomness import seeded
from lcm_toolkit.diffusion.schedule import SAMPLING_STEPS
from lcm_toolkit.families import Family
from lcm_toolkit.families.pipeline_classes import build_pipeline
from lcm_toolkit.files import atomic, files_under, write_versioned_json
from lcm_toolkit.inference.manifest import FORMAT_VERSION, HEADER_FIELD, MANIFEST_FILE
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.methods.base import Method, Outcome
from lcm_toolkit.models.lora import factors_of
from lcm_toolkit.pipelines.few_step import copy_code
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY, follows_path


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
        if self.family.needs_flow_map_scheduler:
            sampling |= {
                "sampling_guidance": guidance.scale if guidance.calls > 1 else 1.0,
                "classes": self.family.classes,
                "latent_shift": self.family.latent_shift,
            }
        return sampling

    def manifest(self) -> dict[str, Any]:
        """All that is needed to sample it, and to find its teacher again. It names no path."""
        family, shown = self.family, {"style_weight", "negative_prompt"}
        return {
            "method": self.method.name,
            "step": self.step,
            "teacher": self.settings.model_dump(include=shown, exclude_defaults=True),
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


def _write_file(student: Student, tensors: dict[str, Tensor], path: Path, is_lora: bool) -> None:
    """Its header repeats the manifest, since such a file often travels alone."""
    manifest = json.dumps({"format_version": FORMAT_VERSION, **student.manifest()})
    header = student.family.file_header(is_lora) | {"format": "pt", HEADER_FIELD: manifest}
    with atomic(path) as partial:
        save_file({name: x.contiguous() for name, x in tensors.items()}, partial, header)


def write_lora_file(student: Student, path: Path) -> None:
    layers = factors_of(student.weights, student.settings.lora_alpha)
    _write_file(student, student.family.lora_tensors(layers), path, is_lora=True)


def write_single_file(student: Student, path: Path, guidance_scale: float) -> None:
    tensors = student.family.single_file_tensors(student.network(), guidance_scale)
    _write_file(student, tensors, path, is_lora=False)


def write_folder(student: Student, folder: Path, as_lora: bool) -> None:
    """Into an empty folder: the weights, the pipeline's code, and a manifest that lists both."""
    if as_lora:
        write_lora_file(student, folder / LORA_FILE)
    else:
        _save_pipeline(student, folder)
    if student.family.custom_pipeline:
        copy_code(student.family.custom_pipeline, folder)
    manifest = student.manifest() | {"files": files_under(folder)}
    write_versioned_json(folder / MANIFEST_FILE, FORMAT_VERSION, manifest)


def _save_pipeline(student: Student, folder: Path) -> None:
    # The scheduler is the one that it was trained for, even where a LoRA is merged.
    family, scheduler = student.family, student.method.spec.schedule.scheduler
    scheduler = copy.deepcopy(scheduler)
    scheduler.register_to_config(**{STUDENT_KEY: student.sampling()})
    pipeline_class = (
        family.custom_pipeline if student.needs_custom_code else family.pipeline_class()
    )
    parts = {family.component: student.network(), "scheduler": scheduler}
    pipeline = build_pipeline(pipeline_class, family.source, **parts)
    for component in pipeline.components.values():
        if isinstance(component, diffusers.ModelMixin):
            component.register_to_config(_name_or_path="")  # it would give away a local path
    pipeline.save_pretrained(folder)
