"""Which pipeline runs each family and task, and assembling one from a model's parts."""

import sys
from functools import cache
from typing import Any

import diffusers
import torch

from lcm_toolkit.models.source import ModelSource
from lcm_toolkit.pipelines import pipeline_flow, pipeline_pixel, pipeline_sd, pipeline_sdxl
from lcm_toolkit.pipelines.few_step import FewStepMixin, PipelineMixin, stock_class

# The classes whose code an export carries.
EXPORTED_CLASSES: dict[str, Any] = {
    "sd": pipeline_sd.FewStepPipeline,
    "sdxl": pipeline_sdxl.FewStepPipeline,
    "pixel": pipeline_pixel.FewStepPipeline,
    "flow": pipeline_flow.FewStepPipeline,
}
# Parts of diffusers' class names.
FAMILY_NAMES = {"sd": "StableDiffusion", "sdxl": "StableDiffusionXL"}
TASK_NAMES = {"text-to-image": "", "image-to-image": "Img2Img", "inpainting": "Inpaint"}
AUTO_MODULE = "diffusers.pipelines.auto_pipeline"


def stock_class_for(family: str, task: str = "text-to-image", controlnet: bool = False) -> Any:
    """None if the family has no such task."""
    if family in FAMILY_NAMES and task in TASK_NAMES:
        name = f"{FAMILY_NAMES[family]}{'ControlNet' * controlnet}{TASK_NAMES[task]}Pipeline"
        return getattr(diffusers, name)
    is_plain = task == "text-to-image" and not controlnet
    return stock_class(EXPORTED_CLASSES[family]) if is_plain else None


@cache
def thread_safe_class(stock: Any) -> Any:
    """It keeps the stock name, which `save_pretrained` writes."""
    return type(stock.__name__, (PipelineMixin, stock), {"plain_class": stock})


class _KnownToAutoPipelines:
    @property
    def config(self) -> Any:
        """`AutoPipeline.from_pipe` reads this first. Importing it sooner would cost a second."""
        if hasattr(sys.modules.get(AUTO_MODULE), "AutoPipelineForInpainting"):
            _register_auto_classes()
        return super().config  # type: ignore[misc]


@cache
def few_step_class(stock: Any, family: str) -> Any:
    bases = (_KnownToAutoPipelines, FewStepMixin, stock)
    attributes = {"plain_class": stock, "code_class": EXPORTED_CLASSES[family]}
    return type(f"FewStep{stock.__name__}", bases, attributes)


@cache
def _register_auto_classes() -> None:
    """Give each stock SD and SDXL task its few-step class, so that `from_pipe` keeps a student."""
    auto = sys.modules[AUTO_MODULE]
    for task in ("TEXT2IMAGE", "IMAGE2IMAGE", "INPAINT"):
        classes = getattr(auto, f"AUTO_{task}_PIPELINES_MAPPING")
        for key, stock in list(classes.items()):
            if key.startswith("stable-diffusion") and not key.startswith("stable-diffusion-3"):
                classes[f"few-step-{key}"] = few_step_class(stock, "sdxl" if "-xl" in key else "sd")


def build_pipeline(
    pipeline_class: Any, source: ModelSource, dtype: torch.dtype = torch.float32, **given: Any
) -> Any:
    """Load from `source` whichever of the pipeline's parts are not `given`."""
    components, options = pipeline_class._get_signature_keys(pipeline_class)
    parts = {
        name: source.load(name, dtype) if source.has(name) else None
        for name in components
        if name not in given
    }
    chosen = {name: source.index[name] for name in options if name in source.index}
    if "requires_safety_checker" in options:
        chosen["requires_safety_checker"] = source.has("safety_checker")
    return pipeline_class(**(chosen | parts | given))
