"""One step of every player over a global batch, without waiting for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lcm_toolkit.console import say
from lcm_toolkit.data.batches import Batches, Numbers
from lcm_toolkit.diffusion.randomness import Draws, Randomness, Stream
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method, Turn
from lcm_toolkit.models.families import Condition
from lcm_toolkit.models.networks import Weights
from lcm_toolkit.runtime.sharding import gathered, own_slice, sliced
from lcm_toolkit.runtime.team import Team
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.footprint import Layout
from lcm_toolkit.training.optimiser import optimiser_class
from lcm_toolkit.training.pass_graphs import GRAPHED_DEVICES, MAX_GRAPHS, Figures, PassGraphs


def _named(player: str, thing: str) -> str:
    return thing if player == "student" else f"{player}_{thing}"


class Stepper:
    def __init__(self, method: Method, batches: Batches, layout: Layout, team: Team) -> None:
        self.method, self.batches, self.team = method, batches, team
        self.settings, self.networks = method.settings, method.networks
        self.device_batch_size = layout.device_batch_size
        self.checkpointing = layout.gradient_checkpointing
        if self.checkpointing:
            self.method.checkpoint_gradients()
        is_fp16 = self.networks.student.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=is_fp16)
        self.optimisers = {
            player: optimiser_class(self.settings.optimizer, player)(
                weights, self.settings, player, self.scaler
            )
            for player, weights in method.players.items()
        }
        graphed = team.device.type in GRAPHED_DEVICES and not self.settings.fsdp
        self.graphs = PassGraphs(self._pass, MAX_GRAPHS if graphed else 0)
        for optimiser in self.optimisers.values():
            if (graphed or team.size > 1) and not optimiser.sharded:
                optimiser.pool_gradients()
        self._counts = True  # false for a pass that only keeps FSDP in step

    def step(self, step: int, total_steps: int) -> Figures:
        """Return this process's share of the losses, gradient norms, and each stage's health."""
        method = self.method
        method.step, method.total_steps = step, total_steps
        figures: Figures = {}
        for batch, turn in enumerate(method.turns(step), step * self.settings.batches_per_step):
            figures |= self._fitted(batch, turn)
            for player in turn.players:
                norm = self.optimisers[player].step(method.rate_share(player))
                figures[_named(player, "grad_norm")] = norm / self.team.size
            self.scaler.update()
        method.after_step()
        return figures

    def _fitted(self, batch: int, turn: Turn) -> Figures:
        self.graphs.may_record = True
        while True:
            try:
                return self._accumulate(batch, turn)
            except torch.OutOfMemoryError as error:
                self.graphs.may_record = False  # or the next try would fill the memory again
                self._use_less_memory(error)

    def _passes(self, batch: int, rank: int) -> list[Numbers]:
        """A process gets whole groups, and its fair share of the samples singled out."""
        size, group = self.settings.batch_size, self.settings.samples_per_group
        numbers = range(batch * size, (batch + 1) * size)
        firsts = self._singled_out_first(numbers[::group])[rank :: self.team.size]
        share = [first + offset for first in firsts for offset in range(group)]
        fitting = self.device_batch_size // group * group or self.device_batch_size
        return list(map(self._singled_out_first, self.batches.passes(share, fitting)))

    def _singled_out_first(self, numbers: Iterable[int]) -> Numbers:
        return tuple(sorted(numbers, key=self.method.singles_out, reverse=True))

    def _accumulate(self, batch: int, turn: Turn) -> Figures:
        team = self.team
        passes = self._passes(batch, team.rank)
        counted = len(passes)
        if self.settings.fsdp:  # every pass gathers weights, so all processes need equally many
            most = max(len(self._passes(batch, rank)) for rank in range(team.size))
            passes += [passes[-1][:1]] * (most - counted)
        upcoming = [*passes[1:], self._passes(batch + 1, team.rank)[0]]
        figures: Figures = {}
        for index, numbers in enumerate(passes):
            random = Randomness(self.settings.seed, Stream.TRAINING, numbers, team.device)
            clean, condition = self.batches.get(numbers, random)
            self.batches.prefetch(upcoming[index])
            self._counts = index < counted
            turn = turn._replace(singled_out=sum(map(self.method.singles_out, numbers)))
            for name, value in self.graphs(clean, condition, random, turn).items():
                figures[name] = figures.get(name, 0) + value
        return figures

    def _pass(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Figures:
        loss = self.method.loss(clean, condition, random, turn)
        weight = self._counts / self.settings.batch_size
        shares = {_named(player, "loss"): x.sum() * weight for player, x in loss.players.items()}
        # Gradients are averaged over processes, where shares must add up.
        self.scaler.scale(torch.stack([*shares.values()]).sum() * self.team.size).backward()
        return (
            {name: share.detach() for name, share in shares.items()}
            | {name: x.detach().float().sum() * weight for name, x in loss.figures.items()}
            | {f"broken/{name}": (~x.isfinite()).any().float() for name, x in loss.stages.items()}
        )

    def _use_less_memory(self, error: Exception) -> None:
        """Correct a memory estimate that was too hopeful."""
        for optimiser in self.optimisers.values():
            optimiser.forget_gradients()
        may_retry = not self.settings.fsdp  # its passes wait for the other processes
        may_checkpoint = self.settings.gradient_checkpointing is None and not self.checkpointing
        if self.graphs.release():  # a new kind of pass needs their memory for this one batch
            return
        smallest = self.settings.smallest_pass
        if may_retry and self.device_batch_size > smallest and not self.settings.device_batch_size:
            self.device_batch_size = max(smallest, (self.device_batch_size + 1) // 2)
            say(f"Out of memory; going on with {self.device_batch_size} samples per pass.")
        elif may_retry and may_checkpoint:
            self.checkpointing = True
            self.method.checkpoint_gradients()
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
        return parts | {_named(k, "optimiser"): x.moments() for k, x in self.optimisers.items()}

    def restore(self, checkpoints: Checkpoints, state: State) -> None:
        for part, weights in self._weights().items():
            stored = checkpoints.tensors(state.step, part)
            for name, weight in weights.items():
                own_slice(weight).copy_(sliced(stored[name], weight))
        for player, optimiser in self.optimisers.items():
            optimiser.load_moments(checkpoints.tensors(state.step, _named(player, "optimiser")))
        if state.loss_scaler:
            self.scaler.load_state_dict(state.loss_scaler)

    def _weights(self) -> dict[str, Weights]:
        return {part: weights for part, weights in self.method.stored().items() if weights}
