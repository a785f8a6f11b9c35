"""How far a score can be trusted: a jackknife over blocks of samples.

All rows leave out the same prompts and seeds together, so a difference between two is paired. The
bootstrap would not do: repeated samples bias every distance between sets.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
lazy from scipy.special import stdtrit

BLOCKS = 20
# Blocks of this many samples are scored by themselves, which costs far less than leaving them out.
LARGE_BLOCK = 250
# A verdict picks among several comparisons, so it asks for more than an interval does.
INTERVAL_CONFIDENCE, VERDICT_CONFIDENCE = 0.95, 0.99


class Score(NamedTuple):
    value: float
    # One for each block. The standard error of their mean is that of the value.
    pseudovalues: Sequence[float] = ()

    def margin(self, confidence: float = INTERVAL_CONFIDENCE) -> float:
        if (count := len(self.pseudovalues)) < 2:
            return math.inf
        error = statistics.stdev(self.pseudovalues) / count**0.5
        return float(stdtrit(count - 1, (1 + confidence) / 2)) * error

    def is_below(self, other: Score) -> bool:
        """Whether by more than chance would explain. Both must come from the same blocks."""
        pairs = zip(self.pseudovalues, other.pseudovalues, strict=True)
        gap = Score(other.value - self.value, [b - a for a, b in pairs])
        # Two copies of one model differ by rounding alone, and do so in every block.
        return gap.value > max(gap.margin(VERDICT_CONFIDENCE), 1e-3 * abs(other.value))


def blocks_of(count: int, period: int) -> Tensor:
    """Each sample's block, where prompts repeat every `period` samples.

    A block is some prompts or, if there are too few, some rounds of them all.
    """
    numbers = torch.arange(count)
    by_prompt = period >= min(BLOCKS, count / period)
    return (numbers % period if by_prompt else numbers // period) % BLOCKS


def jackknife(scores: Callable[[Tensor], dict[str, float]], blocks: Tensor) -> dict[str, Score]:
    """`scores` is given a mask of the samples to use."""
    whole, masks = scores(blocks >= 0), [blocks == block for block in blocks.unique()]
    count = len(masks)
    if len(blocks) >= BLOCKS * LARGE_BLOCK:
        parts = list(map(scores, masks))
    else:
        parts = [
            {name: count * whole[name] - (count - 1) * x for name, x in scores(~mask).items()}
            for mask in masks
        ]
    return {name: Score(x, [part[name] for part in parts]) for name, x in whole.items()}
