"""What the training loop and a method know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.models.families import Condition
from lcm_toolkit.models.networks import Networks, Weights


class Turn(NamedTuple):
    """One batch of a step, and who learns from it."""

    players: tuple[str, ...] = ("student",)
    # Turns that are equal must run the same operations and draws: one CUDA graph replays them.
    variant: int = 0


class Loss(NamedTuple):
    # Each player's loss, per sample. It must give no gradient to the other player's weights.
    players: dict[str, Tensor]
    # Intermediate results in the order computed. The first non-finite one names a failure.
    stages: dict[str, Tensor]
    # Values to log, per sample.
    figures: Mapping[str, Tensor] = {}


class Method(ABC):
    """A method turns a batch into a loss. Devices, logging and checkpoints are not its concern."""

    has_critic_denoiser: ClassVar[bool] = False

    def __init__(self, settings: Any, networks: Networks) -> None:
        self.settings, self.networks = settings, networks

    @property
    def players(self) -> dict[str, Weights]:
        return {"student": self.networks.trainable}

    @classmethod
    @abstractmethod
    def check(cls, settings: Any, schedule: NoiseSchedule) -> None:
        """Refuse impossible settings, before any weights are loaded."""

    def turns(self, step: int) -> list[Turn]:
        """Every step has equally many."""
        return [Turn()]

    @abstractmethod
    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss: ...

    def after_step(self) -> None:
        self.networks.update_target()
