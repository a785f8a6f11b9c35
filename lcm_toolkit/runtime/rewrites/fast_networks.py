"""A pipeline's networks in their fast form, rebuilt whenever the originals change."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.samplers import sample as sample_along
from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule, lcm_schedule
from lcm_toolkit.pipelines.scheduling_flow_map import split_output
from lcm_toolkit.runtime.attention import kernel_for
from lcm_toolkit.runtime.cpu.packed_layers import pack_layers, repays_packing
from lcm_toolkit.runtime.graphs import Replayed, compile_regions
from lcm_toolkit.runtime.precision import has_bf16
from lcm_toolkit.runtime.rewrites.fuser import Fuser, can_fuse
from lcm_toolkit.runtime.rewrites.layers import FusedAttention
from lcm_toolkit.runtime.watch import Watch, has_global_effects, is_understood, make_watchable


class Fast(Protocol):
    # The addresses of the weights that it holds copies of.
    copied: set[int]


class Derived[T: Fast]:
    """Something built from a network, and kept for as long as that network stays the same."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build = build
        self._kept: tuple[nn.Module, Watch, T] | None = None

    def fresh(self) -> Derived[T]:
        return Derived(self._build)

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
        packs = repays_packing(unet, self.dtype)
        fuser = Fuser(self.dtype, kernel, fuse, channels_last=not packs)
        self.network, self.copied = fuser.rewrite(unet), fuser.copied
        fused = (module for module in self.network.modules() if isinstance(module, FusedAttention))
        self._text_readers = [module for module in fused if module.to_q is not None]
        if packs:
            self.copied |= pack_layers(self.network)
        elif compiled and self.device.type != "cuda":
            compile_regions(self.network)
        self.step = Replayed(self._step, unet.device)

    def read_text(self, text: Tensor) -> None:
        for layer in self._text_readers:
            layer.read_text(text)

    def __call__(self, sample: Tensor, timestep: Tensor, **conditions: Any) -> Tensor:
        """Needs `read_text` first."""
        sample = sample.contiguous(memory_format=torch.channels_last)
        return self.network(sample, timestep, **conditions, return_dict=False)[0]

    def _step(self, sample: Tensor, timestep: Tensor, **conditions: Any) -> Tensor:
        self.read_text(conditions["encoder_hidden_states"])
        return self(sample, timestep, **conditions).contiguous()


def overflows_fp16(vae: Any) -> bool:
    return vae.dtype == torch.float16 and vae.config.force_upcast


class FastAutoencoder:
    def __init__(self, vae: Any, compiled: bool, widen: bool, encodes: bool = False) -> None:
        """With `widen`, compute in a type that has fp32's range, as stock SDXL pipelines do."""
        self.device, self.dtype = vae.device, vae.dtype
        if widen and overflows_fp16(vae):
            self.dtype = torch.bfloat16 if has_bf16(vae.device) else torch.float32
        fuse, packs = compiled and can_fuse(vae.device), repays_packing(vae, self.dtype)
        fuser = Fuser(self.dtype, fuse=fuse, channels_last=not packs)
        self.network, self.copied = fuser.rewrite(vae), fuser.copied
        if not encodes:
            self.network.encoder = None
        if packs:
            self.copied |= pack_layers(self.network)
        elif compiled and self.device.type != "cuda":
            for half in filter(None, (self.network.encoder, self.network.decoder)):
                compile_regions(half)
        self.decode = Replayed(self, vae.device)

    def __call__(self, latents: Tensor) -> Tensor:
        latents = latents.to(self.dtype, memory_format=torch.channels_last)
        return self.network.decode(latents, return_dict=False)[0]


class Sampler:
    """From noise to pixels with no wait for the device, and so one CUDA graph."""

    def __init__(
        self, unet: FastUNet, decoder: FastAutoencoder, scheduler: Any, scale: float
    ) -> None:
        self.networks, self._scale, device = (unet, decoder), scale, unet.device
        self._config, self._signal = _step_config(scheduler), scheduler.alphas_cumprod.clone()
        self.run = Replayed(partial(_sample, unet, decoder, lcm_schedule(scheduler), scale), device)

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
    decoder: FastAutoencoder,
    schedule: NoiseSchedule,
    scale: float,
    noises: Tensor,
    timesteps: list[int],
    conditions: dict[str, Any],
    output: str,
) -> tuple[Tensor, Tensor]:
    """Return latents, pixels in [-1, 1] or bytes, and whether each stage stayed finite."""
    text = conditions["encoder_hidden_states"]

    grid = schedule.points(schedule.levels[timesteps])
    starts, kind = iter(grid), schedule.config["prediction_type"]

    def denoise(x: Tensor, t: Tensor, end: Tensor) -> Estimate:
        start: Any = next(starts)  # its numbers cost no kernels
        timestep = torch.full((len(x),), round(start.timestep), device=x.device)
        predicted = unet(x.to(text.dtype), timestep, **conditions).float()
        return Estimate(*split_output(kind, predicted, x, start.alpha, start.sigma))

    unet.read_text(text)
    latents = sample_along(denoise, schedule, noises.float(), grid)
    result = latents.to(text.dtype) if output == "latents" else decoder(latents / scale)
    pooled = conditions.get("added_cond_kwargs", {}).get("text_embeds", text)
    finite = torch.stack([stage.isfinite().all() for stage in (text, pooled, latents, result)])
    return (to_uint8(result) if output == "bytes" else result).contiguous(), finite


def to_uint8(pixels: Tensor) -> Tensor:
    """From [-1, 1] to PIL's layout."""
    return (pixels.float() * 127.5 + 127.5).clamp(0, 255).round().byte().permute(0, 2, 3, 1)
