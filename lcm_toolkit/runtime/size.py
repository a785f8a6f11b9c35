"""The sizes of network, which choose defaults, precision and kernels."""

from typing import Any, Literal

type Size = Literal["small", "medium", "large"]


def size_of(network: Any) -> Size:
    """Large starts at 200M parameters, below every pruned Stable Diffusion."""
    parameters = network.num_parameters()
    return "small" if parameters < 15e6 else "medium" if parameters < 200e6 else "large"
