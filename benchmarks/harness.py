"""Running each contender in a process of its own, so that peak memory and warm-up are its own."""

import multiprocessing
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from lcm_toolkit.runtime.precision import default_device, device_name

DEVICE = default_device()


def isolated(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gibibytes() -> float:
    """The GPU's peak allocation, or the process's peak resident memory."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}; {device_name(DEVICE)}, {platform.machine()}, torch {torch.__version__}\n")
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print(f"| {' | '.join(row)} |", flush=True)
