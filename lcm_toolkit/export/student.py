"""Writing a trained student as files that stock diffusers loads."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from lcm_toolkit.diffusion.samplers import SAMPLING_STEPS, lcm_scheduler
from lcm_toolkit.export.lora_file import lora_header, lora_tensors
from lcm_toolkit.files import PARTIAL_PREFIX, atomic, write_versioned_json
from lcm_toolkit.inference.manifest import FORMAT_VERSION, HEADER_FIELD, MANIFEST_FILE
from lcm_toolkit.inference.pipeline_classes import PIPELINE_CLASSES, build_pipeline
from lcm_toolkit.methods.settings import MethodSettings
from lcm_toolkit.models.denoiser import add_guidance_input
from lcm_toolkit.models.families import Family
from lcm_toolkit.models.lora import factors_of
from lcm_toolkit.models.networks import grid_spacing, student_schedule
from lcm_toolkit.models.source import LORA_FILE
from lcm_toolkit.pipelines.few_step import stock_class
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY

SHARED_CODE = ("few_step.py", "scheduling_few_step.py")


@dataclass(frozen=True)
class Student:
    settings: MethodSettings
    family: Family
    # The trained weights only, by parameter name.
    weights: dict[str, Tensor]
    step: int
    collapsed: bool = False

    def sampling(self) -> dict[str, Any]:
        """What the custom pipeline defaults to."""
        guidance = self.settings.guidance
        return {
            "steps": SAMPLING_STEPS,
            "resolution": self.settings.resolution,
            "guidance_scale": self.settings.usual_guidance,
            "guidance_range": [guidance[0], guidance[-1]],
        } | (
            {"original_inference_steps": SAMPLING_STEPS} if self.settings.has_own_timesteps else {}
        )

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
        unet, settings = self.family.source.load("unet"), self.settings
        if self.family.reads_text:
            add_guidance_input(unet)
        if settings.lora_rank:
            for path, factors in factors_of(self.weights, settings.lora_alpha).items():
                unet.get_submodule(path).weight += factors.update()
        else:
            for name, weight in self.weights.items():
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
        _copy_code(student.family, staged)
        files = sorted(f.relative_to(staged) for f in staged.rglob("*") if f.is_file())
        for file in files:
            with atomic(folder / file) as partial:
                (staged / file).replace(partial)
    manifest = student.manifest() | {"files": [file.as_posix() for file in files]}
    write_versioned_json(folder / MANIFEST_FILE, FORMAT_VERSION, manifest)


def _save_pipeline(student: Student, folder: Path) -> None:
    family = student.family
    # As trained: a LoRA that stock diffusers can load keeps every timestep even when merged.
    schedule = student_schedule(family, student.settings.lora_rank > 0)
    scheduler = lcm_scheduler(schedule, grid_spacing(family, student.settings))
    scheduler.register_to_config(**{STUDENT_KEY: student.sampling()})
    pipeline_class = stock_class(PIPELINE_CLASSES[family.name].text_to_image)
    pipeline = build_pipeline(
        pipeline_class, family.source, unet=student.unet(), scheduler=scheduler
    )
    for component in pipeline.components.values():
        if isinstance(component, diffusers.ModelMixin):
            component.register_to_config(_name_or_path="")  # it would give away a local path
    pipeline.save_pretrained(folder)


def _copy_code(family: Family, folder: Path) -> None:
    entry = PIPELINE_CLASSES[family.name].text_to_image.__module__.rpartition(".")[2] + ".py"
    package = resources.files("lcm_toolkit.pipelines")
    for name in (entry, *SHARED_CODE):
        shutil.copyfile(str(package / name), folder / ("pipeline.py" if name == entry else name))
