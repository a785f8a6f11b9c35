"""A pipeline's networks in their fast form, rebuilt whenever the originals change."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.samplers import jump_and_renoise
from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule
from lcm_toolkit.runtime.attention import kernel_for
from lcm_toolkit.runtime.graphs import Replayed, compile_regions
from lcm_toolkit.runtime.packed_layers import pack_layers, repays_packing
from lcm_toolkit.runtime.precision import has_bf16
from lcm_toolkit.runtime.rewrites import FusedAttention
from lcm_toolkit.runtime.twins import Streamliner, can_fuse
from lcm_toolkit.runtime.watch import Watch, has_global_effects, is_understood, make_watchable


class Fast(Protocol):
    # The addresses of the weights that it holds copies of.
    copied: set[int]


class Derived[T: Fast]:
    """Something built from a network, and kept for as long as that network stays the same."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build = build
        self._kept: tuple[nn.Module, Watch, T] | None = None

    def of(self, network: Any) -> T | None:
        """None for a network that must run as it is."""
        if has_global_effects(next(network.parameters()).device):
            return None
        if self._kept is None or self._kept[0] is not network or self._kept[1].changed():
            self._kept = None  # frees the old one first
            if not is_understood(network):
                return None
            with torch.inference_mode(False), torch.no_grad():
                make_watchable(network)
                built = self._build(network)
                self._kept = (network, Watch(network, built.copied), built)
        return self._kept[2]


class FastTextEncoder:
    def __init__(self, encoder: Any) -> None:
        self.forward = Replayed(encoder.forward, encoder.device)
        self.copied: set[int] = set()


class FastUNet:
    def __init__(self, unet: Any, attention: str, compiled: bool) -> None:
        self.device, self.dtype = unet.device, unet.dtype  # each asking walks the whole network
        kernel = kernel_for(unet, attention, self.device, self.dtype)
        fuse = compiled and can_fuse(unet.device)
        streamliner = Streamliner(self.dtype, kernel, fuse)
        self.twin, self.copied = streamliner.twin(unet), streamliner.copied
        fused = (module for module in self.twin.modules() if isinstance(module, FusedAttention))
        self._text_readers = [module for module in fused if module.to_q is not None]
        if repays_packing(unet, self.dtype):
            self.copied |= pack_layers(self.twin)
        elif compiled and self.device.type != "cuda":
            compile_regions(self.twin)
        self.step = Replayed(self._step, unet.device)

    def read_text(self, text: Tensor) -> None:
        for layer in self._text_readers:
            layer.read_text(text)

    def __call__(self, sample: Tensor, timestep: Tensor, **conditions: Any) -> Tensor:
        """Needs `read_text` first."""
        sample = sample.contiguous(memory_format=torch.channels_last)
        return self.twin(sample, timestep, **conditions, return_dict=False)[0]

    def _step(self, sample: Tensor, timestep: Tensor, **conditions: Any) -> Tensor:
        self.read_text(conditions["encoder_hidden_states"])
        return self(sample, timestep, **conditions).contiguous()


def overflows_fp16(vae: Any) -> bool:
    return vae.dtype == torch.float16 and vae.config.force_upcast


class FastDecoder:
    def __init__(self, vae: Any, compiled: bool, widen: bool) -> None:
        """With `widen`, compute in a type that has fp32's range, as stock SDXL pipelines do."""
        self.device, self.dtype = vae.device, vae.dtype
        if widen and overflows_fp16(vae):
            self.dtype = torch.bfloat16 if has_bf16(vae.device) else torch.float32
        streamliner = Streamliner(self.dtype, fuse=compiled and can_fuse(vae.device))
        self.twin, self.copied = streamliner.twin(vae), streamliner.copied
        self.twin.encoder = None
        if repays_packing(vae, self.dtype):
            self.copied |= pack_layers(self.twin)
        elif compiled and self.device.type != "cuda":
            compile_regions(self.twin.decoder)
        self.decode = Replayed(self, vae.device)

    def __call__(self, latents: Tensor) -> Tensor:
        latents = latents.to(self.dtype, memory_format=torch.channels_last)
        return self.twin.decode(latents, return_dict=False)[0]


class Sampler:
    """From noise to pixels with no wait for the device, and so one CUDA graph."""

    def __init__(self, unet: FastUNet, decoder: FastDecoder, scheduler: Any, scale: float) -> None:
        self.twins, self._scale, device = (unet, decoder), scale, unet.device
        self._config, self._signal = _step_config(scheduler), scheduler.alphas_cumprod.clone()
        schedule = NoiseSchedule(self._config, self._signal.sqrt(), (1 - self._signal).sqrt())
        self.run = Replayed(partial(_sample, unet, decoder, schedule.to(device), scale), device)

    def follows(self, scheduler: Any, scale: float) -> bool:
        signal = scheduler.alphas_cumprod.to(self._signal)
        is_same = (_step_config(scheduler), scale) == (self._config, self._scale)
        return is_same and torch.equal(signal, self._signal)


def _step_config(scheduler: Any) -> dict[str, Any]:
    """By attribute, as the scheduler reads it: setting one leaves the item as it was."""
    names = ("prediction_type", "clip_sample", "clip_sample_range")
    return {name: getattr(scheduler.config, name) for name in names}


def _sample(
    unet: FastUNet,
    decoder: FastDecoder,
    schedule: NoiseSchedule,
    scale: float,
    noises: Tensor,
    visited: list[int],
    conditions: dict[str, Any],
    output: str,
) -> tuple[Tensor, Tensor]:
    """Return latents, pixels in [-1, 1] or bytes, and whether each stage stayed finite."""
    text = conditions["encoder_hidden_states"]

    def denoise(noisy: Tensor, timesteps: Tensor) -> Estimate:
        predicted = unet(noisy.to(text.dtype), timesteps, **conditions)
        return schedule.estimate(predicted.float(), noisy, timesteps)

    unet.read_text(text)
    latents = jump_and_renoise(denoise, schedule, noises.float(), visited)
    result = latents.to(text.dtype) if output == "latents" else decoder(latents / scale)
    pooled = conditions.get("added_cond_kwargs", {}).get("text_embeds", text)
    finite = torch.stack([stage.isfinite().all() for stage in (text, pooled, latents, result)])
    if output == "bytes":
        levels = (result.float() * 127.5 + 127.5).clamp(0, 255).round()
        result = levels.to(torch.uint8).permute(0, 2, 3, 1)
    return result.contiguous(), finite
