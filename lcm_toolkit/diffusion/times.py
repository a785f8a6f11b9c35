"""Time samplers. Each turns uniform numbers into times, so that a CUDA graph can hold it."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.pipelines.scheduling_flow_map import NoisePath

KARRAS_POWER = 7
TINY = 1e-12


def noise_ratio(path: NoisePath, t: Tensor) -> Tensor:
    alpha, sigma = path.coefficients(t)
    return sigma / alpha


def time_of_ratio(path: NoisePath, ratio: Tensor) -> Tensor:
    return path.time_of(torch.ones_like(ratio), ratio)


class TimeRange:
    """The times that a network is trained on, from `first`, the least noisy, to `last`."""

    def __init__(self, schedule: NoiseSchedule) -> None:
        self.path, ends = schedule.path, schedule.levels[[0, -1]]
        self.first, self.last = ends.tolist()
        self.positions: list[float] = self.path.position(ends).tolist()
        self.ratios: list[float] = noise_ratio(self.path, ends).abs().clamp(TINY, 1 / TINY).tolist()

    def log_normal(self, uniform: Tensor, mean: float, std: float) -> Tensor:
        """Of noise over signal, within the range. On the linear path this is logit-normal."""
        low, high = (NormalDist(mean, std).cdf(math.log(ratio)) for ratio in self.ratios)
        normal = torch.special.ndtri((low + uniform * (high - low)).clamp(TINY, 1 - TINY))
        t = time_of_ratio(self.path, (mean + std * normal).exp())
        return t.clamp(self.first, self.last)

    def karras_time(self, level: Tensor) -> Tensor:
        """Even levels from 0 to 1 give EDM's grid (arXiv 2206.00364), dense near the data."""
        low, high = (ratio ** (1 / KARRAS_POWER) for ratio in self.ratios)
        return time_of_ratio(self.path, (low + level * (high - low)) ** KARRAS_POWER)

    def karras_level(self, t: Tensor) -> Tensor:
        low, high = (ratio ** (1 / KARRAS_POWER) for ratio in self.ratios)
        return (noise_ratio(self.path, t) ** (1 / KARRAS_POWER) - low) / (high - low)


def grid_size(curriculum: str, sizes: list[int], progress: float) -> int:
    """The points of a grid that grows from the first of `sizes` to the last."""
    first, last = sizes[0], sizes[-1]
    if curriculum == "doubling":
        stages = math.ceil(math.log2((last - 1) / (first - 1))) + 1
        return min((first - 1) * 2 ** int(progress * stages) + 1, last)
    return math.ceil(math.sqrt(progress * (last**2 - first**2) + first**2))


def end_at_data_probability(progress: float, length: float) -> float:
    """ESC's gradual end time: 1 at first, and 0 after `length` of the run."""
    return 2 / math.pi * math.acos(min(1.0, progress / length))
