"""Sampling along a continuous path, x = signal(t) * clean + noise(t) * e, where time 0 is data.

A network splits x into a clean and a noise part. Mixed again at a later time, they are its jump
there. Training reads paths and networks through these same classes. diffusers fetches a custom
scheduler as one file, so this one imports no other.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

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


def per_image(images: Tensor, *values: Tensor) -> list[Tensor]:
    return [value.reshape(-1, 1, 1, 1).to(images.dtype).to(images.device) for value in values]


def split_output(prediction_type: str, output: Tensor, z: Tensor, a: Tensor, b: Tensor) -> Pair:
    """The clean and noise parts of z = a * clean + b * noise, where a and b lie on a circle."""
    if prediction_type == "epsilon":
        return (z - b * output) / a, output
    if prediction_type == "v_prediction":
        return a * z - b * output, b * z + a * output
    return output, (z - a * output) / b


@dataclass(frozen=True)
class Path(ABC):
    """`spread` is the data's standard deviation. Times are tensors, one per sample."""

    spread: float
    # The coefficients' second derivatives are minus this times the coefficients.
    curvature: ClassVar[int] = 0

    @abstractmethod
    def coefficients(self, t: Tensor) -> Pair: ...

    @abstractmethod
    def rates(self, t: Tensor) -> Pair:
        """The coefficients' derivatives."""

    @abstractmethod
    def time_of(self, signal: Tensor, noise: Tensor) -> Tensor:
        """When the coefficients are in this proportion."""

    def position(self, t: Tensor) -> Tensor:
        """From 0 at data to 1 at pure noise."""
        signal, noise = self.coefficients(t)
        return torch.atan2(noise, signal * self.spread) / QUARTER_TURN

    def time_at(self, position: Tensor) -> Tensor:
        angle = position * QUARTER_TURN
        return self.time_of(angle.cos(), self.spread * angle.sin())

    def mix(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        a, b = per_image(clean, *self.coefficients(t))
        return a * clean + b * noise

    def velocity(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        a, b = per_image(clean, *self.rates(t))
        return a * clean + b * noise

    def network_input(self, x: Tensor, t: Tensor) -> Tensor:
        """EDM's preconditioning: inputs and outputs have unit variance."""
        a, b = per_image(x, *self.coefficients(t))
        return x / torch.hypot(a * self.spread, b)

    def split(self, output: Tensor, x: Tensor, t: Tensor) -> Pair:
        a, b = per_image(x, *self.coefficients(t))
        size = torch.hypot(a * self.spread, b)
        clean, noise = split_output(
            "v_prediction", output, x / size, a * self.spread / size, b / size
        )
        return clean * self.spread, noise


class Edm(Path):
    def coefficients(self, t: Tensor) -> Pair:
        return torch.ones_like(t), t

    def rates(self, t: Tensor) -> Pair:
        return torch.zeros_like(t), torch.ones_like(t)

    def time_of(self, signal: Tensor, noise: Tensor) -> Tensor:
        return noise / signal


class Cosine(Path):
    curvature = 1

    def coefficients(self, t: Tensor) -> Pair:
        return t.cos(), self.spread * t.sin()

    def rates(self, t: Tensor) -> Pair:
        return -t.sin(), self.spread * t.cos()

    def time_of(self, signal: Tensor, noise: Tensor) -> Tensor:
        return torch.atan2(noise, signal * self.spread)


class Linear(Path):
    """Its networks give the velocity itself."""

    def coefficients(self, t: Tensor) -> Pair:
        return 1 - t, self.spread * t

    def rates(self, t: Tensor) -> Pair:
        return torch.full_like(t, -1), torch.full_like(t, self.spread)

    def time_of(self, signal: Tensor, noise: Tensor) -> Tensor:
        return noise / (signal * self.spread + noise)

    def position(self, t: Tensor) -> Tensor:
        return t

    def time_at(self, position: Tensor) -> Tensor:
        return position

    def network_input(self, x: Tensor, t: Tensor) -> Tensor:
        return x / self.spread

    def split(self, output: Tensor, x: Tensor, t: Tensor) -> Pair:
        a, b = per_image(x, *self.coefficients(t))
        return x - b * output, x / self.spread + a * output


PATHS: dict[str, type[Path]] = {"edm": Edm, "cosine": Cosine, "linear": Linear}


class ContinuousNetwork:
    """One that was trained on `own`, read along any path by matching noise to signal."""

    def __init__(self, path: Path, own: Path, time_scale: float) -> None:
        self.path, self.own, self.time_scale = path, own, time_scale

    def _own_time(self, t: Tensor) -> Tensor:
        return t if self.path == self.own else self.own.time_of(*self.path.coefficients(t))

    def _on_own_path(self, x: Tensor, t: Tensor) -> Pair:
        if self.path == self.own:
            return x, t
        own = self._own_time(t)
        ratio = torch.hypot(*self.own.coefficients(own)) / torch.hypot(*self.path.coefficients(t))
        return x * per_image(x, ratio)[0], own

    def timestep(self, t: Tensor) -> Tensor:
        return self.time_scale * self.own.position(self._own_time(t))

    def input(self, x: Tensor, t: Tensor) -> Tensor:
        return self.own.network_input(*self._on_own_path(x, t))

    def split(self, output: Tensor, x: Tensor, t: Tensor) -> Pair:
        return self.own.split(output, *self._on_own_path(x, t))


class DiscreteNetwork:
    """One such as Stable Diffusion's. `angles` are atan(sigma / alpha) at its timesteps."""

    def __init__(self, path: Path, angles: Tensor, prediction_type: str) -> None:
        self.path, self.angles, self.prediction_type = path, angles, prediction_type

    def timestep(self, t: Tensor) -> Tensor:
        """Fractional: rounding would erase its derivative."""
        signal, noise = self.path.coefficients(t)
        angle, angles = torch.atan2(noise, signal), self.angles
        below = (torch.searchsorted(angles, angle.detach()) - 1).clamp(0, len(angles) - 2)
        return below + (angle - angles[below]) / (angles[below + 1] - angles[below])

    def input(self, x: Tensor, t: Tensor) -> Tensor:
        return x / torch.hypot(*per_image(x, *self.path.coefficients(t)))

    def split(self, output: Tensor, x: Tensor, t: Tensor) -> Pair:
        a, b = per_image(x, *self.path.coefficients(t))
        size = torch.hypot(a, b)
        return split_output(self.prediction_type, output, x / size, a / size, b / size)


class FlowMapScheduler(SchedulerMixin, ConfigMixin):
    """Times run from `last` down to `first`, and only the end of a jump may be 0.

    With `restarts`, each step jumps to data and adds fresh noise; otherwise jumps follow one
    another. A network that `reads_end` takes `jump_features` as its `timestep_cond`.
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
        self.network: ContinuousNetwork | DiscreteNetwork
        if "angles" in network:
            angles = torch.tensor(network["angles"], dtype=torch.float64)
            self.network = DiscreteNetwork(self.path, angles, network["prediction_type"])
        else:
            own = PATHS[network["path"]](network["spread"])
            self.network = ContinuousNetwork(self.path, own, network["time_scale"])
        limits = torch.tensor([first, last], dtype=torch.float64)
        self.positions: list[float] = self.path.position(limits).tolist()
        self.init_noise_sigma = torch.hypot(*self.path.coefficients(limits))[1].item()

    def to(self, device: torch.device) -> Self:
        """A copy that takes times on `device`."""
        moved = self.from_config(self.config)
        if isinstance(moved.network, DiscreteNetwork):
            moved.network.angles = moved.network.angles.to(device)
        return moved

    def time_within(self, share: Tensor) -> Tensor:
        """From `first` at 0 to `last` at 1."""
        low, high = self.positions
        return self.path.time_at(low + share * (high - low))

    def visits(self, steps: int, strength: float = 1.0) -> Tensor:
        """Each step's time, and then 0. Two steps with restarts are near the papers' best."""
        shares = torch.arange(steps, 0, -1, dtype=torch.float64) / steps
        times = self.time_within(strength * (shares.sqrt() if self.config.restarts else shares))
        return torch.cat([times, times.new_zeros(1)])

    def jump_features(self, t: Tensor, end: Tensor) -> Tensor:
        """Zero for a jump of no length."""
        length = JUMP_SCALE * (self.path.position(t) - self.path.position(end))
        features = get_timestep_embedding(length, JUMP_FEATURES)
        return features - get_timestep_embedding(torch.zeros_like(length[:1]), JUMP_FEATURES)

    def landing(self, clean: Tensor, noise: Tensor, t: Tensor, fresh: Tensor | None) -> Tensor:
        """Where a step ends at `t`. A restart needs `fresh` noise, unless it is the last."""
        if self.config.restarts and (limit := self.config.clip_range):
            clean = clean.clamp(-limit, limit)
        return self.path.mix(clean, noise if fresh is None else fresh, t)

    def set_timesteps(
        self, num_inference_steps: int, device: Any = None, strength: float = 1.0
    ) -> None:
        if not 1 <= num_inference_steps <= 1000:
            raise ValueError(f"num_inference_steps must be 1 to 1000, not {num_inference_steps}.")
        # Times stay on the CPU, since not every device has fp64.
        self._times = self.visits(num_inference_steps, strength)
        self.timesteps = self.network.timestep(self._times[:-1]).float().to(device)

    def _span(self, timestep: Tensor) -> Pair:
        index = (self.timesteps - timestep.reshape(-1, 1)).abs().argmin(1).cpu()
        return self._times[index], self._times[index + 1]

    def timestep_cond(self, timestep: Tensor) -> Tensor | None:
        return self.jump_features(*self._span(timestep)) if self.config.reads_end else None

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
        (t, end), fresh = self._span(timestep), None
        if self.config.restarts and end > 0:
            fresh = randn_tensor(sample.shape, generator, sample.device, sample.dtype)
        parts = self.network.split(model_output.float(), sample.float(), t)
        landed = self.landing(*parts, end, fresh).to(sample.dtype)
        return SchedulerOutput(landed) if return_dict else (landed,)
