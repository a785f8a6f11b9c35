"""`lcm_toolkit.optimize`: the same images in less time."""

import copy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from diffusers import LCMScheduler

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.pipeline_classes import few_step_class
from lcm_toolkit.families.sd import StableDiffusion
from lcm_toolkit.families.sdxl import StableDiffusionXL
from lcm_toolkit.pipelines.few_step import PipelineMixin
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY, follows_path, is_turbo
from lcm_toolkit.runtime.graphs import room_for_regions
from lcm_toolkit.runtime.rewrites.engine import Engine, load_tiny


def optimize(
    pipe: Any,
    *,
    compile: bool = True,
    attention: str = "auto",
    tiny_decoder: bool | str | Path = False,
) -> Any:
    """Return a faster pipeline that shares `pipe`'s models and takes the same arguments.

    The first call compiles Triton kernels on a GPU. On a CPU, a small model goes through
    torch.compile. `compile=False` skips both and needs no compiler. `attention` is auto, sdpa or
    xformers. `tiny_decoder` (True, a Hub id or a folder) decodes with an `AutoencoderTiny`, which
    is far faster and changes fine detail.
    """
    return _with_engine(pipe, Engine(pipe, compile, attention, tiny_decoder))


def for_image_to_image(pipe: Any, tiny_autoencoder: bool | str | Path = False) -> Any:
    """An optimised pipeline for that task, on a student's models and any fast forms of them."""
    engine = (pipe if isinstance(pipe, Optimized) else optimize(pipe))._engine.sibling()
    scheduler = pipe.scheduler
    is_student = isinstance(scheduler, LCMScheduler) or STUDENT_KEY in scheduler.config
    if not (is_student or follows_path(scheduler) or is_turbo(scheduler)):
        raise ToolkitError("This pipeline is not a few-step one; give a student from `load`.")
    family = StableDiffusionXL if engine.is_xl else StableDiffusion
    stock = family.pipeline_class("image-to-image", hasattr(pipe, "controlnet"))
    parts = dict(pipe.config) | pipe.components
    if tiny_autoencoder:
        parts["vae"] = load_tiny(tiny_autoencoder, engine.is_xl, pipe.vae.dtype).to(pipe.vae.device)
    names = {*names for names in stock._get_signature_keys(stock)}
    editor = few_step_class(stock, family.custom_pipeline)(
        **{k: parts[k] for k in names & parts.keys()}
    )
    editor.set_progress_bar_config(disable=True)
    return _with_engine(editor, engine)


def _with_engine(pipe: Any, engine: Engine) -> Any:
    fast = copy.copy(pipe)
    fast.__class__ = _optimized_class(pipe.__class__)
    fast.scheduler = copy.deepcopy(pipe.scheduler)  # a stock `pipe` steps its own without a lock
    fast._engine = engine
    return fast


@cache
def _optimized_class(original: type) -> type:
    if issubclass(original, Optimized):
        return original
    # By attribute, since an export brings its own copy of the mixin.
    mixins = (Optimized,) if hasattr(original, "run_stock") else (Optimized, PipelineMixin)
    attributes = {"plain_class": vars(original).get("plain_class", original)}
    return type(original.__name__, (*mixins, original), attributes)  # `save_pretrained` names it


class Optimized:
    _engine: Engine

    @torch.no_grad()
    def run_stock(self, call: Callable, arguments: dict[str, Any]) -> Any:
        with room_for_regions():
            return self._engine.run(self, call, arguments)
