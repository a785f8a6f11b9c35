"""What the training loop and a method know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.models.networks import EXPORTED, Networks, Weights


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


class Extras(NamedTuple):
    """What a method keeps in memory besides its U-Nets."""

    trained_parameters: int = 0
    activations_per_sample: int = 0
    fixed_bytes: int = 0


def comes_up(number: int, share: float) -> bool:
    """True for an evenly spread `share` of the whole numbers."""
    return int((number + 1) * share) > int(number * share)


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

    @classmethod
    def extras(cls, settings: Any, family: Family, dtype: torch.dtype) -> Extras:
        return Extras()

    @classmethod
    def inputs(cls, settings: Any) -> dict[str, list[str]]:
        """By setting, the digests of any other models that it reads."""
        return {}

    def prepare(self, embed: Callable[[str], Condition]) -> None:
        """Load what else the method needs. `embed` gives the text of a guidance branch."""
        self.networks.teacher.unconditional = embed(self.settings.negative_prompt)

    def stored(self) -> dict[str, dict[str, Any]]:
        """The tensors that a checkpoint must hold besides the optimisers', by file."""
        averages = self.networks.averages.items()
        return self.players | {role: average.weights for role, average in averages}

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

    def target_decay(self) -> float:
        return self.settings.ema_decay

    def after_step(self) -> None:
        # A young export average is shorter, so that it holds nothing of the random start.
        exported = min(self.settings.exported_average, self.step / (self.step + 10))
        decays = {"target": self.target_decay(), EXPORTED: exported}
        for role, average in self.networks.averages.items():
            average.update(self.networks.trainable, decays[role])
