"""What the training loop and a method know of each other."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from lcm_toolkit.diffusion.randomness import Randomness
from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.models.families import Condition
from lcm_toolkit.models.networks import Networks


class Loss(NamedTuple):
    per_sample: Tensor
    # Intermediate results in the order computed. The first non-finite one names a failure.
    stages: dict[str, Tensor]


class Method(ABC):
    """A method turns a batch into a loss. Devices, logging and checkpoints are not its concern."""

    def __init__(self, settings: Any, networks: Networks) -> None:
        self.settings, self.networks = settings, networks

    @classmethod
    @abstractmethod
    def check(cls, settings: Any, schedule: NoiseSchedule) -> None:
        """Refuse impossible settings, before any weights are loaded."""

    @abstractmethod
    def loss(self, clean: Tensor, condition: Condition, random: Randomness) -> Loss: ...
