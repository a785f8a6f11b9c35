"""Random numbers that depend on a sample's number alone, never on batch layout or device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

type Recipe = Callable[[np.random.Generator], Any]


class Stream(IntEnum):
    """Independent uses of one seed. The values are part of every stored run: never renumber."""

    TRAINING = 0
    ORDER = 1
    GENERATION = 2
    VALIDATION = 3
    EVALUATION = 4


def permutation(size: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, Stream.ORDER, epoch]).permutation(size).tolist()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to the device without making the host wait for it."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For initialising layers on the CPU, without disturbing the caller's generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class RandomStream(ABC):
    """Every call returns (batch, ...), with one row per sample."""

    # The recipes that it has followed, if it keeps them.
    history: list[Recipe]

    @abstractmethod
    def sample(self, recipe: Recipe) -> Tensor: ...

    def normal(self, shape: Sequence[int]) -> Tensor:
        size = tuple(shape)
        return self.sample(lambda generator: generator.standard_normal(size, np.float32))

    def uniform(self, low: float, high: float, count: int | None = None) -> Tensor:
        return self.sample(lambda generator: np.float32(generator.uniform(low, high, count)))

    def integers(self, count: int) -> Tensor:
        return self.sample(lambda generator: generator.integers(count))


class SeededStream(RandomStream):
    """One generator per sample."""

    def __init__(
        self, seed: int, stream: Stream, samples: Iterable[int], device: torch.device
    ) -> None:
        self.generators = [np.random.default_rng([seed, stream, sample]) for sample in samples]
        self.device = device
        self.history: list[Recipe] = []

    def sample(self, recipe: Recipe) -> Tensor:
        self.history.append(recipe)
        rows = np.stack([recipe(generator) for generator in self.generators])
        return send(torch.from_numpy(rows), self.device)


class RecordedStream(RandomStream):
    """Hands out tensors that were sampled beforehand, in order."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = iter(tensors)

    def sample(self, recipe: Recipe) -> Tensor:
        return next(self._tensors)
