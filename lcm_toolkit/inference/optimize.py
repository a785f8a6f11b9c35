"""`lcm_toolkit.optimize`: the same images in less time."""

import copy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lcm_toolkit.pipelines.few_step import PipelineMixin
from lcm_toolkit.runtime.graphs import room_for_regions
from lcm_toolkit.runtime.rewrites.engine import Engine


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
    engine = Engine(pipe, compile, attention, tiny_decoder)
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
