"""One optimiser step over a global batch, without waiting for the device."""

from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from lcm_toolkit.console import say
from lcm_toolkit.data.batches import Batches, Numbers
from lcm_toolkit.diffusion.randomness import Randomness, Stream
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method
from lcm_toolkit.runtime.sharding import gathered, own_slice, sliced
from lcm_toolkit.runtime.team import Team
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.footprint import Layout
from lcm_toolkit.training.optimiser import OPTIMISERS


class Stepper:
    def __init__(self, method: Method, batches: Batches, layout: Layout, team: Team) -> None:
        self.method, self.batches, self.team = method, batches, team
        self.settings, self.networks = method.settings, method.networks
        self.device_batch_size = layout.device_batch_size
        student = self.networks.student
        self.unet = cast(Any, student.unet)
        if layout.gradient_checkpointing:
            self.unet.enable_gradient_checkpointing()
        optimiser = OPTIMISERS[self.settings.optimizer]
        self.optimiser = optimiser(self.networks.trainable, self.settings, student.dtype)
        if not self.settings.fsdp:
            student.unet = team.accelerator.prepare_model(self.unet, device_placement=False)

    def step(self, step: int, rate: float) -> dict[str, Tensor]:
        """Return this process's share of the loss, the gradient norm, and each stage's health."""
        figures = None
        while figures is None:
            try:
                figures = self._accumulate(step)
            except torch.OutOfMemoryError as error:
                self._use_less_memory(error)
        figures["grad_norm"] = self.optimiser.step(rate)
        self.networks.update_target()
        return figures

    def _passes(self, step: int, rank: int) -> list[Numbers]:
        size = self.settings.batch_size
        share = range(step * size, (step + 1) * size)[rank :: self.team.size]
        return self.batches.passes(share, self.device_batch_size)

    def _accumulate(self, step: int) -> dict[str, Tensor]:
        team, student = self.team, self.networks.student.unet
        passes = self._passes(step, team.rank)
        counted = len(passes)
        if self.settings.fsdp:  # every pass gathers weights, so all processes need equally many
            most = max(len(self._passes(step, rank)) for rank in range(team.size))
            passes += [passes[-1][:1]] * (most - counted)
        upcoming = [*passes[1:], self._passes(step + 1, team.rank)[0]]
        figures: dict[str, Tensor] = {}
        for index, numbers in enumerate(passes):
            random = Randomness(self.settings.seed, Stream.TRAINING, numbers, team.device)
            clean, condition = self.batches.get(numbers, random)
            self.batches.prefetch(upcoming[index])
            with nullcontext() if index == len(passes) - 1 else team.accelerator.no_sync(student):
                loss = self.method.loss(clean, condition, random)
                share = loss.per_sample.sum() * ((index < counted) / self.settings.batch_size)
                # Gradients are averaged over processes, where shares must add up.
                team.accelerator.backward(self.optimiser.scaler.scale(share * team.size))
            broken = {f"broken/{k}": (~x.isfinite()).any().float() for k, x in loss.stages.items()}
            for name, value in {"loss": share.detach(), **broken}.items():
                figures[name] = figures.get(name, 0) + value
        return figures

    def _use_less_memory(self, error: Exception) -> None:
        """Correct a memory estimate that was too hopeful. The step's result stays the same."""
        self.optimiser.forget_gradients()
        alone = self.team.size == 1  # a lone retry would leave the other processes waiting
        may_checkpoint = self.settings.gradient_checkpointing is None
        if alone and self.device_batch_size > 1 and not self.settings.device_batch_size:
            self.device_batch_size = (self.device_batch_size + 1) // 2
            say(f"Out of memory; going on with {self.device_batch_size} samples per pass.")
        elif alone and may_checkpoint and not self.unet.is_gradient_checkpointing:
            self.unet.enable_gradient_checkpointing()
            say("Out of memory; going on with gradient checkpointing.")
        else:
            raise ToolkitError(
                f"The device ran out of memory at {self.device_batch_size} samples per pass; "
                "lower --device-batch-size or add --gradient-checkpointing and resume."
            ) from error

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """A checkpoint's parts, whole. Under FSDP all processes must call it."""
        parts = {
            part: {name: gathered(own_slice(weight), weight) for name, weight in weights.items()}
            for part, weights in self._weights().items()
        }
        return parts | {"optimiser": self.optimiser.moments()}

    def restore(self, checkpoints: Checkpoints, state: State) -> None:
        for part, weights in self._weights().items():
            stored = checkpoints.tensors(state.step, part)
            for name, weight in weights.items():
                own_slice(weight).copy_(sliced(stored[name], weight))
        self.optimiser.load_moments(checkpoints.tensors(state.step, "optimiser"))
        if state.loss_scaler:
            self.optimiser.scaler.load_state_dict(state.loss_scaler)

    def _weights(self) -> dict[str, dict[str, nn.Parameter]]:
        parts = {"student": self.networks.trainable, "target": self.networks.averaged}
        return {part: weights for part, weights in parts.items() if weights}
