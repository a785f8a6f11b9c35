"""Plain few-step text-to-image, handed to the sampler whole instead of step by step."""

from types import SimpleNamespace
from typing import Any

import torch
from diffusers import LCMScheduler, StableDiffusionPipeline, StableDiffusionXLPipeline
from diffusers.image_processor import VaeImageProcessor
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.pipelines.stable_diffusion import StableDiffusionPipelineOutput
from diffusers.pipelines.stable_diffusion_xl.pipeline_output import StableDiffusionXLPipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image

from lcm_toolkit.diffusion.samplers import TIMESTEP_SCALING
from lcm_toolkit.diffusion.schedule import PREDICTION_TYPES
from lcm_toolkit.pipelines import pipeline_sd, pipeline_sdxl
from lcm_toolkit.pipelines.few_step import call_signature, raise_if_non_finite, stock_class
from lcm_toolkit.pipelines.scheduling_few_step import FewStepScheduler
from lcm_toolkit.runtime.rewrites.fast_networks import Sampler
from lcm_toolkit.runtime.watch import has_overrides

TEXT_TO_IMAGE = (
    *(StableDiffusionPipeline, StableDiffusionXLPipeline),
    *(pipeline_sd.FewStepPipeline, pipeline_sdxl.FewStepPipeline),
)
ARGUMENTS = {
    *("prompt", "height", "width", "num_inference_steps", "guidance_scale", "generator"),
    *("num_images_per_prompt", "output_type", "return_dict"),
}
STAGES = ("text encoder", "text encoder", "U-Net", "VAE decoder")


def _defaults(pipeline_class: type) -> dict[str, Any]:
    parameters = call_signature(stock_class(pipeline_class).__call__).parameters
    return {name: parameters[name].default for name in ARGUMENTS}


def _call(pipe: Any, arguments: dict[str, Any]) -> SimpleNamespace:
    given = {name: value for name, value in arguments.items() if value is not None}
    call = SimpleNamespace(**_defaults(type(pipe)) | given)
    if not (call.height or call.width) and isinstance(pipe.unet.config.sample_size, int):
        call.height = call.width = pipe.unet.config.sample_size * pipe.vae_scale_factor
    return call


def has_plain_steps(pipe: Any) -> bool:
    """Whether it samples as an LCM and decodes as usual, so that our own loop can stand for it."""
    scheduler, processor = pipe.scheduler, pipe.image_processor
    return (
        type(scheduler) in (LCMScheduler, FewStepScheduler)
        and type(processor) is VaeImageProcessor
        and not any(map(has_overrides, (pipe, scheduler, processor)))
        and scheduler.config.timestep_scaling == TIMESTEP_SCALING
        and not scheduler.config.thresholding
        and scheduler.config.prediction_type in PREDICTION_TYPES
        and processor.config.do_normalize
        and pipe.unet.encoder_hid_proj is None
        and getattr(pipe.vae.config, "latents_mean", None) is None
        and getattr(pipe, "watermark", None) is None
    )


def is_direct(pipe: Any, arguments: dict[str, Any]) -> bool:
    """Anything else, bad input included, is left to the pipeline's own loop."""
    if pipe.plain_class not in TEXT_TO_IMAGE or not has_plain_steps(pipe):
        return False
    call = _call(pipe, arguments)
    return (
        vars(call).keys() == ARGUMENTS
        and isinstance(call.prompt, str | list)
        and all(side and side % 8 == 0 for side in (call.height, call.width))
        and (call.guidance_scale <= 1 or pipe.unet.config.time_cond_proj_dim is not None)
    )


def call_directly(pipe: Any, sampler: Sampler, arguments: dict[str, Any]) -> Any:
    call, device = _call(pipe, arguments), sampler.run.device
    conditions = conditions_for(pipe, call, device)
    text = conditions["encoder_hidden_states"]
    pipe.scheduler.set_timesteps(call.num_inference_steps)
    timesteps = pipe.scheduler.timesteps.tolist()

    # The same noise in the same order as the stock loop, so that a seed gives the same image.
    size = (len(text), pipe.unet.config.in_channels, call.height, call.width)
    first = pipe.prepare_latents(*size, text.dtype, device, call.generator)
    later = [randn_tensor(first.shape, call.generator, device, text.dtype) for _ in timesteps[1:]]

    checked = getattr(pipe, "safety_checker", None) is not None
    as_bytes = call.output_type == "pil" and not checked
    output = "latents" if call.output_type == "latent" else "bytes" if as_bytes else "pixels"
    images, finite = sampler.run(torch.stack([first, *later]), timesteps, conditions, output)
    for stage, is_finite in zip(STAGES, finite.tolist(), strict=True):
        raise_if_non_finite(stage, is_finite)

    flagged = None
    if output == "bytes":
        images = [Image.fromarray(image) for image in images.cpu().numpy()]
    elif output == "pixels":
        if checked:
            images, flagged = pipe.run_safety_checker(images, device, text.dtype)
        visible = flagged and [not hidden for hidden in flagged]
        images = pipe.image_processor.postprocess(images, call.output_type, visible)
    if isinstance(pipe, StableDiffusionXLPipeline):
        return StableDiffusionXLPipelineOutput(images) if call.return_dict else (images,)
    return StableDiffusionPipelineOutput(images, flagged) if call.return_dict else (images, flagged)


def conditions_for(pipe: Any, call: SimpleNamespace, device: torch.device) -> dict[str, Any]:
    text, _, *pooled = pipe.encode_prompt(
        prompt=call.prompt,
        device=device,
        num_images_per_prompt=call.num_images_per_prompt,
        do_classifier_free_guidance=False,
    )
    conditions: dict[str, Any] = {"encoder_hidden_states": text}
    if pooled:
        time_ids = text.new_tensor([call.height, call.width, 0, 0, call.height, call.width])
        conditions["added_cond_kwargs"] = {
            "text_embeds": pooled[0],
            "time_ids": time_ids.repeat(len(text), 1),
        }
    if width := pipe.unet.config.time_cond_proj_dim:
        w = torch.tensor([call.guidance_scale - 1]).repeat(len(text))
        conditions["timestep_cond"] = get_timestep_embedding(1000 * w, width).to(text)
    return conditions
