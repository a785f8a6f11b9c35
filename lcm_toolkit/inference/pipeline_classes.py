"""Which pipeline runs each family, and assembling one from a model's parts."""

from typing import Any, NamedTuple

import torch

from lcm_toolkit.models.source import ModelSource
from lcm_toolkit.pipelines import (
    pipeline_flow,
    pipeline_pixel,
    pipeline_sd,
    pipeline_sd_img2img,
    pipeline_sdxl,
    pipeline_sdxl_img2img,
)


class Tasks(NamedTuple):
    text_to_image: Any
    image_to_image: Any


PIPELINE_CLASSES = {
    "sd": Tasks(pipeline_sd.FewStepPipeline, pipeline_sd_img2img.FewStepImg2ImgPipeline),
    "sdxl": Tasks(pipeline_sdxl.FewStepPipeline, pipeline_sdxl_img2img.FewStepImg2ImgPipeline),
    "pixel": Tasks(pipeline_pixel.FewStepPipeline, None),
    "flow": Tasks(pipeline_flow.FewStepPipeline, None),
}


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
