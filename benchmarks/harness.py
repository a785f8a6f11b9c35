"""Running each contender in a process of its own, so that peak memory and warm-up are its own."""

import multiprocessing
import platform
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
lazy import resource

import torch
from torch.utils.flop_counter import FlopCounterMode

from lcm_toolkit.runtime.precision import default_device, device_name, synchronize

DEVICE = default_device()


def isolated(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gibibytes() -> float:
    """The GPU's peak allocation, or the process's peak resident memory."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return peak_host_bytes() / 2**30


def peak_host_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def best_rate(dtype: torch.dtype) -> float:
    """FLOP/s of a large matrix product or convolution, whichever the device does faster."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    random = partial(torch.randn, device=DEVICE, dtype=dtype)
    matrix = random(size, size)
    images, kernel = (
        random(shape).contiguous(memory_format=torch.channels_last)
        for shape in ((size // 512, 256, 64, 64), (256, 256, 3, 3))
    )
    rates = []
    for work in [lambda: matrix @ matrix, lambda: torch.conv2d(images, kernel, padding=1)] * 5:
        with FlopCounterMode(display=False) as counter:
            work()
        synchronize(DEVICE)
        started = time.perf_counter()
        work()
        synchronize(DEVICE)
        rates.append(counter.get_total_flops() / (time.perf_counter() - started))
    return max(rates)


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}; {device_name(DEVICE)}, {platform.machine()}, torch {torch.__version__}\n")
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print(f"| {' | '.join(row)} |", flush=True)
