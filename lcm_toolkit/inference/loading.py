"""`lcm_toolkit.load`: any student as a pipeline that is right with no arguments."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from diffusers import LCMScheduler

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.families import Family, family_of
from lcm_toolkit.families.pipeline_classes import build_pipeline, thread_safe_class
from lcm_toolkit.inference.manifest import folder_manifest, lora_manifest, teacher_of
from lcm_toolkit.loaders.source import LoneModel, ModelSource, lora_file_of
from lcm_toolkit.models.teacher import Teacher, WithOtherNetwork
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY, is_turbo
from lcm_toolkit.runtime.precision import cpu_has_fast_bf16, default_device
from lcm_toolkit.runtime.size import size_of
from lcm_toolkit.settings import TeacherSettings

type Task = Literal["text-to-image", "image-to-image", "inpainting"]
LORA_ADAPTER = "student"


@dataclass(frozen=True)
class Located:
    """Where a student's parts are, before any weights are loaded."""

    family: Family  # of the pipeline to load: the student itself, or a LoRA's base
    lora: Path | None
    manifest: dict[str, Any]
    teacher: TeacherSettings | None


def locate(model: str | Path, given: dict[str, Any], *, needs_teacher: bool = False) -> Located:
    """`given` holds the user's own `teacher`, `vae` and `style_lora`, if any."""
    source = None if Path(model).expanduser().is_file() else ModelSource(model)
    if source and source.is_pipeline:
        if not needs_teacher and (given.get("vae") or given.get("style_lora")):
            raise ToolkitError(f"{model} is a whole pipeline, which takes no other VAE or style.")
        manifest = folder_manifest(source.folder)
        teacher = teacher_of(source.folder, manifest, given) if needs_teacher else None
        return Located(family_of(source), None, manifest, teacher)
    if source and source.is_lone_model:
        teacher = _base_of(model, source.folder, {}, given)
        return Located(family_of(WithOtherNetwork(teacher, model)), None, {}, teacher)
    file = source.lora_file() if source else lora_file_of(model)
    manifest = lora_manifest(file)
    teacher = _base_of(model, file.parent, manifest, given)
    return Located(family_of(Teacher(teacher)), file, manifest, teacher)


def _base_of(
    model: str | Path, folder: Path, manifest: dict[str, Any], given: dict[str, Any]
) -> TeacherSettings:
    if teacher := teacher_of(folder, manifest, given):
        return teacher
    raise ToolkitError(f"{model} does not name its base model; give it with --base or base=.")


def load(
    model: str | Path,
    *,
    base: str | Path | None = None,
    vae: str | Path | None = None,
    style_lora: str | Path | Sequence[str | Path] | None = None,
    task: Task = "text-to-image",
    controlnet: Any = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Load a full student or a LoRA, from the Hub, a folder or a LoRA file.

    `base`, `vae` and `style_lora` replace those that a LoRA names. `controlnet` is a model, a Hub
    id or a folder, or a list of them. The pipeline goes to CUDA in fp16 if there is a GPU, else to
    the CPU: in bf16 where that is the faster, or in fp32. No code from the model's repository is
    run. An undistilled model keeps its stock defaults.
    """
    student = locate(model, {"teacher": base, "vae": vae, "style_lora": style_lora})
    return load_located(student, task, device, dtype, controlnet)


def load_located(
    student: Located,
    task: Task = "text-to-image",
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    controlnet: Any = None,
) -> Any:
    device = torch.device(device or default_device())
    family, source = student.family, student.family.source
    dtype = dtype or pipeline_dtype(family, device)
    stock = family.pipeline_class(task, controlnet is not None)
    if stock is None:
        extra = " with a ControlNet" * (controlnet is not None)
        raise ToolkitError(f"{source.name} has no task {task!r}{extra}.")
    scheduler = _scheduler_of(student)
    parts = {"scheduler": scheduler or source.load("scheduler")}
    if controlnet is not None:
        parts["controlnet"] = _load_controlnet(controlnet, family, dtype)
    pipeline_class = family.student_pipeline_class(stock) if scheduler else thread_safe_class(stock)
    pipeline = build_pipeline(pipeline_class, source, dtype, **parts)
    if student.lora:
        _load_lora(pipeline, student)
    return pipeline.to(device)


def pipeline_dtype(family: Family, device: torch.device) -> torch.dtype:
    """A pixel pipeline steps in this type, and its 1 / alpha is too steep for half precision."""
    if family.reads_text and device.type == "cuda":
        return torch.float16
    is_large = family.reads_text and size_of(family.skeleton) != "small"
    is_fast = device.type == "cpu" and is_large and cpu_has_fast_bf16()
    return torch.bfloat16 if is_fast else torch.float32


def _scheduler_of(student: Located) -> Any:
    """What a few-step pipeline is given; None for an undistilled model."""
    family = student.family
    scheduler = family.source.load("scheduler")
    if family.source.has_flow_map_scheduler or (
        STUDENT_KEY in scheduler.config and not student.lora
    ):
        return scheduler
    if not student.lora:
        is_lcm = family.has_guidance_input or isinstance(scheduler, LCMScheduler)
        if is_turbo(scheduler) and not is_lcm:
            scheduler.register_to_config(**{STUDENT_KEY: {}})  # so that it is not replaced
        return scheduler if is_lcm or is_turbo(scheduler) else None
    own = student.manifest.get("sampling", {})
    config = family.schedule.config | student.manifest.get("schedule", {})
    scheduler = family.few_step_schedule(True, "original_inference_steps" in own, config).scheduler
    scheduler.register_to_config(**{STUDENT_KEY: own})
    return scheduler


def _load_controlnet(given: Any, family: Family, dtype: torch.dtype) -> Any:
    if isinstance(given, list | tuple):
        return [_load_controlnet(one, family, dtype) for one in given]
    is_name = isinstance(given, str | Path)
    model = (
        LoneModel(given, "controlnet", "ControlNetModel").load("controlnet", dtype)
        if is_name
        else given
    )
    if not all(map(family.accepts_controlnet, getattr(model, "nets", [model]))):
        raise ToolkitError(f"This ControlNet is for another family than {family.source.name}.")
    return torch.nn.Module.to(model, dtype)


def _is_news(record: logging.LogRecord) -> bool:
    return not re.match(r"No LoRA keys associated to \w*Text", record.getMessage())


def _load_lora(pipeline: Any, student: Located) -> None:
    assert student.lora
    mismatch = f"{student.lora} does not fit the base model {student.family.source.name}"
    if not student.family.loads_lora_files:
        raise ToolkitError(f"{mismatch}.")
    # diffusers warns about every LoRA that leaves the text encoder alone, as students do.
    loader_log = logging.getLogger("diffusers.loaders.lora_base")
    loader_log.addFilter(_is_news)
    try:
        pipeline.load_lora_weights(
            student.lora.parent, weight_name=student.lora.name, adapter_name=LORA_ADAPTER
        )
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise ToolkitError(f"{mismatch}: {first_line(error)}.") from error
    finally:
        loader_log.removeFilter(_is_news)
    if LORA_ADAPTER not in pipeline.get_list_adapters().get(student.family.component, []):
        raise ToolkitError(f"{mismatch}: none of its layers were found.")
