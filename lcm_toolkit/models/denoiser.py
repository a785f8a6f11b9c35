"""The one call through which methods see every network."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.guidance import Guidance, guidance_features
from lcm_toolkit.diffusion.samplers import sample
from lcm_toolkit.diffusion.schedule import Estimate, GridPoint, NoiseSchedule
from lcm_toolkit.families import Condition, Family
from lcm_toolkit.models.dropout import Dropout
from lcm_toolkit.pipelines.scheduling_flow_map import jump_features
from lcm_toolkit.runtime.graphs import recomputed
from lcm_toolkit.runtime.precision import autocast


class _TapReached(Exception):
    """Ends a forward pass half way."""


@dataclass
class Denoiser:
    """A network in one role, such as teacher or student, read along a schedule's path.

    `x` is (batch, channels, height, width), and times are (batch,). In any call, `dropout_keys`
    choose each sample's dropout masks, and `end` is where the jump from `t` will end.
    """

    network: nn.Module
    family: Family
    schedule: NoiseSchedule
    dtype: torch.dtype
    guidance: Guidance
    # The condition of classifier-free guidance's second branch. Entries that it lacks are shared.
    unconditional: Condition = field(default_factory=dict)
    # The guidance features that it learns from; the weights of the others stay zero.
    guidance_mask: Tensor | None = None
    dropout: Dropout | None = None

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def __call__(
        self,
        x: Tensor,
        t: Tensor,
        condition: Condition,
        dropout_keys: Tensor | None = None,
        *,
        end: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> Estimate:
        """One network call, which splits `x`. `scale` goes to its guidance input."""
        parameterization, extra = self.schedule.parameterization, {}
        if end is not None and self.schedule.reads_end:
            extra["timestep_cond"] = jump_features(self.schedule.path, t, end)
        elif scale is not None and self.guidance_mask is not None:
            extra["timestep_cond"] = guidance_features(scale) * self.guidance_mask
        elif self.family.reads_guidance:
            extra["guidance"] = x.new_full((len(x),), self.guidance.scale)
        if self.dropout:
            self.dropout.keys = dropout_keys
        inputs, timesteps = parameterization.input(x, t), parameterization.timestep(t).to(x.dtype)
        inputs = inputs if self.dtype == torch.float32 else inputs.to(self.dtype)
        with autocast(x.device, self.dtype):
            output = self.family.predict(self.network, inputs, timesteps, condition, **extra)
        return Estimate(*parameterization.split(output.to(x.dtype), x, t))

    def guided(
        self, x: Tensor, t: Tensor, *inputs: Any, scale: Tensor | None = None, **options: Any
    ) -> Estimate:
        """A call with its kind of guidance, at each sample's `scale` or else at its usual one."""
        if self.guidance.kind == "baked" or self.guidance.high == 1:
            return self(x, t, *inputs, **options)
        scale = x.new_full((len(x),), self.guidance.scale) if scale is None else scale
        if self.guidance.kind == "embedded":
            return self(x, t, *inputs, scale=scale, **options)
        without, given = self.branches((self.unconditional, {}), x, t, *inputs, **options)
        return self.family.guided(without, given, scale, x, t)

    def branches(
        self,
        prompts: Sequence[Condition],
        x: Tensor,
        t: Tensor,
        condition: Condition,
        dropout_keys: Tensor | None = None,
        end: Tensor | None = None,
    ) -> list[Estimate]:
        """In one call, an estimate for each of `prompts`, which replace entries of `condition`."""
        count = len(prompts)
        joined = {k: _joined([p.get(k, y) for p in prompts], len(x)) for k, y in condition.items()}
        keys, ends = (y if y is None else y.repeat(count) for y in (dropout_keys, end))
        clean, noise = self(torch.cat([x] * count), t.repeat(count), joined, keys, end=ends)
        return list(map(Estimate, clean.chunk(count), noise.chunk(count), strict=True))

    def jump(self, x: Tensor, t: Tensor, *inputs: Any, end: Tensor) -> Tensor:
        return self.schedule.path.mix(*self(x, t, *inputs, end=end), end)

    def sample(self, noises: Tensor, condition: Condition, grid: Sequence[GridPoint]) -> Tensor:
        """As its pipeline would, from `noises` of (steps, batch, ...)."""
        return sample(
            lambda x, t, end: self.guided(x, t, condition, end=end), self.schedule, noises, grid
        )

    def with_features(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Estimate, Tensor]:
        """Also return the map of features at the family's tap."""
        seen: list[Any] = []
        with self._tap.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            return self(x, t, condition), self.family.feature_map(seen[0], x)

    def features(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Those features alone, at half the cost."""
        seen: list[Any] = []

        def stop(module: nn.Module, inputs: Any, output: Any) -> None:
            seen.append(output)
            raise _TapReached

        with self._tap.register_forward_hook(stop), suppress(_TapReached):
            self(x, t, condition)
        return self.family.feature_map(seen[0], x)

    @property
    def _tap(self) -> Any:
        return self.family.feature_tap(self.network)

    def checkpoint_gradients(self) -> None:
        self.network.enable_gradient_checkpointing(recomputed)  # type: ignore[operator]


def _joined(parts: list[Tensor], rows: int) -> Tensor:
    """Concatenate batches, where a single row stands for `rows`. Shorter texts get zeros."""
    parts = [part.expand(rows, *part.shape[1:]) for part in parts]
    if all(part.shape == parts[0].shape for part in parts):
        return torch.cat(parts)
    return nn.utils.rnn.pad_sequence([row for part in parts for row in part], batch_first=True)
