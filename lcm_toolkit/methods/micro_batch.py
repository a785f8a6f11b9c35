"""What a method's loss takes and gives."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from lcm_toolkit.diffusion.randomness import RandomStream
from lcm_toolkit.families import Condition


class Turn(NamedTuple):
    """One batch of a step, and who learns from it."""

    players: tuple[str, ...] = ("student",)
    # Turns that are equal must run the same operations: one CUDA graph replays them.
    variant: int = 0
    # How many rows of a micro-batch `Method.singles_out`. The stepper puts them first.
    singled_out: int = 0


class MicroBatch(NamedTuple):
    """All that a loss may depend on, besides weights and settings."""

    # Latents: (batch, channels, height, width).
    clean: Tensor
    condition: Condition
    random: RandomStream
    turn: Turn = Turn()
    # `Method.annealed`, as scalar fp64 tensors.
    annealed: Mapping[str, Tensor] = {}


class Loss(NamedTuple):
    # Each player's loss, (batch,). It must give no gradient to another player's weights.
    players: dict[str, Tensor]
    # Intermediate results in the order computed. The first non-finite one names a failure.
    stages: dict[str, Tensor]
    # Values to log, (batch,).
    metrics: Mapping[str, Tensor] = {}


class Inputs(NamedTuple):
    """A denoiser's arguments after x and t."""

    condition: Condition
    dropout_keys: Tensor | None = None

    def first(self, count: int) -> Inputs:
        keys = None if self.dropout_keys is None else self.dropout_keys[:count]
        return Inputs({name: value[:count] for name, value in self.condition.items()}, keys)
