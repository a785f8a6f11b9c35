"""A CUDA graph's behaviour on a CPU: it replays kernels on fixed memory, and never runs Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# What would make the host wait for a GPU, or copy a tensor from it. A recording forbids both.
FORBIDDEN = {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "lift_fresh"}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in FORBIDDEN, function
        # Aliases, since a tensor's own shape may be changed in place later.
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or torch.Tag.inplace_view in function.tags):
            self.calls.append(
                (function, inputs, tree_map_only(torch.Tensor, torch.Tensor.detach, result))
            )
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        if self.replays == 1:  # unlike a real recording, this one has already run
            return
        for function, (args, kwargs), kept in self.calls:
            pairs = zip(tree_leaves(kept), tree_leaves(function(*args, **kwargs)), strict=True)
            for old, new in pairs:
                if torch.is_tensor(old) and not old._is_zerotensor():
                    old.copy_(new)


def record(run):
    with Graph() as graph:
        return graph, run()
