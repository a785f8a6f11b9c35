"""One optimiser step over a global batch, without waiting for the device."""

from contextlib import nullcontext

import torch
from torch import Tensor

from lcm_toolkit.console import say
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.diffusion.randomness import Randomness, Stream
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method
from lcm_toolkit.runtime.team import Team
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.footprint import Layout
from lcm_toolkit.training.optimiser import Optimiser


class Stepper:
    def __init__(self, method: Method, batches: Batches, layout: Layout, team: Team) -> None:
        self.method, self.batches, self.team = method, batches, team
        self.settings, self.networks = method.settings, method.networks
        self.device_batch_size = layout.device_batch_size
        student = self.networks.student
        self.unet = student.unet
        if layout.gradient_checkpointing:
            self.unet.enable_gradient_checkpointing()  # type: ignore[operator]
        student.unet = team.accelerator.prepare_model(self.unet, device_placement=False)
        self.optimiser = Optimiser(self.networks.trainable, self.settings, student.dtype)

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

    def _parts(self, step: int) -> list[range]:
        size = self.settings.batch_size
        mine = self.team.share(range(step * size, (step + 1) * size))
        return [
            mine[i : i + self.device_batch_size]
            for i in range(0, len(mine), self.device_batch_size)
        ]

    def _accumulate(self, step: int) -> dict[str, Tensor]:
        team, parts = self.team, self._parts(step)
        figures: dict[str, Tensor] = {}
        for numbers, following in zip(parts, [*parts[1:], self._parts(step + 1)[0]], strict=True):
            random = Randomness(self.settings.seed, Stream.TRAINING, numbers, team.device)
            clean, condition = self.batches.get(numbers, random)
            self.batches.prefetch(following)
            student = self.networks.student.unet
            with nullcontext() if numbers is parts[-1] else team.accelerator.no_sync(student):
                loss = self.method.loss(clean, condition, random)
                share = loss.per_sample.sum() / self.settings.batch_size
                # DDP averages over processes, where shares must add up.
                team.accelerator.backward(self.optimiser.scaler.scale(share * team.size))
            broken = {f"broken/{k}": (~x.isfinite()).any().float() for k, x in loss.stages.items()}
            for name, value in {"loss": share.detach(), **broken}.items():
                figures[name] = figures.get(name, 0) + value
        return figures

    def _use_less_memory(self, error: Exception) -> None:
        """Correct a memory estimate that was too hopeful. The step's result stays the same."""
        settings = self.settings
        self.optimiser.adam.zero_grad()
        alone = self.team.size == 1  # a lone retry would leave the other processes waiting
        if alone and self.device_batch_size > 1 and not settings.device_batch_size:
            self.device_batch_size = (self.device_batch_size + 1) // 2
            say(f"Out of memory; going on with {self.device_batch_size} samples per pass.")
        elif (
            alone
            and settings.gradient_checkpointing is None
            and not self.unet.is_gradient_checkpointing
        ):
            self.unet.enable_gradient_checkpointing()  # type: ignore[operator]
            say("Out of memory; going on with gradient checkpointing.")
        else:
            raise ToolkitError(
                f"The device ran out of memory at {self.device_batch_size} samples per pass; "
                "lower --device-batch-size or add --gradient-checkpointing and resume."
            ) from error

    def save(self, checkpoints: Checkpoints, state: State) -> None:
        state.loss_scaler = self.optimiser.scaler.state_dict()
        parts = {**self._weights(), "optimiser": self.optimiser.moments()}
        checkpoints.save(state, parts, self.settings.keep_checkpoints)

    @torch.no_grad()
    def restore(self, checkpoints: Checkpoints, state: State) -> None:
        for part, weights in self._weights().items():
            stored = checkpoints.tensors(state.step, part)
            for name, weight in weights.items():
                weight.copy_(stored[name])
        self.optimiser.load_moments(checkpoints.tensors(state.step, "optimiser"))
        if state.loss_scaler:
            self.optimiser.scaler.load_state_dict(state.loss_scaler)

    def _weights(self) -> dict[str, dict[str, Tensor]]:
        parts = {
            "student": dict[str, Tensor](self.networks.trainable),
            "target": self.networks.averaged,
        }
        return {part: weights for part, weights in parts.items() if weights}
