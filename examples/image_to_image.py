"""The LoRA in stock image-to-image. Keep steps * strength at 1 or more, or no step runs."""

from diffusers import AutoPipelineForImage2Image
from diffusers.utils import load_image
from stock_setup import FEW_STEPS, few_step_pipeline, read_flags

flags = read_flags(image="")
pipe = few_step_pipeline(flags.base, flags.lora, AutoPipelineForImage2Image)
result = pipe("an oil painting", image=load_image(flags.image), strength=0.5, **FEW_STEPS)
result.images[0].save("picture.png")
