"""Writing a trained student as files that stock diffusers loads."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from lcm_toolkit.diffusion.randomness import seeded
from lcm_toolkit.diffusion.samplers import SAMPLING_STEPS, lcm_scheduler
from lcm_toolkit.export.lora_file import lora_header, lora_tensors
from lcm_toolkit.files import PARTIAL_PREFIX, atomic, write_versioned_json
from lcm_toolkit.inference.manifest import FORMAT_VERSION, HEADER_FIELD, MANIFEST_FILE
from lcm_toolkit.inference.pipeline_classes import PIPELINE_CLASSES, build_pipeline
from lcm_toolkit.methods.base_settings import MethodSettings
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
            }
        return sampling

    def manifest(self) -> dict[str, Any]:
        return {
            "method": self.settings.method,
            "step": self.step,
            "teacher": self.settings.portable(),
            "sampling": self.sampling(),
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
    manifest = json.dumps({"format_version": FORMAT_VERSION, **student.manifest()})
    header = lora_header(student.family) | {HEADER_FIELD: manifest}
    with atomic(path) as partial:
        save_file(lora_tensors(layers, student.family), partial, header)


def write_folder(student: Student, folder: Path, as_lora: bool) -> None:
    """Write the weights, the custom pipeline's code, and a manifest that lists both."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder) as scratch:
        staged = Path(scratch)
        if as_lora:
            write_lora_file(student, staged / LORA_FILE)
        else:
            _save_pipeline(student, staged)
        copy_code(PIPELINE_CLASSES[student.family.name].text_to_image, staged)
        files = sorted(f.relative_to(staged) for f in staged.rglob("*") if f.is_file())
        for file in files:
            with atomic(folder / file) as partial:
                (staged / file).replace(partial)
    manifest = student.manifest() | {"files": [file.as_posix() for file in files]}
    write_versioned_json(folder / MANIFEST_FILE, FORMAT_VERSION, manifest)


def _save_pipeline(student: Student, folder: Path) -> None:
    family, settings = student.family, student.settings
    pipeline_class = PIPELINE_CLASSES[family.name].text_to_image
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
