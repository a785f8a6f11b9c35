"""What FLUX and Qwen-Image share: latents whose 2x2 patches are folded into channels.

Each position is then one token, and the teacher's shift grows with their number.
"""

from typing import Any

import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor

from lcm_toolkit.families.base import Family
from lcm_toolkit.pipelines.scheduling_few_step import even_steps


class PackedFamily(Family):
    latent_patch, patch_size = 2, 1
    usual_text_length = 512

    @property
    def native_resolution(self) -> int:
        return 64 * self.downscale

    def latent_statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        centre, scale = (
            x.expand(self.latent_channels // 4) for x in super().latent_statistics(vae)
        )
        return centre.repeat_interleave(4), scale.repeat_interleave(4)

    def log_shift(self, tokens: int, steps: int) -> float:
        config = self.schedule.scheduler.config
        lengths = config.base_image_seq_len, config.max_image_seq_len
        return calculate_shift(tokens, *lengths, config.base_shift, config.max_shift)

    def teacher_times(self, steps: int, resolution: int) -> Tensor:
        if steps == 1:  # stretching it to end at a given time would divide by zero
            return torch.ones(1, dtype=torch.float64)
        scheduler, tokens = self.schedule.scheduler, (resolution // self.downscale) ** 2
        scheduler.set_timesteps(**even_steps(scheduler, steps), mu=self.log_shift(tokens, steps))
        return scheduler.sigmas[:-1].double()


def positions(x: Tensor) -> Tensor:
    """Each token's row and column."""
    return torch.cartesian_prod(*(torch.arange(side, device=x.device) for side in x.shape[2:]))
