"""What the training loop and a method know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.models.networks import Networks, Weights


class Turn(NamedTuple):
    """One batch of a step, and who learns from it."""

    players: tuple[str, ...] = ("student",)
    # Turns that are equal must run the same operations and draws: one CUDA graph replays them.
    variant: int = 0
    # How many of a pass's rows `Method.singles_out`. The stepper counts them and puts them first.
    singled_out: int = 0


class Loss(NamedTuple):
    # Each player's loss, per sample. It must give no gradient to the other player's weights.
    players: dict[str, Tensor]
    # Intermediate results in the order computed. The first non-finite one names a failure.
    stages: dict[str, Tensor]
    # Values to log, per sample.
    figures: Mapping[str, Tensor] = {}


class Method(ABC):
    """A method turns a batch into a loss. Devices, logging and checkpoints are not its concern."""

    def __init__(self, settings: Any, networks: Networks) -> None:
        self.settings, self.networks = settings, networks
        # The stepper keeps these current. A CUDA graph sees them change only through its draws.
        self.step, self.total_steps = 0, 1

    @property
    def players(self) -> dict[str, Weights]:
        return {"student": self.networks.trainable}

    @classmethod
    @abstractmethod
    def check(cls, settings: Any, family: Family) -> None:
        """Refuse impossible settings, before any weights are loaded."""

    def prepare(self, embed: Callable[[str], Condition]) -> None:
        """Load what else the method needs. `embed` gives the text of a guidance branch."""
        self.networks.teacher.unconditional = embed(self.settings.negative_prompt)

    def stored(self) -> dict[str, dict[str, Any]]:
        """The tensors that a checkpoint must hold besides the optimisers', by file."""
        return self.players | {"target": self.networks.averaged}

    def checkpoint_gradients(self) -> None:
        for denoiser in filter(None, (self.networks.student, self.networks.critic)):
            denoiser.checkpoint_gradients()

    def turns(self, step: int) -> list[Turn]:
        """At most the settings' `batches_per_step`."""
        return [Turn()]

    def singles_out(self, number: int) -> bool:
        """Whether the run's sample of this number gets a costlier treatment than the others."""
        return False

    def rate_share(self, player: str) -> float:
        """The share of its peak learning rate for this step."""
        return self.settings.rate_share(self.step, self.total_steps)

    @abstractmethod
    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss: ...

    def after_step(self) -> None:
        self.networks.update_target()
