"""Frozen weights in 8 bits, through torchao. The arithmetic stays in the compute type."""

import warnings
from collections.abc import Iterable

from torch import nn
lazy from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

# Adapters are merged into the teacher's own weights, never into these.
warnings.filterwarnings("ignore", "TorchaoLoraLinear was instantiated without")


def quantised_layers(blocks: Iterable[nn.Module]) -> list[nn.Linear]:
    """Those outside the repeated blocks are few, and the most sensitive."""
    return [x for block in blocks for x in block.modules() if isinstance(x, nn.Linear)]


def quantise(blocks: Iterable[nn.Module], kind: str) -> None:
    """With a scale for each output channel."""
    for layer in quantised_layers(blocks):
        quantize_(layer, Int8WeightOnlyConfig() if kind == "int8" else Float8WeightOnlyConfig())
