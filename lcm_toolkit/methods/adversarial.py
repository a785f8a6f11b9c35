"""What ADD and DMD2 share: a student of four timesteps, and a critic that learns beside it."""

from typing import Annotated, Any, Literal

from pydantic import Field
lazy from torch import nn

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method
from lcm_toolkit.methods.defaults import BySize
from lcm_toolkit.settings import BY_MODEL, NonNegative, Positive, TrainSettings
lazy from lcm_toolkit.diffusion.schedule import NoiseSchedule
lazy from lcm_toolkit.families import Family
lazy from lcm_toolkit.models.networks import Weights, trainable_weights

ONE_STEP_SHARE = BySize(0.5, 0.5, 0.25)


class AdversarialSettings(TrainSettings):
    timesteps: Literal["lcm", "paper"] = "lcm"
    """The student's four: those that LCMScheduler visits, or the paper's 999, 749, 499 and 249."""
    one_step_share: Annotated[float, Field(gt=0, le=1)] = BY_MODEL
    """Share of training that starts from pure noise. The other three timesteps split the rest."""
    critic_learning_rate: Positive = BY_MODEL
    """Peak learning rate of the discriminator or critic."""
    adversarial_weight: NonNegative = BY_MODEL
    """Weight of the student's adversarial loss."""


class Adversarial(Method):
    can_collapse = True
    # The discriminator, once `prepare` has built one.
    head: nn.Module | None = None

    def __init__(self, settings: Any, family: Family) -> None:
        super().__init__(settings, family)
        self.grid = self.spec.schedule.grid(self.sampling_steps)

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        super().check_settings(settings)
        if settings.ema_decay:
            raise ToolkitError(f"{cls.name} has no target network; leave out --ema-decay.")
        if settings.guidance and len(set(settings.guidance)) > 1:
            raise ToolkitError(f"{cls.name} distils one --guidance, not a range.")

    def student_schedule(self, quartered: bool = False) -> NoiseSchedule:
        return super().student_schedule(self.settings.timesteps == "paper")

    @property
    def players(self) -> dict[str, Weights]:
        if self.head is None:
            return super().players
        head = {f"head.{name}": weight for name, weight in trainable_weights(self.head).items()}
        return super().players | {"critic": self.networks.critic_weights | head}

    def stored(self) -> dict[str, dict[str, Any]]:
        buffers = dict(self.head.named_buffers()) if self.head else {}
        return super().stored() | {"critic_buffers": buffers}

    def peak_learning_rate(self, player: str) -> float:
        settings = self.settings
        return settings.learning_rate if player == "student" else settings.critic_learning_rate
