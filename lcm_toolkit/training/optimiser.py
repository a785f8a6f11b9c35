"""Optimisers with clipping, loss scaling and the skipping of bad steps."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
lazy from bitsandbytes.optim import AdamW8bit

from lcm_toolkit.diffusion.guidance import GUIDANCE_WEIGHT
from lcm_toolkit.methods.base import Method
from lcm_toolkit.runtime.sharding import gathered, is_sharded, own_slice, sliced
from lcm_toolkit.training.muon import Muon

# In numbers. Kernels take their fast path only on aligned addresses.
ALIGNMENT = 16


class Optimiser:
    """One player's AdamW. Fused, so that nothing waits for the device."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        method: Method,
        player: str,
        scaler: torch.amp.GradScaler,
    ) -> None:
        settings, self.parameters, self.scaler = method.settings, parameters, scaler
        self.max_grad_norm = settings.max_grad_norm
        self.slices = {name: own_slice(p) if is_sharded(p) else p for name, p in parameters.items()}
        self.sharded = any(map(is_sharded, parameters.values()))
        by_rate = defaultdict(list)
        for name, part in self.slices.items():
            boost = settings.guidance_boost if name == GUIDANCE_WEIGHT else 1
            by_rate[boost * method.peak_learning_rate(player)].append(part)
        groups = [
            {"params": parts, "peak": rate, "betas": method.adam_betas(player)}
            for rate, parts in by_rate.items()
        ]
        self.inner = self._create(groups, settings.weight_decay)
        self._pooled: Tensor | None = None

    def pool_gradients(self) -> None:
        """Keep the gradients in one lasting buffer, for a CUDA graph or for summing processes'."""
        weights = list(self.parameters.values())
        sizes = [ALIGNMENT * math.ceil(weight.numel() / ALIGNMENT) for weight in weights]
        self._pooled = weights[0].new_zeros(sum(sizes))
        for weight, part in zip(weights, self._pooled.split(sizes), strict=True):
            weight.grad = part.as_strided(weight.shape, weight.stride())

    def _create(self, groups: list[dict[str, Any]], weight_decay: float) -> Any:
        return torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)

    def step(self, lr_multiplier: float) -> Tensor:
        """Apply the mean of the processes' gradients unless it is non-finite; return its norm."""
        if self.sharded:
            for name, parameter in self.parameters.items():
                self.slices[name].grad = (
                    None if parameter.grad is None else own_slice(parameter.grad)
                )
        elif self._pooled is not None and torch.distributed.is_initialized():
            torch.distributed.all_reduce(self._pooled.div_(torch.distributed.get_world_size()))
        self.scaler.unscale_(self.inner)
        gradients = [p.grad for p in self.slices.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.sharded:
            torch.distributed.all_reduce(norm.square_())
            norm.sqrt_()
        for group in self.inner.param_groups:
            group["lr"] = lr_multiplier * group["peak"]
        self._update(norm)
        self.forget_gradients()
        return norm

    def _update(self, norm: Tensor) -> None:
        # A fused optimiser divides by `grad_scale` and obeys `found_inf` inside its kernel.
        self.inner.grad_scale = (norm / self.max_grad_norm).clamp(min=1)
        self.inner.found_inf = (~norm.isfinite()).float()
        self.scaler.step(self.inner)

    def forget_gradients(self) -> None:
        if self._pooled is not None:
            self._pooled.zero_()
            return
        for weight in (*self.parameters.values(), *self.slices.values()):
            weight.grad = None

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": gathered(torch.as_tensor(value), self.parameters[name])
            for name, part in self.slices.items()
            for kind, value in self.inner.state.get(part, {}).items()
        }

    def load_moments(self, moments: dict[str, Tensor]) -> None:
        for key, value in moments.items():
            name, kind = key.split("/")
            part = self.slices[name]
            self.inner.state[part][kind] = self._placed(sliced(value, self.parameters[name]), part)

    def _placed(self, value: Tensor, weight: Tensor) -> Any:
        """The fused kernel needs each moment in its weight's memory layout."""
        return (torch.empty_like(weight) if value.ndim else weight.new_empty(())).copy_(value)


class EightBitOptimiser(Optimiser):
    """bitsandbytes' AdamW: a quarter of the state, at the price of waiting for the device."""

    def _create(self, groups: list[dict[str, Any]], weight_decay: float) -> Any:
        for weight in self.slices.values():  # as its first step would; a resumed run must match
            weight.data = weight.data.contiguous()
        return AdamW8bit(groups, weight_decay=weight_decay)

    def _update(self, norm: Tensor) -> None:
        if norm.isfinite():
            nn.utils.clip_grads_with_norm_(self.slices.values(), self.max_grad_norm, norm)
            self.inner.step()

    def moments(self) -> dict[str, Tensor]:
        return {key: x.clone() for key, x in super().moments().items()}  # they share lookup tables

    def _placed(self, value: Tensor, weight: Tensor) -> Any:
        return value.to(weight.device, copy=True) if value.ndim else int(value)


class MuonOptimiser(Optimiser):
    def _create(self, groups: list[dict[str, Any]], weight_decay: float) -> Any:
        return Muon(groups, weight_decay)


def optimiser_class(name: str, player: str) -> type[Optimiser]:
    """Muon is for the student's adapters alone: other players also train vectors."""
    if name == "muon" and player == "student":
        return MuonOptimiser
    return EightBitOptimiser if name == "adamw-8bit" else Optimiser
