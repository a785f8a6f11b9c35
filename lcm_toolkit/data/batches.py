"""Batches from the cache. Sample number n of a run is always the same picture."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

from lcm_toolkit.data.cache import Cache
from lcm_toolkit.data.encoding import Sample, stack
from lcm_toolkit.diffusion.randomness import Randomness, permutation, send
from lcm_toolkit.models.families import Condition


class Batches:
    def __init__(
        self, samples: Sequence[Sample], cache: Cache, seed: int, device: torch.device
    ) -> None:
        self.samples, self.cache, self.device = samples, cache, device
        # Epoch 0's order chose which examples to encode.
        self._order = lru_cache(2)(lambda epoch: permutation(len(samples), seed, epoch + 1))
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[range, Future] = {}

    def prefetch(self, numbers: range) -> None:
        self._ahead = {numbers: self._reader.submit(self._read, numbers)}

    def get(self, numbers: range, random: Randomness) -> tuple[Tensor, Condition]:
        """Clean latents, drawn afresh from the VAE's posterior, and their conditions."""
        ahead = self._ahead.pop(numbers, None)
        stored = ahead.result() if ahead else self._read(numbers)
        condition = {name: send(value, self.device) for name, value in stored.items()}
        mean, spread = condition.pop("mean"), condition.pop("spread")
        return mean + spread * random.normal(mean.shape[1:]), condition

    def _read(self, numbers: range) -> dict[str, Tensor]:
        rows = []
        for number in numbers:
            epoch, position = divmod(number, len(self.samples))
            sample = self.samples[self._order(epoch)[position]]
            rows.append(
                self.cache[sample.latent] | (self.cache[sample.text] if sample.text else {})
            )
        return stack(rows)
