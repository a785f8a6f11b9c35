"""Between pixels in [-1, 1] and the space that a family's U-Net works in."""

import torch
from torch import Tensor
from torchvision.transforms.functional import rgb_to_grayscale

from lcm_toolkit.models.families import Family

PIXELS_PER_CALL = 1024 * 1024


class Autoencoder:
    """The family's VAE, always in fp32 since SDXL's overflows fp16; the identity for pixels."""

    def __init__(self, family: Family, device: torch.device) -> None:
        self.device, self.downscale = device, family.downscale
        self.channels = family.skeleton.config.in_channels
        self.vae = None
        if family.image_components:
            self.vae = family.source.load("vae").to(device, memory_format=torch.channels_last)
            config = self.vae.config
            self.centre = torch.tensor(config.latents_mean or [0.0], device=device).view(-1, 1, 1)
            spread = torch.tensor(config.latents_std or [1.0], device=device).view(-1, 1, 1)
            self.scale = config.scaling_factor / spread

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the latents."""
        pixels = pixels.to(self.device)
        if self.vae is None:
            if self.channels == 1:
                pixels = rgb_to_grayscale(pixels)
            return pixels, torch.zeros_like(pixels[:, :1, :1, :1])
        posteriors = [self.vae.encode(part).latent_dist for part in _split(pixels, 1)]
        mean = torch.cat([posterior.mean for posterior in posteriors])
        spread = torch.cat([posterior.std for posterior in posteriors])
        return (mean - self.centre) * self.scale, spread * self.scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        if self.vae is None:
            return latents
        latents = latents.to(self.device) / self.scale + self.centre
        return torch.cat([self.vae.decode(part).sample for part in _split(latents, self.downscale)])


def _split(images: Tensor, downscale: int) -> tuple[Tensor, ...]:
    """Bound the VAE's activations, which dwarf its weights."""
    pixels = images.shape[-2] * images.shape[-1] * downscale**2
    images = images.contiguous(memory_format=torch.channels_last)
    return images.split(max(1, PIXELS_PER_CALL // pixels))
