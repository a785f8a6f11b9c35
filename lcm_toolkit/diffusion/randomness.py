"""Random numbers that depend on a sample's number alone, never on batch layout or device."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor


class Stream(IntEnum):
    """Independent uses of one seed. The values are part of every stored run: never renumber."""

    TRAINING = 0
    ORDER = 1
    DRAWING = 2
    VALIDATION = 3
    EVALUATION = 4


def permutation(size: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, Stream.ORDER, epoch]).permutation(size).tolist()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to the device without making the host wait for it."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Randomness:
    """One generator per sample of a batch. Every draw returns one row per sample."""

    def __init__(
        self, seed: int, stream: Stream, samples: Iterable[int], device: torch.device
    ) -> None:
        self.generators = [np.random.default_rng([seed, stream, sample]) for sample in samples]
        self.device = device

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self._stack([g.standard_normal(tuple(shape), np.float32) for g in self.generators])

    def uniform(self, low: float, high: float) -> Tensor:
        return self._stack([np.float32(g.uniform(low, high)) for g in self.generators])

    def integers(self, count: int) -> Tensor:
        return self._stack([g.integers(count) for g in self.generators])

    def _stack(self, rows: list) -> Tensor:
        return send(torch.from_numpy(np.stack(rows)), self.device)
