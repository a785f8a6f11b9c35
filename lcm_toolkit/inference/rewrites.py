"""A network's streamlined twin: the same function in fewer and larger operations.

The original is left as it is, and so stays the one that is saved, offloaded or given LoRAs.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.upsampling import Upsample2D
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def _frozen(tensor: Tensor, dtype: torch.dtype) -> nn.Parameter:
    layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    return nn.Parameter(tensor.detach().to(dtype).contiguous(memory_format=layout), False)


class FoldedUpsample(nn.Module):
    """Nearest-neighbour doubling and a 3x3 convolution, as one transposed 4x4 convolution.

    Each output pixel sees just 2x2 distinct inputs, so this takes 4/9 of the arithmetic.
    """

    def __init__(self, upsample: Any) -> None:
        super().__init__()
        self.plain = upsample
        padded = functional.pad(upsample.conv.weight.float(), (1, 1, 1, 1))
        rows = padded[:, :, 1:] + padded[:, :, :-1]
        summed = rows[..., 1:] + rows[..., :-1]
        self.weight = _frozen(summed.flip(2, 3).transpose(0, 1), upsample.conv.weight.dtype)

    def forward(self, hidden_states: Tensor, output_size: tuple[int, int] | None = None) -> Tensor:
        if output_size is not None:  # odd sizes are not plain doubling
            return self.plain(hidden_states, output_size)
        bias = self.plain.conv.bias
        return functional.conv_transpose2d(hidden_states, self.weight, bias, stride=2, padding=1)


class FusedAttention(nn.Module):
    """Self-attention with one projection, or cross-attention that projects its text only once."""

    def __init__(self, attention: Any, kernel: Kernel, reads_text: bool) -> None:
        super().__init__()
        self.heads, self.kernel, self.to_out = attention.heads, kernel, attention.to_out[0]
        self.to_q = attention.to_q if reads_text else None
        fused = [attention.to_q, attention.to_k, attention.to_v][reads_text:]
        self.weight = nn.Parameter(torch.cat([layer.weight for layer in fused]), False)
        self.text_keys_and_values = torch.empty(0)

    def read_text(self, text: Tensor) -> None:
        self.text_keys_and_values = functional.linear(text, self.weight)

    def forward(self, hidden_states: Tensor, **unused: Any) -> Tensor:
        if self.to_q is None:
            parts = functional.linear(hidden_states, self.weight).chunk(3, dim=-1)
        else:
            parts = (self.to_q(hidden_states), *self.text_keys_and_values.chunk(2, dim=-1))
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return self.to_out(self.kernel(*heads).transpose(1, 2).flatten(2))


def _is_plain(attention: Any) -> bool:
    if attention is None or not isinstance(attention.processor, AttnProcessor2_0):
        return False
    projections = (attention.to_q, attention.to_k, attention.to_v)
    extras = (attention.group_norm, attention.norm_cross, attention.norm_q, attention.norm_k)
    return not any(extras) and all(type(p) is nn.Linear and p.bias is None for p in projections)


def _merged(layer: Any, dtype: torch.dtype) -> nn.Module | None:
    """A LoRA layer as a plain one, summed in fp32; None for variants such as DoRA."""
    adapters = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    adapters = [name for name in adapters if name in layer.lora_A]
    unusual = any(name in layer.lora_variant or layer.lora_bias[name] for name in adapters)
    if unusual or (layer.disable_adapters and layer.merged):
        return None
    plain = _copied(layer.get_base_layer(), dtype)
    weight = plain.weight.float()
    for name in adapters:
        up, down = (
            factor[name].weight.float().flatten(1) for factor in (layer.lora_B, layer.lora_A)
        )
        weight = weight + layer.scaling[name] * (up @ down).view(weight.shape)
    plain.weight = _frozen(weight, dtype)
    return plain


def _copied(module: nn.Module, dtype: torch.dtype) -> Any:
    """One module with containers of its own. Weights are shared where nothing changes them."""
    twin = copy.copy(module)
    vars(twin).update(
        {k: copy.copy(v) for k, v in vars(module).items() if type(v) in (dict, OrderedDict)}
    )
    for name, parameter in module._parameters.items():
        twin._parameters[name] = None if parameter is None else _frozen(parameter, dtype)
    return twin


@torch.no_grad()
def streamlined(module: nn.Module, dtype: torch.dtype, kernel: Kernel) -> Any:
    if isinstance(module, LoraLayer):
        return _merged(module, dtype) or module
    twin = _copied(module, dtype)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else streamlined(child, dtype, kernel)
    if isinstance(twin, BasicTransformerBlock):
        if _is_plain(twin.attn1) and not twin.only_cross_attention:
            twin.attn1 = FusedAttention(twin.attn1, kernel, reads_text=False)
        if _is_plain(twin.attn2):
            twin.attn2 = FusedAttention(twin.attn2, kernel, reads_text=True)
    if isinstance(twin, Upsample2D) and twin.interpolate and twin.norm is None:
        conv = getattr(twin, "conv", None)
        if type(conv) is nn.Conv2d and (conv.kernel_size, conv.padding_mode) == ((3, 3), "zeros"):
            return FoldedUpsample(twin)
    return twin
