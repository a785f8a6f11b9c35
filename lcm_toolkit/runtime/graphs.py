"""Compilation by region, and CUDA graphs: the two ways to stop paying for Python and launches."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

FEW_BLOCKS = 20
KEPT_GRAPHS = 8
WARM_UP_CALLS = 2


def compile_regions(network: nn.Module) -> None:
    """Compile the repeated blocks. Alike ones share their code, which keeps compiling short.

    A network of few blocks is compiled whole: that is as quick, and saves a dispatch per block.
    """
    blocks = [x for x in network.modules() if isinstance(x, ResnetBlock2D | BasicTransformerBlock)]
    for region in blocks if len(blocks) > FEW_BLOCKS else [network]:
        region.compile(dynamic=False, options={"conv_1x1_as_mm": True})


def room_for_regions() -> AbstractContextManager:
    """One kind of block has a variant per width and size: far more than dynamo's usual eight."""
    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024)


def recomputed(function: Callable, *arguments: Any) -> Any:
    """Gradient checkpointing for code that uses no random numbers, which a graph can hold."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    gc.collect()  # an older graph that was collected during the capture would spoil it
    # A failed capture leaves its own stream current, which the first context undoes.
    own_stream = torch.cuda.stream(torch.cuda.current_stream())
    with own_stream, torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        yield


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    output: Any


class Replayed:
    """Runs a function as one CUDA graph per input shape. On other devices it just calls it.

    The function must not wait for the device, and its non-tensor arguments must be hashable.
    """

    def __init__(self, function: Callable, device: torch.device) -> None:
        self.function, self.device = function, device
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.device.type != "cuda":
            return self.function(*args, **kwargs)
        with torch.cuda.device(self.device):
            return self.replay(*args, **kwargs)

    def replay(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        key = (
            str(structure),
            *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves),
        )
        if key not in self._recordings:
            with torch.inference_mode(False), torch.no_grad():  # later calls may be in either mode
                inputs = [
                    x.to(self.device, copy=True) if isinstance(x, Tensor) else x for x in leaves
                ]
                own_args, own_kwargs = pytree.tree_unflatten(inputs, structure)
                graph, output = self._record(lambda: self.function(*own_args, **own_kwargs))
            self._recordings[key] = Recording(graph, inputs, output)
            if len(self._recordings) > KEPT_GRAPHS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recording = self._recordings[key]
        for own, given in zip(recording.inputs, leaves, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
        recording.graph.replay()
        # The next replay writes to the same memory, so callers get copies.
        return pytree.tree_map_only(Tensor, Tensor.clone, recording.output)

    def _record(self, call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_CALLS):  # compiles and autotunes, which a capture forbids
                call()
        torch.cuda.current_stream().wait_stream(side)
        # Graphs run one at a time and their outputs are copied at once, so they can share memory.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        with capturing(graph, pool):
            output = call()
        return graph, output
