"""Fused AdamW with clipping, loss scaling and the skipping of bad steps, all on the device."""

import torch
from torch import Tensor, nn

from lcm_toolkit.settings import TrainSettings


def learning_rate(settings: TrainSettings, step: int, total_steps: int) -> float:
    """The rate for the step that follows `step` finished ones."""
    warmup = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    decay = 1 - step / total_steps if settings.learning_rate_decay == "linear" else 1.0
    return settings.learning_rate * warmup * decay


class Optimiser:
    def __init__(
        self, parameters: dict[str, nn.Parameter], settings: TrainSettings, dtype: torch.dtype
    ) -> None:
        self.parameters, self.max_grad_norm = parameters, settings.max_grad_norm
        self.adam = torch.optim.AdamW(
            parameters.values(), weight_decay=settings.weight_decay, fused=True
        )
        device = next(iter(parameters.values())).device
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def step(self, rate: float) -> Tensor:
        """Apply the accumulated gradients unless they are non-finite, and return their norm."""
        self.scaler.unscale_(self.adam)
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        self.adam.param_groups[0]["lr"] = rate
        # A fused optimiser divides by `grad_scale` and obeys `found_inf` inside its kernel.
        self.adam.grad_scale = (norm / self.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.adam.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.scaler.step(self.adam)
        self.scaler.update()
        self.adam.zero_grad()
        return norm

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": value
            for name, parameter in self.parameters.items()
            for kind, value in self.adam.state.get(parameter, {}).items()
        }

    def load_moments(self, moments: dict[str, Tensor]) -> None:
        for key, value in moments.items():
            name, kind = key.split("/")
            parameter = self.parameters[name]
            # The fused kernel needs each moment in its parameter's memory layout.
            like = parameter.new_empty(()) if kind == "step" else torch.empty_like(parameter)
            self.adam.state[parameter][kind] = like.copy_(value)
