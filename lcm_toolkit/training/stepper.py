"""One step of every player over a global batch, without waiting for the device."""

from collections.abc import Iterable

import torch
from accelerate import Accelerator
from torch import Tensor

from lcm_toolkit.console import say
from lcm_toolkit.data.batches import Batches, Numbers
from lcm_toolkit.diffusion.randomness import SeededStream, Stream
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method, Progress
from lcm_toolkit.methods.micro_batch import MicroBatch, Turn
from lcm_toolkit.models.networks import Weights
from lcm_toolkit.runtime.sharding import gathered, own_slice, sliced
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.graphs import GRAPHED_DEVICES, MAX_GRAPHS, Metrics, MicroBatchGraphs
from lcm_toolkit.training.memory import Layout
from lcm_toolkit.training.optimiser import optimiser_class


def _named(player: str, thing: str) -> str:
    return thing if player == "student" else f"{player}_{thing}"


class Stepper:
    def __init__(
        self, method: Method, batches: Batches, layout: Layout, accelerator: Accelerator
    ) -> None:
        self.method, self.batches, self.accelerator = method, batches, accelerator
        self.device = accelerator.device
        self.rank, self.processes = accelerator.process_index, accelerator.num_processes
        self.settings, self.networks = method.settings, method.networks
        self.device_batch_size = layout.device_batch_size
        self.checkpointing = layout.gradient_checkpointing
        if self.checkpointing:
            self.method.checkpoint_gradients()
        is_fp16 = self.networks.student.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(accelerator.device.type, enabled=is_fp16)
        self.optimisers = {
            player: optimiser_class(self.settings.optimizer, player)(
                weights, method, player, self.scaler
            )
            for player, weights in method.players.items()
        }
        graphed = accelerator.device.type in GRAPHED_DEVICES and not self.settings.fsdp
        graphed &= method.family.has_fixed_shapes
        self.graphs = MicroBatchGraphs(self._backward, MAX_GRAPHS if graphed else 0)
        for optimiser in self.optimisers.values():
            if (graphed or self.processes > 1) and not optimiser.sharded:
                optimiser.pool_gradients()
        self._counts = True  # false for a micro-batch that only keeps FSDP in step

    def step(self, progress: Progress) -> Metrics:
        """Return this process's part of the losses, gradient norms, and each stage's health."""
        method = self.method
        metrics: Metrics = {}
        annealed = {
            name: torch.full((), value, dtype=torch.float64, device=self.device)
            for name, value in method.annealed(progress).items()
        }
        first = progress.step * method.batches_per_step
        for batch, turn in enumerate(method.turns(progress), first):
            metrics |= self._fitted(batch, turn, annealed)
            for player in turn.players:
                norm = self.optimisers[player].step(method.lr_multiplier(player, progress))
                metrics[_named(player, "grad_norm")] = norm / self.processes
            self.scaler.update()
        method.after_step(progress)
        return metrics

    def _fitted(self, batch: int, turn: Turn, annealed: dict[str, Tensor]) -> Metrics:
        self.graphs.may_record = True
        while True:
            try:
                return self._accumulate(batch, turn, annealed)
            except torch.OutOfMemoryError as error:
                self.graphs.may_record = False  # or the next try would fill the memory again
                self._use_less_memory(error)

    def _micro_batches(self, batch: int, rank: int) -> list[Numbers]:
        """A process gets whole groups, and its fair part of the samples singled out."""
        size, group = self.settings.batch_size, self.method.group_size
        numbers = range(batch * size, (batch + 1) * size)
        firsts = self._singled_out_first(numbers[::group])[rank :: self.processes]
        own = [first + offset for first in firsts for offset in range(group)]
        fitting = self.device_batch_size // group * group or self.device_batch_size
        return list(map(self._singled_out_first, self.batches.micro_batches(own, fitting)))

    def _singled_out_first(self, numbers: Iterable[int]) -> Numbers:
        return tuple(sorted(numbers, key=self.method.singles_out, reverse=True))

    def _accumulate(self, batch: int, turn: Turn, annealed: dict[str, Tensor]) -> Metrics:
        parts = self._micro_batches(batch, self.rank)
        counted = len(parts)
        if self.settings.fsdp:  # each gathers weights, so all processes need equally many
            most = max(len(self._micro_batches(batch, rank)) for rank in range(self.processes))
            parts += [parts[-1][:1]] * (most - counted)
        upcoming = [*parts[1:], self._micro_batches(batch + 1, self.rank)[0]]
        metrics: Metrics = {}
        for index, numbers in enumerate(parts):
            random = SeededStream(self.settings.seed, Stream.TRAINING, numbers, self.device)
            clean, condition = self.batches.get(numbers, random)
            self.batches.prefetch(upcoming[index])
            self._counts = index < counted
            turn = turn._replace(singled_out=sum(map(self.method.singles_out, numbers)))
            micro_batch = MicroBatch(clean, condition, random, turn, annealed)
            for name, value in self.graphs(micro_batch).items():
                metrics[name] = metrics.get(name, 0) + value
        return metrics

    def _backward(self, batch: MicroBatch) -> Metrics:
        loss, weight = self.method.loss(batch), self._counts / self.settings.batch_size
        sums = {_named(player, "loss"): x.sum() * weight for player, x in loss.players.items()}
        # Gradients are averaged over processes, where these must add up.
        self.scaler.scale(torch.stack([*sums.values()]).sum() * self.processes).backward()
        return (
            {name: x.detach() for name, x in sums.items()}
            | {name: x.detach().float().sum() * weight for name, x in loss.metrics.items()}
            | {f"broken/{name}": (~x.isfinite()).any().float() for name, x in loss.stages.items()}
        )

    def _use_less_memory(self, error: Exception) -> None:
        """Correct a memory estimate that was too hopeful."""
        for optimiser in self.optimisers.values():
            optimiser.forget_gradients()
        may_retry = not self.settings.fsdp  # its micro-batches wait for the other processes
        may_checkpoint = self.settings.gradient_checkpointing is None and not self.checkpointing
        if self.graphs.release():  # a new kind of micro-batch needs their memory for this one batch
            return
        smallest = self.method.smallest_micro_batch
        if may_retry and self.device_batch_size > smallest and not self.settings.device_batch_size:
            self.device_batch_size = max(smallest, (self.device_batch_size + 1) // 2)
            say(f"Out of memory; going on with {self.device_batch_size} samples per micro-batch.")
        elif may_retry and may_checkpoint:
            self.checkpointing = True
            self.method.checkpoint_gradients()
            say("Out of memory; going on with gradient checkpointing.")
        else:
            raise ToolkitError(
                f"The device ran out of memory at {self.device_batch_size} samples per "
                "micro-batch; lower --device-batch-size or add --gradient-checkpointing and resume."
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
