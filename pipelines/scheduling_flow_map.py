"""Sampling along a noise path, x = alpha(t) * clean + sigma(t) * noise, where time 0 is data.

A network splits x into its clean and noise parts. Mixing them again at an earlier time is a jump
there. Training uses these same classes. diffusers fetches a custom scheduler as one file, so this
one imports no other.

Images are (batch, channels, height, width), and times are (batch,).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

Pair = tuple[Tensor, Tensor]
QUARTER_TURN = math.pi / 2
JUMP_FEATURES, JUMP_SCALE = 256, 10.0


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Make one number per sample broadcast over the images `like`, in their type."""
    return values.reshape(-1, 1, 1, 1).to(like.dtype).to(like.device)


def split_output(prediction_type: str, output: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Pair:
    """The parts of x = a * clean + b * noise that an output means, where a^2 + b^2 = 1."""
    if prediction_type == "epsilon":
        return (x - b * output) / a, output
    if prediction_type == "v_prediction":
        return a * x - b * output, b * x + a * output
    return output, (x - a * output) / b


@dataclass(frozen=True)
class NoisePath(ABC):
    """A path, and how a network that is trained on it is scaled. `std` is the data's."""

    std: float
    # The second derivatives of alpha and sigma are minus this times alpha and sigma.
    curvature: ClassVar[int] = 0

    @abstractmethod
    def coefficients(self, t: Tensor) -> Pair:
        """Alpha and sigma."""

    @abstractmethod
    def rates(self, t: Tensor) -> Pair:
        """Their derivatives."""

    @abstractmethod
    def time_of(self, alpha: Tensor, sigma: Tensor) -> Tensor:
        """The time at which the coefficients are in this proportion."""

    def coefficients_for(self, x: Tensor, t: Tensor) -> Pair:
        alpha, sigma = self.coefficients(t)
        return per_sample(alpha, x), per_sample(sigma, x)

    def position(self, t: Tensor) -> Tensor:
        """From 0 at data to 1 at pure noise."""
        alpha, sigma = self.coefficients(t)
        return torch.atan2(sigma, alpha * self.std) / QUARTER_TURN

    def time_at(self, position: Tensor) -> Tensor:
        angle = position * QUARTER_TURN
        return self.time_of(angle.cos(), self.std * angle.sin())

    def mix(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        a, b = self.coefficients_for(clean, t)
        return a * clean + b * noise

    def velocity(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """The derivative of `mix` by time."""
        a, b = self.rates(t)
        return per_sample(a, clean) * clean + per_sample(b, clean) * noise

    def network_input(self, x: Tensor, t: Tensor) -> Tensor:
        """EDM's preconditioning (arXiv 2206.00364): inputs and outputs have unit variance."""
        a, b = self.coefficients_for(x, t)
        return x / torch.hypot(a * self.std, b)

    def split(self, output: Tensor, x: Tensor, t: Tensor) -> Pair:
        a, b = self.coefficients_for(x, t)
        size = torch.hypot(a * self.std, b)
        clean, noise = split_output("v_prediction", output, x / size, a * self.std / size, b / size)
        return clean * self.std, noise


class Edm(NoisePath):
    """alpha = 1, sigma = t."""

    def coefficients(self, t: Tensor) -> Pair:
        return torch.ones_like(t), t

    def rates(self, t: Tensor) -> Pair:
        return torch.zeros_like(t), torch.ones_like(t)

    def time_of(self, alpha: Tensor, sigma: Tensor) -> Tensor:
        return sigma / alpha


class Cosine(NoisePath):
    """alpha = cos t, sigma = std * sin t. Diffusion models lie on it, with a std of 1."""

    curvature = 1

    def coefficients(self, t: Tensor) -> Pair:
        return t.cos(), self.std * t.sin()

    def rates(self, t: Tensor) -> Pair:
        return -t.sin(), self.std * t.cos()

    def time_of(self, alpha: Tensor, sigma: Tensor) -> Tensor:
        return torch.atan2(sigma, alpha * self.std)


class Linear(NoisePath):
    """Rectified flow: alpha = 1 - t, sigma = std * t. Its networks give the velocity / std."""

    def coefficients(self, t: Tensor) -> Pair:
        return 1 - t, self.std * t

    def rates(self, t: Tensor) -> Pair:
        return torch.full_like(t, -1), torch.full_like(t, self.std)

    def time_of(self, alpha: Tensor, sigma: Tensor) -> Tensor:
        return sigma / (alpha * self.std + sigma)

    def position(self, t: Tensor) -> Tensor:
        return t

    def time_at(self, position: Tensor) -> Tensor:
        return position

    def network_input(self, x: Tensor, t: Tensor) -> Tensor:
        return x / self.std

    def split(self, output: Tensor, x: Tensor, t: Tensor) -> Pair:
        a, b = self.coefficients_for(x, t)
        return x - b * output, x / self.std + a * output


PATHS: dict[str, type[NoisePath]] = {"edm": Edm, "cosine": Cosine, "linear": Linear}


class Parameterization:
    """How to call a network along `path`, by matching noise to signal on the path of its training.

    `config` names that path: `path`, `spread` and the `time_scale` of the network's time input. For
    a diffusion model it has the `prediction_type`, and the `angles` atan(sigma / alpha) of its
    timesteps, which are its times on the cosine path.
    """

    def __init__(self, path: NoisePath, config: dict[str, Any]) -> None:
        self.path, self.config = path, config
        self.own = PATHS[config.get("path", "cosine")](config.get("spread", 1.0))
        self._angles: dict[torch.device, Tensor] = {}

    def _own_time(self, t: Tensor) -> Tensor:
        return t if self.path == self.own else self.own.time_of(*self.path.coefficients(t))

    def _on_own_path(self, x: Tensor, t: Tensor) -> Pair:
        if self.path == self.own:
            return x, t
        own = self._own_time(t)
        ratio = torch.hypot(*self.own.coefficients(own)) / torch.hypot(*self.path.coefficients(t))
        return x * per_sample(ratio, x), own

    def timestep(self, t: Tensor) -> Tensor:
        """The network's time input. It is fractional: rounding would erase its derivative."""
        t = self._own_time(t)
        if "angles" not in self.config:
            return self.config["time_scale"] * self.own.position(t)
        if t.device not in self._angles:
            self._angles[t.device] = t.new_tensor(self.config["angles"], dtype=torch.float64)
        angles = self._angles[t.device]
        below = (torch.searchsorted(angles, t.detach()) - 1).clamp(0, len(angles) - 2)
        return below + (t - angles[below]) / (angles[below + 1] - angles[below])

    def input(self, x: Tensor, t: Tensor) -> Tensor:
        x, t = self._on_own_path(x, t)
        return x if "angles" in self.config else self.own.network_input(x, t)

    def split(self, output: Tensor, x: Tensor, t: Tensor) -> Pair:
        x, t = self._on_own_path(x, t)
        if kind := self.config.get("prediction_type"):
            return split_output(kind, output, x, *self.own.coefficients_for(x, t))
        return self.own.split(output, x, t)


def jump_features(path: NoisePath, t: Tensor, end: Tensor) -> Tensor:
    """Embed a jump's length as (batch, JUMP_FEATURES). They are zero for a jump of no length."""
    length = JUMP_SCALE * (path.position(t) - path.position(end))
    features = get_timestep_embedding(length, JUMP_FEATURES)
    return features - get_timestep_embedding(torch.zeros_like(length[:1]), JUMP_FEATURES)


class FlowMapScheduler(SchedulerMixin, ConfigMixin):
    """Times run from `last` down to `first`, and only the end of a jump may be 0.

    With `restarts`, each step jumps to data and adds fresh noise; otherwise jumps follow one
    another. A network that `reads_end` takes `jump_features` as its `timestep_cond`. `spread` is
    the data's standard deviation, and `network` the config of a `Parameterization`.
    """

    order = 1
    config: Any

    @register_to_config
    def __init__(
        self,
        *,
        path: str,
        spread: float,
        first: float,
        last: float,
        network: dict[str, Any],
        restarts: bool,
        reads_end: bool,
        clip_range: float | None,
    ) -> None:
        self.path = PATHS[path](spread)
        self.network = Parameterization(self.path, network)
        limits = torch.tensor([first, last], dtype=torch.float64)
        self.positions: list[float] = self.path.position(limits).tolist()
        self.init_noise_sigma = torch.hypot(*self.path.coefficients(limits))[1].item()

    def time_within(self, fraction: Tensor) -> Tensor:
        """From `first` at 0 to `last` at 1."""
        low, high = self.positions
        return self.path.time_at(low + fraction * (high - low))

    def sampling_times(self, steps: int, strength: float = 1.0) -> Tensor:
        """Each step's start. With restarts, two steps are near the papers' best."""
        even = torch.arange(steps, 0, -1, dtype=torch.float64) / steps
        return self.time_within(strength * (even.sqrt() if self.config.restarts else even))

    def set_timesteps(
        self, num_inference_steps: int, device: Any = None, strength: float = 1.0
    ) -> None:
        if not 1 <= num_inference_steps <= 1000:
            raise ValueError(f"num_inference_steps must be 1 to 1000, not {num_inference_steps}.")
        # Times stay on the CPU, since not every device has fp64.
        times = self.sampling_times(num_inference_steps, strength)
        self._times = torch.cat([times, times.new_zeros(1)])
        self.timesteps = self.network.timestep(times).float().to(device)

    def _span(self, timestep: Tensor) -> Pair:
        index = (self.timesteps - timestep.reshape(-1, 1)).abs().argmin(1).cpu()
        return self._times[index], self._times[index + 1]

    def timestep_cond(self, timestep: Tensor) -> Tensor | None:
        return jump_features(self.path, *self._span(timestep)) if self.config.reads_end else None

    def scale_model_input(self, sample: Tensor, timestep: Tensor) -> Tensor:
        return self.network.input(sample, self._span(timestep)[0])

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return self.path.mix(original_samples, noise, self._span(timesteps)[0])

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor,
        sample: Tensor,
        generator: Any = None,
        return_dict: bool = True,
    ) -> SchedulerOutput | tuple[Tensor]:
        t, end = self._span(timestep)
        clean, noise = self.network.split(model_output.float(), sample.float(), t)
        if self.config.restarts and (limit := self.config.clip_range):
            clean = clean.clamp(-limit, limit)
        if self.config.restarts and end > 0:
            noise = randn_tensor(sample.shape, generator, sample.device, sample.dtype)
        landed = self.path.mix(clean, noise, end).to(sample.dtype)
        return SchedulerOutput(landed) if return_dict else (landed,)
