"""A training pass, forward and backward, as one CUDA graph: launching it would take longer."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws, Predrawn, Randomness, Recipe
from lcm_toolkit.methods.base import Turn
from lcm_toolkit.models.families import Condition

Figures = dict[str, Tensor]
Pass = Callable[[Tensor, Condition, Draws, Turn], Figures]
MAX_GRAPHS = 64


class Recording(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    figures: Figures


class PassGraphs:
    """The first pass of each kind runs plainly, which compiles its kernels and shows what it draws.

    The second is recorded, up to `limit` kinds. Passes add to gradients that must stay in place.
    """

    def __init__(self, run: Pass, limit: int) -> None:
        self.run, self.limit = run, limit
        self._recipes: dict[Hashable, list[Recipe]] = {}
        self._recordings: dict[Hashable, Recording] = {}

    def __call__(
        self, clean: Tensor, condition: Condition, random: Randomness, turn: Turn
    ) -> Figures:
        kind = (clean.shape, turn)
        has_room = kind in self._recordings or len(self._recordings) < self.limit
        if kind not in self._recipes or not has_room:
            random.history.clear()
            figures = self.run(clean, condition, random, turn)
            self._recipes[kind] = random.history
            return figures
        given = [clean, *condition.values(), *map(random.draw, self._recipes[kind])]
        if kind not in self._recordings:
            inputs, first_draw = [x.clone() for x in given], 1 + len(condition)
            own_condition = dict(zip(condition, inputs[1:first_draw], strict=True))
            graph, figures = self._record(
                lambda: self.run(inputs[0], own_condition, Predrawn(inputs[first_draw:]), turn)
            )
            self._recordings[kind] = Recording(graph, inputs, figures)
        recording = self._recordings[kind]
        for own, new in zip(recording.inputs, given, strict=True):
            own.copy_(new)
        recording.graph.replay()
        return {name: value.clone() for name, value in recording.figures.items()}

    def _record(self, run: Callable[[], Figures]) -> tuple[Any, Figures]:
        # Graphs run one at a time and their figures are copied at once, so they can share memory.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            return graph, run()

    def release(self) -> bool:
        """Give back the graphs' memory, which nothing else can use. Say whether they held any."""
        held = bool(self._recordings)
        self._recordings.clear()
        return held
