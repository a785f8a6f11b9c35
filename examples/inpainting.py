"""The LoRA in stock inpainting: the white part of the mask is drawn anew."""

from diffusers import AutoPipelineForInpainting
from diffusers.utils import load_image
from stock_setup import FEW_STEPS, few_step_pipeline, read_flags

flags = read_flags(image="", mask="")
pipe = few_step_pipeline(flags.base, flags.lora, AutoPipelineForInpainting)
image, mask = load_image(flags.image), load_image(flags.mask)
result = pipe("a hot air balloon", image=image, mask_image=mask, strength=1.0, **FEW_STEPS)
result.images[0].save("picture.png")
