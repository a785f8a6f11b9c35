"""Writing a trained student as files that stock diffusers loads."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from lcm_toolkit.diffusion.randomness import seeded
from lcm_toolkit.diffusion.samplers import SAMPLING_STEPS, lcm_scheduler
from lcm_toolkit.export.lora_file import lora_header, lora_tensors
from lcm_toolkit.files import atomic, files_under, write_versioned_json
from lcm_toolkit.inference.manifest import FORMAT_VERSION, HEADER_FIELD, MANIFEST_FILE
from lcm_toolkit.inference.pipeline_classes import EXPORTED_CLASSES, build_pipeline
from lcm_toolkit.methods.base_settings import MethodSettings, Outcome
from lcm_toolkit.models.denoiser import add_guidance_input
from lcm_toolkit.models.families import Family, Flow
from lcm_toolkit.models.lora import factors_of
from lcm_toolkit.models.networks import (
    grid_spacing,
    needs_flow_scheduler,
    student_schedule,
    training_flow,
)
from lcm_toolkit.models.source import LORA_FILE
from lcm_toolkit.pipelines.few_step import copy_code, stock_class
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY


@dataclass(frozen=True)
class Student:
    settings: MethodSettings
    family: Family
    # The trained weights only, by parameter name.
    weights: dict[str, Tensor]
    step: int
    collapsed: bool = False
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def has_flow_scheduler(self) -> bool:
        return needs_flow_scheduler(self.family, self.settings)

    @property
    def fits_lora_file(self) -> bool:
        """An input for a jump's end is no LoRA, so such a student is always merged."""
        return (
            self.settings.lora_rank > 0
            and self.family.loads_lora_files
            and not self.has_flow_scheduler
        )

    def sampling(self) -> dict[str, Any]:
        """What the custom pipeline defaults to."""
        settings: Any = self.settings
        sampling = {
            "steps": settings.sampling_steps,
            "resolution": settings.resolution,
            "guidance_scale": settings.usual_guidance,
            "guidance_range": [settings.guidance[0], settings.guidance[-1]],
        }
        if settings.has_own_timesteps:
            sampling["original_inference_steps"] = SAMPLING_STEPS
        if isinstance(self.family, Flow):
            sampling |= {
                "sampling_guidance": settings.sampling_guidance,
                "classes": self.family.classes,
                "latent_shift": self.family.latent_shift,
            }
        return sampling

    def manifest(self) -> dict[str, Any]:
        """All that is needed to sample it, and to find its teacher again. It names no path."""
        manifest = {
            "method": self.settings.method,
            "step": self.step,
            "teacher": self.settings.model_dump(
                include={"style_weight", "negative_prompt"}, exclude_defaults=True
            ),
            "sources": self.family.source.marks(),
            "sampling": self.sampling(),
        }
        is_discrete = not isinstance(self.family, Flow)
        return manifest | ({"schedule": self.family.schedule.config} if is_discrete else {})

    def header(self) -> dict[str, str]:
        """For a file that travels alone."""
        is_v = self.family.schedule.prediction_type == "v_prediction"
        return {
            "format": "pt",
            "modelspec.prediction_type": "v" if is_v else "epsilon",
            HEADER_FIELD: json.dumps({"format_version": FORMAT_VERSION, **self.manifest()}),
        }

    @torch.no_grad()
    def unet(self) -> Any:
        """The whole U-Net, with any LoRA merged in."""
        settings = self.settings
        with seeded(settings.seed):  # a preset draws weights, which are then replaced
            unet = self.family.source.load("unet")
            if self.family.reads_text or settings.reads_end:
                add_guidance_input(unet)
        for path, factors in factors_of(self.weights, settings.lora_alpha).items():
            unet.get_submodule(path).weight += factors.update()
        for name, weight in self.weights.items():
            if ".lora_" not in name:
                unet.get_parameter(name).copy_(weight)
        unet.register_to_config(sample_size=self.family.latent_shape(settings.resolution)[-1])
        return unet


def write_lora_file(student: Student, path: Path) -> None:
    layers = factors_of(student.weights, student.settings.lora_alpha)
    header = lora_header(student.family) | student.header()
    with atomic(path) as partial:
        save_file(lora_tensors(layers, student.family), partial, header)


def write_folder(student: Student, folder: Path, as_lora: bool) -> None:
    """Into an empty folder: the weights, the pipeline's code, and a manifest that lists both."""
    if as_lora:
        write_lora_file(student, folder / LORA_FILE)
    else:
        _save_pipeline(student, folder)
    copy_code(EXPORTED_CLASSES[student.family.name], folder)
    manifest = student.manifest() | {"files": files_under(folder)}
    write_versioned_json(folder / MANIFEST_FILE, FORMAT_VERSION, manifest)


def _save_pipeline(student: Student, folder: Path) -> None:
    family, settings = student.family, student.settings
    pipeline_class = EXPORTED_CLASSES[family.name]
    if student.has_flow_scheduler:
        scheduler: Any = training_flow(family, settings)
    else:
        # As trained: a LoRA that stock diffusers can load keeps every timestep even when merged.
        schedule = student_schedule(family, settings.lora_rank > 0)
        scheduler = lcm_scheduler(schedule, grid_spacing(family, settings))
        pipeline_class = stock_class(pipeline_class)
    scheduler.register_to_config(**{STUDENT_KEY: student.sampling()})
    pipeline = build_pipeline(
        pipeline_class, family.source, unet=student.unet(), scheduler=scheduler
    )
    for component in pipeline.components.values():
        if isinstance(component, diffusers.ModelMixin):
            component.register_to_config(_name_or_path="")  # it would give away a local path
    pipeline.save_pretrained(folder)
