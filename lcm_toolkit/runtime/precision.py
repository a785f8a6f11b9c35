"""Which device and number format to compute in."""

import platform
import re
import sys
from contextlib import AbstractContextManager
from functools import cache

import psutil
import torch
from torch import Tensor

from lcm_toolkit.console import plural
from lcm_toolkit.errors import ToolkitError

DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


# AMD GPUs with bf16 instructions: CDNA, and RDNA 3 or later. torch says that all have them.
AMD_BF16 = re.compile(r"gfx(908|90a|9[4-9].|1[1-9]..)\b")


def default_device() -> torch.device:
    """For training and inference alike. Flow maps need fp64, which a Mac's GPU lacks."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    properties = torch.cuda.get_device_properties(device)
    return (
        bool(AMD_BF16.match(properties.gcnArchName)) if torch.version.hip else properties.major >= 8
    )


def cpu_has_fast_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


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
    return "bf16" if cpu_has_fast_bf16() and not small and not fine else "no"


def stochastically_rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 weights to bf16 up or down in proportion, the same way every time.

    Rounded to the nearest, a LoRA's update of under half a step would vanish from every weight.
    `values` are used up.
    """
    if dtype != torch.bfloat16:
        return values.to(dtype)
    bits, dither = values.flatten().view(torch.int32), _dither(values.device)
    for part in bits.split(len(dither)):
        part.add_(dither[: len(part)]).bitwise_and_(-(2**16))
    return bits.view(torch.float32).to(dtype).view(values.shape)


@cache
def _dither(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**16, (1_000_003,), generator=generator, dtype=torch.int32).to(device)


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Without its cache of cast weights, which a CUDA graph cannot hold."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def forbid_spilling(device: torch.device) -> None:
    """Make a full GPU raise. Under Windows and WSL its driver would go on in RAM, far slower."""
    is_windows = sys.platform == "win32" or "microsoft" in platform.release().lower()
    if device.type == "cuda" and is_windows:
        free, total = torch.cuda.mem_get_info(device)
        fraction = (free + torch.cuda.memory_reserved(device)) / total
        allowed = torch.cuda.get_per_process_memory_fraction(device.index)
        torch.cuda.set_per_process_memory_fraction(min(fraction, allowed), device.index)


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
