"""Reading weights one tensor at a time, so that loading needs little more memory than they do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lcm_toolkit.errors import ToolkitError, first_line


def open_safetensors(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise ToolkitError(
            f"{file} is not a whole safetensors file: {first_line(error)}."
        ) from error


def read_tensors(
    files: Sequence[Path], dtype: torch.dtype, prefixes: tuple[str, ...] = ("",)
) -> dict[str, Tensor]:
    tensors = {}
    for file in files:
        # A mapped file would stay in memory beside the converted weights.
        with safe_open(file, "pt", backend="pread") as stored:
            names = [name for name in stored.offset_keys() if name.startswith(prefixes)]
            # All at once: allocating between the reads would leave the heap full of holes.
            for name, entry in ((name, stored.get_slice(name)) for name in names):
                if "F" in entry.get_dtype():
                    tensors[name] = torch.empty(entry.get_shape(), dtype=dtype)
            for name in names:
                x = stored.get_tensor(name)
                tensors[name] = tensors[name].copy_(x) if x.is_floating_point() else x
    return tensors


def read_model(
    model_class: Any, config: dict[str, Any], files: Sequence[Path], dtype: torch.dtype
) -> tuple[Any, list[str]]:
    """A model and the weights that it lacks. Given files, `from_pretrained` holds them whole."""
    tensors = read_tensors(files, dtype)
    if not issubclass(model_class, ModelMixin):
        model, found = model_class.from_pretrained(
            None,
            config=model_class.config_class.from_dict(config),
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
        )
        return model, list(found["missing_keys"])
    with init_empty_weights():
        model = model_class.from_config(config)
    tensors = model._fix_state_dict_keys_on_load(tensors)
    missing = model.load_state_dict(tensors, strict=False, assign=True).missing_keys
    return (model if missing else torch.nn.Module.to(model, dtype)), missing


def is_whole_safetensors(file: Path) -> bool:
    """Not if it is missing or cut short, as a power cut or a bad copy can leave it."""
    try:
        with safe_open(file, "pt", backend="pread"):
            return True
    except OSError, SafetensorError:
        return False
