"""Which device and number format to compute in."""

from contextlib import AbstractContextManager

import psutil
import torch

from lcm_toolkit.console import plural
from lcm_toolkit.errors import ToolkitError

DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def training_precision(
    requested: str | None, device: torch.device, small: bool, fine: bool = False
) -> str:
    """Default to bf16 where it is fast, unless the loss needs `fine`r differences than it holds.

    On a CPU, a `small` model's faster products do not repay the casts.
    """
    if requested == "bf16" and not has_bf16(device):
        raise ToolkitError("This GPU has no bf16; use --mixed-precision fp16.")
    if requested:
        return requested
    if device.type == "cuda":
        return "bf16" if has_bf16(device) and not fine else "fp16"
    is_fast = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return "bf16" if is_fast and not small and not fine else "no"


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Without its cache of cast weights, which a CUDA graph cannot hold."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        allowed = torch.cuda.get_per_process_memory_fraction(device.index)
        return int(allowed * torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return plural(torch.get_num_threads(), "CPU thread")
