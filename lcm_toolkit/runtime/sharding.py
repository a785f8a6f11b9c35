"""FSDP2: each process holds one slice of every trainable weight.

The optimiser and the moving average work on those slices as on ordinary tensors. Every function
here also takes unsharded weights, and then does nothing special.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


def shard(network: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Shard block by block, moving only this process's slices to the device."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for module in (*blocks, network):
        # Gathered weights must never outlive a pass, or an update would miss them.
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


def is_sharded(weight: Tensor) -> bool:
    return isinstance(weight, DTensor)


def own_slice(weight: Tensor) -> Tensor:
    """A view that updates `weight` in place."""
    weight = weight.detach()
    return weight.to_local() if isinstance(weight, DTensor) else weight


def gathered(part: Tensor, weight: Tensor) -> Tensor:
    """Put together, on the CPU, a tensor sliced like `weight`. All processes must call it."""
    if isinstance(weight, DTensor) and part.ndim:
        mesh, places = weight.device_mesh, weight.placements
        slices = DTensor.from_local(part, mesh, places, shape=weight.shape, stride=weight.stride())
        part = slices.full_tensor()
    return part.detach().cpu()


def sliced(whole: Tensor, weight: Tensor) -> Tensor:
    """This process's part of a tensor that is shaped like `weight`."""
    if not isinstance(weight, DTensor) or not whole.ndim:
        return whole
    return distribute_tensor(
        whole, weight.device_mesh, weight.placements, src_data_rank=None
    ).to_local()
