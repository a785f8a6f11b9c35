"""Batches from the cache. Sample number n of a run is always the same image."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from torch import Tensor

from lcm_toolkit.data.encoding import MEAN, STD, Encoder, Sample
from lcm_toolkit.diffusion.randomness import SeededStream, permutation, send
from lcm_toolkit.families import Condition

type Numbers = tuple[int, ...]


class Batches:
    def __init__(
        self,
        samples: Sequence[Sample],
        encoder: Encoder,
        seed: int,
        batch_size: int,
        class_run: int = 0,
    ) -> None:
        """With `class_run`, that many samples in a row are of one class."""
        self.samples, self.cache, self.seed = samples, encoder.cache, seed
        self.batch_size, self.device, self._collate = (
            batch_size,
            encoder.device,
            encoder.family.collate,
        )
        self._epoch = lru_cache(4)(self._by_class if class_run else self._order)
        self.class_run = class_run
        self._epoch_length = len(self._epoch(0))
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[Numbers, Future] = {}

    def _order(self, epoch: int) -> list[Sample]:
        """Shuffle, then gather each shape into runs of a batch, so that few batches are mixed."""
        seen: Counter = Counter()
        runs = defaultdict(list)
        for index in permutation(len(self.samples), self.seed, epoch + 1):  # 0 chose the examples
            sample = self.samples[index]
            runs[sample.shape, seen[sample.shape] // self.batch_size].append(sample)
            seen[sample.shape] += 1
        full_first = sorted(runs.values(), key=lambda run: len(run) < self.batch_size)
        return [sample for run in full_first for sample in run]

    def _by_class(self, epoch: int) -> list[Sample]:
        """A class's last run is filled up from its first, so that no run holds two classes."""
        classes, size = defaultdict(list), self.class_run
        for sample in self._order(epoch):
            classes[sample.text].append(sample)
        runs = [
            [alike[(start + offset) % len(alike)] for offset in range(size)]
            for alike in classes.values()
            for start in range(0, len(alike), size)
        ]
        order = permutation(len(runs), self.seed, epoch + 1)
        return [sample for index in order for sample in runs[index]]

    def _sample(self, number: int) -> Sample:
        epoch, position = divmod(number, self._epoch_length)
        return self._epoch(epoch)[position]

    def micro_batches(self, numbers: Sequence[int], size: int) -> list[Numbers]:
        """Split samples into groups of one shape and at most `size`."""
        shapes = defaultdict(list)
        for number in numbers:
            shapes[self._sample(number).shape].append(number)
        return [
            tuple(alike[i : i + size])
            for alike in shapes.values()
            for i in range(0, len(alike), size)
        ]

    def prefetch(self, numbers: Numbers) -> None:
        self._ahead = {numbers: self._reader.submit(self._read, numbers)}

    def get(self, numbers: Numbers, random: SeededStream) -> tuple[Tensor, Condition]:
        """Clean latents, sampled afresh from the VAE's posterior, and their conditions."""
        ahead = self._ahead.pop(numbers, None)
        stored = ahead.result() if ahead else self._read(numbers)
        condition = {name: send(value, self.device) for name, value in stored.items()}
        mean, std = condition.pop(MEAN), condition.pop(STD)
        return mean + std * random.normal(mean.shape[1:]), condition

    def _read(self, numbers: Numbers) -> dict[str, Tensor]:
        samples = map(self._sample, numbers)
        return self._collate(
            [self.cache[s.latent] | (self.cache[s.text] if s.text else {}) for s in samples]
        )
