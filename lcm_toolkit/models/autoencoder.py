"""Between pixels in [-1, 1] and the space that a family's network works in."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import rgb_to_grayscale

from lcm_toolkit.families import Family
from lcm_toolkit.runtime.graphs import recomputed

PIXELS_PER_CALL, TRACKED_PIXELS = 1024**2, 512**2
# What a decoder keeps for its backward pass, per pixel and outermost channel.
DECODER_NUMBERS = 32


def vae_dtype(dtype: torch.dtype) -> torch.dtype:
    """Never fp16, which SDXL's VAE overflows."""
    return torch.float32 if dtype == torch.float16 else dtype


def tracked_decoder_bytes(family: Family, resolution: int, dtype: torch.dtype) -> int:
    """The activations of the one part of a batch that is decoded with gradients at a time."""
    if not family.image_components:
        return 0
    width = family.vae_width
    return DECODER_NUMBERS * width * max(TRACKED_PIXELS, resolution**2) * vae_dtype(dtype).itemsize


class Autoencoder:
    """The family's VAE, or the identity for pixels. It takes and gives fp32."""

    def __init__(
        self,
        family: Family,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        without: Literal["encoder", "decoder"] | None = None,
    ) -> None:
        self.device, self.downscale, self.dtype = device, family.downscale, vae_dtype(dtype)
        self.channels, self.patch = family.latent_channels, family.latent_patch
        self.vae: Any = None
        # The index that adds a video VAE's axis of frames, and the one that removes it.
        self._frame, self._still = (
            np.s_[:, :, x] if family.vae_takes_frames else ... for x in (None, 0)
        )
        if family.image_components:
            vae = family.source.load("vae", self.dtype)
            if without:
                setattr(vae, without, nn.Identity())
            rewriter = family.rewriter(self.dtype, fuse=family.rewriter.can_fuse(device))
            self.vae = rewriter.rewrite(vae.to(device))
            statistics = family.latent_statistics(vae)
            self.centre, self.scale = (x.to(device).float().view(-1, 1, 1) for x in statistics)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the latents."""
        pixels = pixels.to(self.device)
        if self.vae is None:
            if self.channels == 1:
                pixels = rgb_to_grayscale(pixels)
            return pixels, torch.zeros_like(pixels[:, :1, :1, :1])
        parts = _split(pixels.to(self.dtype), 1, PIXELS_PER_CALL)
        moments = torch.cat(
            [self.vae.encode(part[self._frame]).latent_dist.parameters for part in parts]
        )[self._still]
        posterior = DiagonalGaussianDistribution(moments.float())
        mean, std = (
            functional.pixel_unshuffle(x, self.patch) for x in (posterior.mean, posterior.std)
        )
        return (mean - self.centre) * self.scale, std * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        """Gradients pass through. Of a large batch, only one part's activations live at a time."""
        if self.vae is None:
            return latents
        latents = (latents.to(self.device) / self.scale + self.centre).to(self.dtype)
        latents = functional.pixel_shuffle(latents, self.patch)
        tracked, downscale = latents.requires_grad, self.downscale // self.patch
        parts = _split(latents, downscale, TRACKED_PIXELS if tracked else PIXELS_PER_CALL)
        decode = (
            partial(recomputed, self.vae.decode) if tracked and len(parts) > 1 else self.vae.decode
        )
        return torch.cat([decode(part[self._frame]).sample for part in parts])[self._still].float()

    def checkpoint_gradients(self) -> None:
        if self.vae and self.vae._supports_gradient_checkpointing:
            self.vae.enable_gradient_checkpointing(recomputed)


def _split(images: Tensor, downscale: int, most_pixels: int) -> tuple[Tensor, ...]:
    """Bound the VAE's activations, which dwarf its weights."""
    pixels = images.shape[-2] * images.shape[-1] * downscale**2
    images = images.contiguous(memory_format=torch.channels_last)
    return images.split(max(1, most_pixels // pixels))
