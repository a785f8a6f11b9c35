"""Reading weights one tensor at a time, so that loading needs little more memory than they do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor


def read_tensors(
    files: Sequence[Path], dtype: torch.dtype, prefixes: tuple[str, ...] = ("",)
) -> dict[str, Tensor]:
    tensors = {}
    for file in files:
        # A mapped file would stay in memory beside the converted weights.
        with safe_open(file, "pt", backend="pread") as stored:
            for name in stored.offset_keys():
                if name.startswith(prefixes):
                    x = stored.get_tensor(name)
                    tensors[name] = x.to(dtype if x.is_floating_point() else x.dtype, copy=True)
    return tensors


def read_model(
    model_class: Any, config: dict[str, Any], files: Sequence[Path], dtype: torch.dtype
) -> tuple[Any, list[str]]:
    """A diffusers model and the weights that it lacks. `from_pretrained` reads a file whole."""
    with init_empty_weights():
        model = model_class.from_config(config)
    tensors = model._fix_state_dict_keys_on_load(read_tensors(files, dtype))
    missing = model.load_state_dict(tensors, strict=False, assign=True).missing_keys
    return (model if missing else torch.nn.Module.to(model, dtype)), missing
