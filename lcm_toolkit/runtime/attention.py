"""Attention kernels: torch's SDPA, or xformers where it runs and is faster."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
lazy import xformers.ops

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.runtime.precision import synchronize

type Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def xformers_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Takes SDPA's layout (batch, heads, tokens, width); xformers puts tokens before heads."""
    inputs = (x.transpose(1, 2) for x in (query, key, value))
    return xformers.ops.memory_efficient_attention(*inputs).transpose(1, 2)


class _SwapKernel(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and kwargs.get("attn_mask") is None:
            return xformers_attention(*args)
        return func(*args, **kwargs)


class XformersProcessor(AttnProcessor2_0):
    """diffusers' standard processor with only the kernel exchanged."""

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Tensor:
        with _SwapKernel():
            return super().__call__(
                attn, hidden_states, encoder_hidden_states, attention_mask, temb
            )


def _seconds(kernel: Callable, width: int, device: torch.device, dtype: torch.dtype) -> float:
    """Time a self-attention of Stable Diffusion's largest size, leaving the random state alone."""
    ramp = torch.linspace(-1, 1, 4096 * 8 * width, device=device, dtype=dtype)
    tokens = ramp.view(1, 4096, 8, width).transpose(1, 2)
    for repeats in (3, 10):  # warm up, then measure
        synchronize(device)
        started = time.perf_counter()
        for _ in range(repeats):
            kernel(tokens, tokens, tokens)
    synchronize(device)
    return time.perf_counter() - started


@cache
def choose_backend(requested: str, width: int, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve `auto` by timing both kernels. A named one that cannot run is an error."""
    if requested not in ("auto", "sdpa", "xformers"):
        raise ToolkitError(f"There is no attention {requested!r}; use auto, sdpa or xformers.")
    if requested == "sdpa":
        return requested
    try:
        if device.type != "cuda":
            raise RuntimeError("it needs a CUDA device")
        # Only a real call tells: some xformers releases import well and hold no kernel.
        seconds = _seconds(xformers_attention, width, device, dtype)
    except (ImportError, AttributeError, RuntimeError, ValueError) as error:
        if requested == "auto":
            return "sdpa"
        raise ToolkitError(
            f"xformers attention cannot run here ({first_line(error)}); use sdpa or, on a CUDA "
            "machine, install the xformers extra."
        ) from error
    sdpa = functional.scaled_dot_product_attention
    faster = requested == "xformers" or seconds < 0.95 * _seconds(sdpa, width, device, dtype)
    return "xformers" if faster else "sdpa"


def _standard_layers(network: nn.Module) -> list[Any]:
    layers = (module for module in network.modules() if isinstance(module, Attention))
    return [layer for layer in layers if isinstance(layer.processor, AttnProcessor2_0)]


def kernel_for(
    network: nn.Module, requested: str, device: torch.device, dtype: torch.dtype
) -> Kernel:
    width = next((layer.inner_dim // layer.heads for layer in _standard_layers(network)), 64)
    is_sdpa = choose_backend(requested, width, device, dtype) == "sdpa"
    return functional.scaled_dot_product_attention if is_sdpa else xformers_attention


def set_attention(network: nn.Module, kernel: Kernel) -> None:
    if kernel is xformers_attention:
        for layer in _standard_layers(network):
            layer.set_processor(XformersProcessor())
