"""A micro-batch, forward and backward, as one CUDA graph: launching it would take longer."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lcm_toolkit.console import say
from lcm_toolkit.diffusion.randomness import Recipe, RecordedStream
from lcm_toolkit.errors import first_line
from lcm_toolkit.methods.micro_batch import MicroBatch
from lcm_toolkit.runtime.graphs import capturing

type Metrics = dict[str, Tensor]
GRAPHED_DEVICES, MAX_GRAPHS = ("cuda",), 64


class Recording(NamedTuple):
    inputs: list[Tensor]
    graph: Any
    metrics: Metrics


class MicroBatchGraphs:
    """The first of each kind runs plainly, which compiles its kernels and shows what it samples.

    The second is recorded, up to `limit` kinds. They add to gradients that must stay in place.
    """

    def __init__(self, run: Callable[[MicroBatch], Metrics], limit: int) -> None:
        self.run, self.limit, self.may_record = run, limit, True
        self._recipes: dict[Hashable, list[Recipe]] = {}
        self._recordings: dict[Hashable, Recording] = {}

    def __call__(self, batch: MicroBatch) -> Metrics:
        condition = dict(sorted(batch.condition.items()))  # the cache reads entries in any order
        kind = (batch.turn, batch.clean.shape, *(x.shape for x in condition.values()))
        recordable = (
            self.may_record and kind in self._recipes and len(self._recordings) < self.limit
        )
        if kind not in self._recordings and not recordable:
            batch.random.history.clear()
            metrics = self.run(batch)
            self._recipes[kind] = batch.random.history
            return metrics
        sampled = map(batch.random.sample, self._recipes[kind])
        given = [batch.clean, *condition.values(), *batch.annealed.values(), *sampled]
        if kind not in self._recordings:
            inputs = [x.clone() for x in given]

            def run() -> Metrics:
                clean, rest = inputs[0], iter(inputs[1:])
                own, annealed = [
                    {name: next(rest) for name in x} for x in (condition, batch.annealed)
                ]
                return self.run(MicroBatch(clean, own, RecordedStream(rest), batch.turn, annealed))

            try:
                self._recordings[kind] = Recording(inputs, *self._record(run))
            except RuntimeError as error:  # recording runs nothing, so no gradient has been added
                say(f"Cannot record a CUDA graph ({first_line(error)}); going on more slowly.")
                self.limit = 0
            if not self.limit:  # only now is the failed attempt's memory free
                self.release()
                return run()
        recording = self._recordings[kind]
        for own, new in zip(recording.inputs, given, strict=True):
            own.copy_(new)
        recording.graph.replay()
        return {name: value.clone() for name, value in recording.metrics.items()}

    def _record(self, run: Callable[[], Metrics]) -> tuple[Any, Metrics]:
        # Graphs run one at a time and their metrics are copied at once, so they can share memory.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        with capturing(graph, pool):
            return graph, run()

    def release(self) -> bool:
        """Give back the graphs' memory, which nothing else can use. Say whether they held any."""
        held = bool(self._recordings)
        self._recordings.clear()
        return held
