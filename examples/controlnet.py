"""The LoRA with a ControlNet, here one that follows the edges of a picture."""

from diffusers import ControlNetModel
from diffusers.utils import load_image
from PIL import ImageFilter
from stock_setup import FEW_STEPS, few_step_pipeline, read_flags

flags = read_flags(image="", controlnet="lllyasviel/control_v11p_sd15_canny")
controlnet = ControlNetModel.from_pretrained(flags.controlnet)
pipe = few_step_pipeline(flags.base, flags.lora, controlnet=controlnet)
edges = load_image(flags.image).convert("L").filter(ImageFilter.FIND_EDGES).convert("RGB")
pipe("a stained-glass window", image=edges, **FEW_STEPS).images[0].save("picture.png")
