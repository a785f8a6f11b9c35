"""Guidance: how strong it is, how a network applies it, and the input that can carry it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

GUIDANCE_FEATURES = 256
GUIDANCE_WEIGHT = "time_embedding.cond_proj.weight"
SMOOTH_RADIANS = 4


@dataclass(frozen=True)
class Guidance:
    """A range of a pipeline's `guidance_scale`, which is the LCM paper's w + 1.

    It is applied by a second call without the prompt (classifier-free), read from an input of the
    network (embedded), or already in the weights (baked).
    """

    kind: Literal["classifier-free", "embedded", "baked"]
    low: float
    high: float

    @property
    def scale(self) -> float:
        """The usual value: the geometric middle of the range, to the nearest half."""
        return min(max(round(2 * math.sqrt(self.low * self.high)) / 2, self.low), self.high)

    @property
    def calls(self) -> int:
        """Network calls per step."""
        return 2 if self.kind == "classifier-free" and self.high > 1 else 1


def _frequencies(device: torch.device | None) -> Tensor:
    half = GUIDANCE_FEATURES // 2
    return torch.exp(torch.arange(half, device=device) * -(math.log(1e4) / (half - 1)))


def guidance_features(scale: Tensor) -> Tensor:
    """Embed (batch,) scales as diffusers' pipelines do: sinusoids of 1000 * (scale - 1)."""
    angles = (scale.float() - 1)[:, None] * 1000 * _frequencies(scale.device)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def smooth_guidance_features(span: float) -> Tensor:
    """Which features turn less than once over a range. To a short run, the others are noise."""
    rates = _frequencies(None)
    return (1000 * span * rates).lt(SMOOTH_RADIANS).logical_or(rates == rates.min()).repeat(2)


def add_guidance_input(network: Any) -> nn.Linear:
    """Add a `timestep_cond` input of zero weight, so that the network still computes what it did.

    A student that is told where its jump ends reads that through this input instead.
    """
    first = network.time_embedding.linear_1.weight
    projection = nn.Linear(GUIDANCE_FEATURES, first.shape[1], bias=False).to(first)
    nn.init.zeros_(projection.weight)
    network.time_embedding.cond_proj = projection
    network.register_to_config(time_cond_proj_dim=GUIDANCE_FEATURES)
    return projection


@torch.no_grad()
def bake_guidance(network: Any, scale: float) -> None:
    """Remove the guidance input, folding one value of it into the next layer's bias."""
    embedding = network.time_embedding
    shift = embedding.cond_proj(guidance_features(torch.tensor([scale])))[0]
    embedding.linear_1.bias += embedding.linear_1.weight @ shift
    embedding.cond_proj = None
