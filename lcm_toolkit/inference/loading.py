"""`lcm_toolkit.load`: any student as a pipeline that is right with no arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import Family
from lcm_toolkit.families.pipeline_classes import build_pipeline, thread_safe_class
from lcm_toolkit.inference.locating import Located, locate
from lcm_toolkit.loaders.source import LoneModel
from lcm_toolkit.models.stored_lora import StoredLora
from lcm_toolkit.runtime.precision import cpu_has_fast_bf16, default_device
from lcm_toolkit.runtime.size import size_of

type Task = Literal["text-to-image", "image-to-image", "inpainting"]
LORA_ADAPTER = "student"


def load(
    model: str | Path,
    *,
    base: str | Path | None = None,
    vae: str | Path | None = None,
    style_lora: str | Path | Sequence[str | Path] | None = None,
    clip_skip: int | None = None,
    teacher_config: str | Path | None = None,
    task: Task = "text-to-image",
    controlnet: Any = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Load a full student or a LoRA, from the Hub, a folder or a single file.

    `base`, `vae`, `style_lora`, `clip_skip` and `teacher_config` are as in training, and replace
    those that a LoRA names. `controlnet` is a model, a Hub id or a folder, or a list of them. The
    pipeline goes to CUDA in 16 bits if there is a GPU, else to the CPU: in bf16 where that is the
    faster, or in fp32. No code from the model's repository is run. An undistilled model keeps its
    stock defaults.
    """
    given = {"teacher": base, "vae": vae, "style_lora": style_lora}
    student = locate(model, given | {"clip_skip": clip_skip, "teacher_config": teacher_config})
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
    if family.only_inpaints and task != "inpainting":
        raise ToolkitError(
            f'{source.name} is an inpainting model; give task="inpainting", or --image and --mask.'
        )
    lora, scheduler = student.lora and StoredLora(student.lora, family), student.scheduler()
    parts = {"scheduler": scheduler or source.load("scheduler")}
    if controlnet is not None:
        parts["controlnet"] = _load_controlnet(controlnet, family, dtype)
    pipeline_class = family.student_pipeline_class(stock) if scheduler else thread_safe_class(stock)
    pipeline = build_pipeline(pipeline_class, source, dtype, **parts)
    if lora:
        lora.add_to(pipeline, LORA_ADAPTER)
    return pipeline.to(device)


def pipeline_dtype(family: Family, device: torch.device) -> torch.dtype:
    """A pixel pipeline steps in this type, and its 1 / alpha is too steep for half precision."""
    if family.reads_text and device.type == "cuda":
        return family.gpu_dtype
    is_large = family.reads_text and size_of(family.skeleton) != "small"
    is_fast = device.type == "cpu" and is_large and cpu_has_fast_bf16()
    return torch.bfloat16 if is_fast else torch.float32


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
