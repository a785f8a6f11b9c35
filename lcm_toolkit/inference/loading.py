"""`lcm_toolkit.load`: any student as a pipeline that is right with no arguments."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.inference.manifest import folder_manifest, lora_manifest, teacher_of
from lcm_toolkit.inference.pipeline_classes import PIPELINE_CLASSES, build_pipeline
from lcm_toolkit.models.families import Family, family_of
from lcm_toolkit.models.source import ModelSource, lora_file_of
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.pipelines.few_step import stock_class
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY
from lcm_toolkit.runtime.precision import default_device
from lcm_toolkit.settings import TeacherSettings

type Task = Literal["text-to-image", "image-to-image"]
LORA_ADAPTER = "student"


@dataclass(frozen=True)
class Located:
    """Where a student's parts are, before any weights are loaded."""

    family: Family  # of the pipeline to load: the student itself, or a LoRA's base
    lora: Path | None
    manifest: dict[str, Any]
    teacher: TeacherSettings | None


def locate(model: str | Path, base: str | Path | None = None) -> Located:
    if not Path(model).expanduser().is_file() and (source := ModelSource(model)).is_pipeline:
        manifest = folder_manifest(source.folder)
        return Located(family_of(source), None, manifest, teacher_of(source.folder, manifest, base))
    file = lora_file_of(model)
    manifest = lora_manifest(file)
    teacher = teacher_of(file.parent, manifest, base)
    if teacher is None:
        raise ToolkitError(f"{model} does not name its base model; give it with --base or base=.")
    return Located(family_of(Teacher(teacher)), file, manifest, teacher)


def load(
    model: str | Path,
    *,
    base: str | Path | None = None,
    task: Task = "text-to-image",
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Load a full student or a LoRA, from the Hub, a folder or a LoRA file.

    It goes to CUDA in fp16 if there is a GPU, else to the CPU in fp32. No code from the model's
    repository is run. An undistilled model comes back as its stock pipeline.
    """
    return load_located(locate(model, base), task, device, dtype)


def load_located(
    student: Located,
    task: Task = "text-to-image",
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    device = torch.device(device or default_device())
    family, source = student.family, student.family.source
    dtype = dtype or pipeline_dtype(family, device)
    pipeline_class = getattr(PIPELINE_CLASSES[family.name], task.replace("-", "_"), None)
    if pipeline_class is None:
        raise ToolkitError(f"{source.name} has no task {task!r}.")

    if source.has_flow_scheduler:
        return build_pipeline(pipeline_class, source, dtype).to(device)
    scheduler = source.load("scheduler")
    uses_lcm = (
        student.lora or family.has_guidance_input or type(scheduler).__name__ == "LCMScheduler"
    )
    if not uses_lcm and not _is_turbo(scheduler):
        return build_pipeline(stock_class(pipeline_class), source, dtype).to(device)
    pipeline = build_pipeline(pipeline_class, source, dtype)
    if not uses_lcm:
        pipeline.scheduler = scheduler
    if student.lora:
        _load_lora(pipeline, student)
    return pipeline.to(device)


def pipeline_dtype(family: Family, device: torch.device) -> torch.dtype:
    """A pixel pipeline steps in this type, and its 1 / alpha is too steep for fp16."""
    return torch.float16 if device.type == "cuda" and family.reads_text else torch.float32


def _is_turbo(scheduler: Any) -> bool:
    """SD-Turbo and SDXL-Turbo can be told from their teachers only by their scheduler."""
    config = scheduler.config
    is_euler = type(scheduler).__name__.startswith("Euler")
    return is_euler and (config.timestep_spacing, config.prediction_type) == ("trailing", "epsilon")


def _is_news(record: logging.LogRecord) -> bool:
    return "No LoRA keys associated to CLIP" not in record.getMessage()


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
    if LORA_ADAPTER not in pipeline.get_list_adapters().get("unet", []):
        raise ToolkitError(f"{mismatch}: none of its layers were found.")
    if sampling := student.manifest.get("sampling"):
        grid = {k: v for k, v in sampling.items() if k == "original_inference_steps"}
        pipeline.scheduler.register_to_config(**{STUDENT_KEY: sampling}, **grid)
