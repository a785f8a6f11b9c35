"""A training pass, forward and backward, as one CUDA graph: launching it would take longer."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lcm_toolkit.console import say
from lcm_toolkit.diffusion.randomness import Draws, Predrawn, Randomness, Recipe
from lcm_toolkit.errors import first_line
from lcm_toolkit.methods.base import Turn
from lcm_toolkit.models.families import Condition
from lcm_toolkit.runtime.graphs import capturing

type Figures = dict[str, Tensor]
type Pass = Callable[[Tensor, Condition, Draws, Turn], Figures]
GRAPHED_DEVICES, MAX_GRAPHS = ("cuda",), 64


class Recording(NamedTuple):
    inputs: list[Tensor]
    graph: Any
    figures: Figures


class PassGraphs:
    """The first pass of each kind runs plainly, which compiles its kernels and shows what it draws.

    The second is recorded, up to `limit` kinds. Passes add to gradients that must stay in place.
    """

    def __init__(self, run: Pass, limit: int) -> None:
        self.run, self.limit, self.may_record = run, limit, True
        self._recipes: dict[Hashable, list[Recipe]] = {}
        self._recordings: dict[Hashable, Recording] = {}

    def __call__(
        self, clean: Tensor, condition: Condition, random: Randomness, turn: Turn
    ) -> Figures:
        kind = (clean.shape, turn)
        recordable = (
            self.may_record and kind in self._recipes and len(self._recordings) < self.limit
        )
        if kind not in self._recordings and not recordable:
            random.history.clear()
            figures = self.run(clean, condition, random, turn)
            self._recipes[kind] = random.history
            return figures
        condition = dict(sorted(condition.items()))  # the cache reads entries in any order
        given = [clean, *condition.values(), *map(random.draw, self._recipes[kind])]
        if kind not in self._recordings:
            inputs, first_draw = [x.clone() for x in given], 1 + len(condition)
            own_condition = dict(zip(condition, inputs[1:first_draw], strict=True))

            def run() -> Figures:
                return self.run(inputs[0], own_condition, Predrawn(inputs[first_draw:]), turn)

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
        return {name: value.clone() for name, value in recording.figures.items()}

    def _record(self, run: Callable[[], Figures]) -> tuple[Any, Figures]:
        # Graphs run one at a time and their figures are copied at once, so they can share memory.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        with capturing(graph, pool):
            return graph, run()

    def release(self) -> bool:
        """Give back the graphs' memory, which nothing else can use. Say whether they held any."""
        held = bool(self._recordings)
        self._recordings.clear()
        return held
