"""The discrete noise schedule of a diffusion model: z = alpha * clean + sigma * noise."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from diffusers import LCMScheduler
from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.pipelines.scheduling_flow_map import split_output

PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
    "prediction_type",
    "clip_sample",
    "clip_sample_range",
)


class Estimate(NamedTuple):
    """A network's split of a noisy sample into its two parts."""

    clean: Tensor
    noise: Tensor


def per_sample(values: Tensor) -> Tensor:
    """Shape one number per sample to broadcast over images."""
    return values.reshape(-1, 1, 1, 1)


@dataclass(frozen=True)
class NoiseSchedule:
    """Timestep 0 is nearly clean data. All timesteps are integer tensors, one per sample."""

    config: dict[str, Any]
    alphas: Tensor
    sigmas: Tensor

    @classmethod
    def from_config(cls, scheduler_config: Mapping[str, Any]) -> Self:
        """Read a diffusers scheduler config whose defaults have been filled in."""
        config = {key: scheduler_config[key] for key in SCHEDULE_KEYS if key in scheduler_config}
        try:
            scheduler = LCMScheduler(**config)
        except NotImplementedError as error:
            raise ToolkitError(
                f"The noise schedule {config['beta_schedule']!r} is not supported."
            ) from error
        config = {key: scheduler.config[key] for key in SCHEDULE_KEYS}
        if config["prediction_type"] not in PREDICTION_TYPES:
            raise ToolkitError(f"Prediction type {config['prediction_type']!r} is not supported.")
        signal = scheduler.alphas_cumprod
        if signal[-1] == 0 and config["prediction_type"] == "epsilon":
            raise ToolkitError(
                "The model's scheduler pairs zero terminal SNR with epsilon prediction, which "
                "cannot be sampled; correct its prediction_type."
            )
        return cls(config, signal.sqrt(), (1 - signal).sqrt())

    def __len__(self) -> int:
        return len(self.alphas)

    @property
    def prediction_type(self) -> str:
        return self.config["prediction_type"]

    def to(self, device: torch.device) -> Self:
        return replace(self, alphas=self.alphas.to(device), sigmas=self.sigmas.to(device))

    def truncated(self, length: int) -> Self:
        """Keep the `length` least noisy timesteps, as a config that stock schedulers accept."""
        if length == len(self):
            return self
        betas = LCMScheduler(**self.config).betas[:length].tolist()
        changes = {
            "num_train_timesteps": length,
            "trained_betas": betas,
            "rescale_betas_zero_snr": False,
        }
        return self.from_config(self.config | changes).to(self.alphas.device)

    def coefficients(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        return per_sample(self.alphas[timesteps]), per_sample(self.sigmas[timesteps])

    def mix(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Noise a sample. Given an `Estimate`'s two parts, this is a DDIM step to `timesteps`."""
        alpha, sigma = self.coefficients(timesteps)
        return alpha * clean + sigma * noise

    def estimate(self, output: Tensor, noisy: Tensor, timesteps: Tensor) -> Estimate:
        """Interpret a network's raw output."""
        alpha, sigma = self.coefficients(timesteps)
        return Estimate(*split_output(self.prediction_type, output, noisy, alpha, sigma))

    def angles(self, timesteps: Tensor) -> Tensor:
        """Alpha and sigma are their cosine and sine."""
        alpha, sigma = self.coefficients(timesteps)
        return torch.atan2(sigma, alpha)

    def velocity(self, estimate: Estimate, timesteps: Tensor) -> Tensor:
        """How the mixture of the two parts changes with the angle."""
        alpha, sigma = self.coefficients(timesteps)
        return alpha * estimate.noise - sigma * estimate.clean

    def output(self, estimate: Estimate, timesteps: Tensor) -> Tensor:
        """The raw output that means `estimate`."""
        if self.prediction_type == "v_prediction":
            return self.velocity(estimate, timesteps)
        return estimate.noise if self.prediction_type == "epsilon" else estimate.clean

    def clip(self, estimate: Estimate, noisy: Tensor, timesteps: Tensor) -> Estimate:
        """Hold the clean part to the data's range, for models that are sampled that way."""
        if not self.config["clip_sample"]:
            return estimate
        limit = self.config["clip_sample_range"]
        clean = estimate.clean.clamp(-limit, limit)
        alpha, sigma = self.coefficients(timesteps)
        return Estimate(clean, (noisy - alpha * clean) / sigma)
