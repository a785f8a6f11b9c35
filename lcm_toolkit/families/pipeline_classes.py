"""Few-step and thread-safe subclasses of stock pipelines, and assembling one from its parts."""

import sys
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from diffusers.loaders.lora_base import _fetch_state_dict

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.loaders.lora_file import variant_among
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines import pipeline_sd, pipeline_sdxl
from lcm_toolkit.pipelines.few_step import FewStepMixin, PipelineMixin

AUTO_MODULE = "diffusers.pipelines.auto_pipeline"


class _TakesPlainLoras:
    def load_lora_weights(
        self, pretrained_model_name_or_path_or_dict: Any, *args: Any, **kwargs: Any
    ) -> None:
        """diffusers would drop a DoRA's magnitudes, and apply the rest."""
        lora = pretrained_model_name_or_path_or_dict
        if variant := variant_among(_fetch_state_dict(lora, dict(kwargs))):
            raise ToolkitError(
                f"This is a {variant}, which diffusers misreads; give it to `load` as style_lora=, "
                "or merge it with `lcm-toolkit export LORA --base MODEL`."
            )
        super().load_lora_weights(lora, *args, **kwargs)  # type: ignore[misc]


@cache
def thread_safe_class(stock: Any) -> Any:
    """It keeps the stock name, which `save_pretrained` writes."""
    return type(stock.__name__, (_TakesPlainLoras, PipelineMixin, stock), {"plain_class": stock})


class _KnownToAutoPipelines:
    @property
    def config(self) -> Any:
        """`AutoPipeline.from_pipe` reads this first. Importing it sooner would cost a second."""
        if hasattr(sys.modules.get(AUTO_MODULE), "AutoPipelineForInpainting"):
            _register_auto_classes()
        return super().config  # type: ignore[misc]


@cache
def few_step_class(stock: Any, code_class: Any) -> Any:
    bases = (_KnownToAutoPipelines, _TakesPlainLoras, FewStepMixin, stock)
    attributes = {"plain_class": stock, "code_class": code_class}
    return type(f"FewStep{stock.__name__}", bases, attributes)


@cache
def _register_auto_classes() -> None:
    """Give each stock SD and SDXL task its few-step class, so that `from_pipe` keeps a student."""
    auto = sys.modules[AUTO_MODULE]
    for task in ("TEXT2IMAGE", "IMAGE2IMAGE", "INPAINT"):
        classes = getattr(auto, f"AUTO_{task}_PIPELINES_MAPPING")
        for key, stock in list(classes.items()):
            if key.startswith("stable-diffusion") and not key.startswith("stable-diffusion-3"):
                code = pipeline_sdxl if "-xl" in key else pipeline_sd
                classes[f"few-step-{key}"] = few_step_class(stock, code.FewStepPipeline)


def build_pipeline(
    pipeline_class: Any,
    source: ModelSource,
    dtype: torch.dtype = torch.float32,
    only: Collection[str] | None = None,
    **given: Any,
) -> Any:
    """Load from `source` whichever of the pipeline's parts are not `given`, or `only` those."""
    components, options = pipeline_class._get_signature_keys(pipeline_class)
    present = {x for x in components if source.has(x) and (only is None or x in only)}
    parts = {
        name: source.load(name, dtype) if name in present else None
        for name in components
        if name not in given
    }
    chosen = {name: source.index[name] for name in options if name in source.index}
    if "requires_safety_checker" in options:
        chosen["requires_safety_checker"] = "safety_checker" in present
    return pipeline_class(**(chosen | parts | given))
