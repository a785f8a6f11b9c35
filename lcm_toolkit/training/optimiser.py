"""AdamW with clipping, loss scaling and the skipping of bad steps."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from lcm_toolkit.methods.settings import MethodSettings
from lcm_toolkit.models.denoiser import GUIDANCE_WEIGHT
from lcm_toolkit.runtime.sharding import gathered, is_sharded, own_slice, sliced
from lcm_toolkit.settings import TrainSettings


def learning_rate(settings: TrainSettings, step: int, total_steps: int) -> float:
    """The rate for the step that follows `step` finished ones."""
    warmup = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    decay = 1 - step / total_steps if settings.learning_rate_decay == "linear" else 1.0
    return settings.learning_rate * warmup * decay


class Optimiser:
    """Fused, so that nothing waits for the device."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], settings: MethodSettings, dtype: torch.dtype
    ) -> None:
        self.parameters, self.max_grad_norm = parameters, settings.max_grad_norm
        self.slices = {name: own_slice(p) if is_sharded(p) else p for name, p in parameters.items()}
        by_boost = defaultdict(list)
        for name, part in self.slices.items():
            by_boost[settings.guidance_boost if name == GUIDANCE_WEIGHT else 1].append(part)
        groups = [{"params": parts, "boost": boost} for boost, parts in by_boost.items()]
        self.adam = self._create(groups, settings.weight_decay)
        first = next(iter(parameters.values()))
        self.sharded = is_sharded(first)
        self.scaler = torch.amp.GradScaler(first.device.type, enabled=dtype == torch.float16)

    def _create(self, groups: list[dict[str, Any]], weight_decay: float) -> Any:
        return torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)

    def step(self, rate: float) -> Tensor:
        """Apply the accumulated gradients unless they are non-finite, and return their norm."""
        if self.sharded:
            for name, parameter in self.parameters.items():
                self.slices[name].grad = (
                    None if parameter.grad is None else own_slice(parameter.grad)
                )
        self.scaler.unscale_(self.adam)
        gradients = [p.grad for p in self.slices.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.sharded:
            torch.distributed.all_reduce(norm.square_())
            norm.sqrt_()
        for group in self.adam.param_groups:
            group["lr"] = rate * group["boost"]
        self._update(norm)
        self.scaler.update()
        self.forget_gradients()
        return norm

    def _update(self, norm: Tensor) -> None:
        # A fused optimiser divides by `grad_scale` and obeys `found_inf` inside its kernel.
        self.adam.grad_scale = (norm / self.max_grad_norm).clamp(min=1)
        self.adam.found_inf = (~norm.isfinite()).float()
        self.scaler.step(self.adam)

    def forget_gradients(self) -> None:
        for weight in (*self.parameters.values(), *self.slices.values()):
            weight.grad = None

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": gathered(torch.as_tensor(value), self.parameters[name])
            for name, part in self.slices.items()
            for kind, value in self.adam.state.get(part, {}).items()
        }

    def load_moments(self, moments: dict[str, Tensor]) -> None:
        for key, value in moments.items():
            name, kind = key.split("/")
            part = self.slices[name]
            self.adam.state[part][kind] = self._placed(sliced(value, self.parameters[name]), part)

    def _placed(self, value: Tensor, weight: Tensor) -> Any:
        """The fused kernel needs each moment in its weight's memory layout."""
        return (torch.empty_like(weight) if value.ndim else weight.new_empty(())).copy_(value)


class EightBitOptimiser(Optimiser):
    """bitsandbytes' AdamW: a quarter of the state, at the price of waiting for the device."""

    def _create(self, groups: list[dict[str, Any]], weight_decay: float) -> Any:
        from bitsandbytes.optim import AdamW8bit

        for weight in self.slices.values():  # as its first step would; a resumed run must match
            weight.data = weight.data.contiguous()
        return AdamW8bit(groups, weight_decay=weight_decay)

    def _update(self, norm: Tensor) -> None:
        if norm.isfinite():
            nn.utils.clip_grads_with_norm_(self.slices.values(), self.max_grad_norm, norm)
            self.adam.step()

    def moments(self) -> dict[str, Tensor]:
        return {key: x.clone() for key, x in super().moments().items()}  # they share lookup tables

    def _placed(self, value: Tensor, weight: Tensor) -> Any:
        return value.to(weight.device, copy=True) if value.ndim else int(value)


OPTIMISERS = {"adamw": Optimiser, "adamw-8bit": EightBitOptimiser}
