"""Sampling for models that were trained from scratch, on pixels or latents."""

import difflib
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .few_step import exclusive, save_with_code, student_call
from .scheduling_few_step import training_of


def class_numbers(names: list[str], classes: list[str]) -> Tensor:
    """The empty name, which means no class, comes after all others."""
    numbers = {name: number for number, name in enumerate([*classes, ""])}
    for name in names:
        if name not in numbers:
            close = difflib.get_close_matches(str(name), classes, n=5, cutoff=0)
            raise ValueError(f"There is no class {name!r}; the closest are {', '.join(close)}")
    return torch.tensor([numbers[name] for name in names])


# Every family's has this name: diffusers loads all local custom pipelines into one module, and
# refuses a module with two.
class FewStepPipeline(DiffusionPipeline):
    """`unet` is a U-Net or a SiT."""

    _optional_components = ["vae"]  # noqa: RUF012 (as diffusers declares it)
    model_cpu_offload_seq = "unet->vae"
    unet: Any
    scheduler: Any
    vae: Any

    def __init__(self, unet: Any, scheduler: Any, vae: Any = None) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, vae=vae)

    @property
    def classes(self) -> list[str]:
        return training_of(self.scheduler).get("classes", [])

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | list[str] | None = None,
        batch_size: int = 1,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        generator: Any = None,
        output_type: str = "pil",
    ) -> ImagePipelineOutput:
        """Generate `batch_size` images for each of the classes that `prompt` names.

        `guidance_scale` above 1 is classifier-free guidance, on top of any in the weights.
        """
        training, device, config = (
            training_of(self.scheduler),
            self._execution_device,
            self.unet.config,
        )
        scale = training["sampling_guidance"] if guidance_scale is None else guidance_scale
        if not self.classes and (prompt or scale > 1):
            raise ValueError("This model has no classes, so it takes no prompt or guidance_scale")
        names = prompt if isinstance(prompt, list) else [prompt or ""]
        labels = class_numbers(names, self.classes).repeat_interleave(batch_size).to(device)
        shape = (len(labels), config.in_channels, config.sample_size, config.sample_size)
        sample = randn_tensor(shape, generator, device) * self.scheduler.init_noise_sigma
        steps = training["steps"] if num_inference_steps is None else num_inference_steps
        with exclusive(self), student_call(self):
            self.scheduler.set_timesteps(steps, device)
            for timestep in self.progress_bar(self.scheduler.timesteps):
                output = self._output(sample, timestep, labels, scale)
                sample = self.scheduler.step(output, timestep, sample, generator).prev_sample
            if self.vae is not None and output_type != "latent":
                sample = self._decoded(sample)
        return ImagePipelineOutput(VaeImageProcessor().postprocess(sample, output_type))

    def _output(self, sample: Tensor, timestep: Tensor, labels: Tensor, scale: float) -> Tensor:
        given = self.scheduler.scale_model_input(sample, timestep).to(self.unet.dtype)
        if scale > 1:
            given = torch.cat([given, given])
            labels = torch.cat([torch.full_like(labels, len(self.classes)), labels])
        classes = labels if self.classes else None
        output = self.unet(given, timestep, None, class_labels=classes).sample.float()
        return output[: len(sample)].lerp(output[len(sample) :], scale) if scale > 1 else output

    def _decoded(self, latents: Tensor) -> Tensor:
        config = self.vae.config
        mean = latents.new_tensor(config.latents_mean or [0.0]).view(-1, 1, 1)
        std = latents.new_tensor(config.latents_std or [1.0]).view(-1, 1, 1)
        mean = mean + training_of(self.scheduler).get("latent_shift", 0)
        latents = latents * std / config.scaling_factor + mean
        return self.vae.decode(latents.to(self.vae.dtype)).sample

    def save_pretrained(self, save_directory: Any, **options: Any) -> None:
        save_with_code(self, save_directory, **options)
