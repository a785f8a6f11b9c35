"""What ADD and DMD2 share: a student of four timesteps, and a critic that learns beside it."""

from typing import Any

from torch import Tensor, nn

from lcm_toolkit.diffusion.samplers import SAMPLING_STEPS, lcm_scheduler
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method
from lcm_toolkit.models.families import Family
from lcm_toolkit.models.networks import Networks, Weights, student_schedule, trainable_weights


class Adversarial(Method):
    head: nn.Module

    def __init__(self, settings: Any, networks: Networks) -> None:
        super().__init__(settings, networks)
        self.device = networks.student.device
        scheduler = lcm_scheduler(networks.schedule, networks.grid_spacing)
        scheduler.set_timesteps(SAMPLING_STEPS)
        self.visited: list[int] = scheduler.timesteps.tolist()

    @classmethod
    def check(cls, settings: Any, family: Family) -> None:
        length = len(student_schedule(family, settings.lora_rank > 0))
        if settings.timesteps == "paper" and length % SAMPLING_STEPS:
            raise ToolkitError(
                f"--timesteps paper cannot quarter this teacher's {length} timesteps."
            )

    @property
    def players(self) -> dict[str, Weights]:
        head = {f"head.{name}": weight for name, weight in trainable_weights(self.head).items()}
        return super().players | {"critic": self.networks.critic_weights | head}

    def stored(self) -> dict[str, dict[str, Any]]:
        return super().stored() | {"critic_buffers": dict(self.head.named_buffers())}

    def guidance_for(self, batch: Tensor) -> Tensor | None:
        return self.networks.teacher.scales(self.settings.usual_guidance, batch)
