"""Building the fast form of a U-Net or VAE: a weight-sharing copy with its blocks rewritten."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.upsampling import Upsample2D
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lcm_toolkit.console import say
from lcm_toolkit.errors import first_line
from lcm_toolkit.runtime.cpu.kernels import use_cpu_kernels
from lcm_toolkit.runtime.precision import stochastically_rounded
from lcm_toolkit.runtime.rewriter import Rewriter
from lcm_toolkit.runtime.rewrites.layers import (
    FoldedUpsample,
    FusedAttention,
    folded,
    pack_projections,
    stacked,
)
from lcm_toolkit.runtime.rewrites.low_rank import LowRankConv, LowRankLinear, low_rank
from lcm_toolkit.runtime.sharing import shallow_copy
from lcm_toolkit.runtime.watch import has_plain_weights, storage_address
lazy from lcm_toolkit.runtime.rewrites.fused_layers import fused, project_time_once
lazy from lcm_toolkit.runtime.rewrites.fused_ops import GatedGelu


@cache
def can_fuse(device: torch.device) -> bool:
    """Only a real launch tells: Triton needs a C compiler and Python's headers."""
    if device.type != "cuda":
        return False
    try:
        with torch.cuda.device(device):
            GatedGelu.apply(torch.ones(1, 2, device=device))
    except Exception as error:  # its compilers and its driver share no error
        say(f"Triton cannot run here ({first_line(error)}); going on with torch's slower kernels.")
        return False
    return True


def _geometry(layer: nn.Module) -> list[Any]:
    names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    return [getattr(layer, name, None) for name in names]


class Fuser(Rewriter):
    """Live weights stay the very same parameters. All others are taken to be constant.

    Those are held in `dtype`, stacked and folded, and LoRAs among them are merged. The copies of
    one Fuser share the weights that it derives. A quantised network is left as it is.
    """

    can_fuse = staticmethod(can_fuse)

    def __init__(self, *args: Any, channels_last: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        # The addresses of the storages whose later edits its copies would not see.
        self.copied: set[int] = set()
        self._derived: dict[tuple[int, ...], tuple[Any, nn.Parameter]] = {}

    @staticmethod
    def place(network: Any, device: torch.device, constant: bool = False) -> Any:
        if not has_plain_weights(network):
            return network.to(device)
        network.to(device, memory_format=torch.channels_last)
        if constant:
            pack_projections(network)
        return network

    def rewrite(self, network: nn.Module) -> Any:
        return self._copy(network) if has_plain_weights(network) else network

    def for_training(self, network: nn.Module) -> Any:
        network = super().for_training(network)
        if next(network.parameters()).device.type == "cpu" and has_plain_weights(network):
            use_cpu_kernels(network, self.dtype)
        return network

    @torch.no_grad()
    def _copy(self, module: nn.Module) -> Any:
        if isinstance(module, LoraLayer):
            return self._adapted(module)
        own = shallow_copy(module, self._held)
        own._modules = {k: x if x is None else self._copy(x) for k, x in module._modules.items()}
        if isinstance(own, BasicTransformerBlock):
            if self._is_plain(own.attn1) and not own.only_cross_attention:
                own.attn1 = FusedAttention(own.attn1, self._stacked, self.kernel, False)
            if self._is_plain(own.attn2):
                own.attn2 = FusedAttention(own.attn2, self._stacked, self.kernel, True)
        if isinstance(own, Upsample2D):
            return self._folded(own)
        if self.fuse and isinstance(own, UNet2DConditionModel):
            project_time_once(own, self._derive, self.live)
        return fused(own) if self.fuse else own

    def _held(self, weight: Tensor) -> Any:
        if weight in self.live:
            return weight
        held = weight.detach().to(self.dtype)
        held = (
            held.contiguous(memory_format=self._layout) if weight.ndim == 4 else held.contiguous()
        )
        if storage_address(held) != storage_address(weight):
            self.copied.add(storage_address(weight))
        return nn.Parameter(held, False)

    def _derive(self, make: Callable[..., Tensor], *sources: Tensor) -> nn.Parameter:
        key = tuple(source.data_ptr() for source in sources)
        if key not in self._derived:  # the sources are kept, so that no address is used again
            self._derived[key] = (sources, nn.Parameter(make(*sources).to(self.dtype), False))
            self.copied.update(map(storage_address, sources))
        return self._derived[key][1]

    def _adapted(self, layer: Any) -> nn.Module:
        """Variants such as DoRA stay peft's own."""
        adapters = [] if layer.disable_adapters or layer.merged else layer.active_adapters
        adapters = [name for name in adapters if name in layer.lora_A]
        base = layer.get_base_layer()
        is_linear = type(base) in (nn.Linear, nn.Conv2d) and all(
            _geometry(layer.lora_A[name]) == _geometry(base)
            and not (name in layer.lora_variant or layer.lora_bias[name])
            for name in adapters
        )
        if not is_linear or (layer.disable_adapters and layer.merged):
            return layer
        plain = shallow_copy(base, self._held)
        factors = [
            (layer.lora_A[x].weight, layer.lora_B[x].weight, layer.scaling[x]) for x in adapters
        ]
        if factors and factors[0][0] in self.live:
            return low_rank(plain, *factors[0])
        if factors:
            merged = base.weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for down, up, scale in factors:
                merged.flatten(1).addmm_(
                    up.float().flatten(1), down.float().flatten(1), alpha=scale
                )
                self.copied.update(map(storage_address, (base.weight, down, up)))
            plain.weight = self._held(stochastically_rounded(merged, self.dtype))
        return plain

    def _is_plain(self, attention: Any) -> bool:
        if attention is None or not isinstance(attention.processor, AttnProcessor2_0):
            return False
        norms = (attention.group_norm, attention.norm_cross, attention.norm_q, attention.norm_k)
        extras = (*norms, attention.spatial_norm, attention.residual_connection)
        is_bare = isinstance(attention.to_out[1], nn.Dropout | nn.Identity) and not any(extras)
        return (
            is_bare
            and attention.rescale_output_factor == 1
            and all(
                type(x) in (nn.Linear, LowRankLinear)
                and x.bias is None
                and x.weight not in self.live
                for x in (attention.to_q, attention.to_k, attention.to_v)
            )
        )

    def _stacked(self, *layers: Any) -> nn.Module:
        weight = self._derive(stacked, *(x.weight for x in layers))
        if isinstance(layers[0], LowRankLinear):
            downs, ups = [x.downs[0] for x in layers], [x.ups[0] for x in layers]
            return LowRankLinear(weight, None, downs, ups, layers[0].scale)
        linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        linear.weight = weight
        return linear

    def _folded(self, upsample: Any) -> nn.Module:
        conv: Any = getattr(upsample, "conv", None)
        conv = conv.base if isinstance(conv, LowRankConv) else conv
        doubles = upsample.interpolate and upsample.norm is None and type(conv) is nn.Conv2d
        if not doubles or conv.weight in self.live:
            return upsample
        if _geometry(conv) != [(3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"]:
            return upsample
        return FoldedUpsample(upsample, self._derive(self._in_parts, conv.weight), conv.bias)

    def _in_parts(self, weight: Tensor) -> Tensor:
        """Folded whole, its fp32 intermediates would be the peak of loading a model."""
        parts = [folded(part).to(self.dtype) for part in weight.split(64)]
        return torch.cat(parts, dim=1).contiguous(memory_format=torch.channels_last)
