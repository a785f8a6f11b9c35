"""The LoRA in a stock SD or SDXL text-to-image pipeline."""

from stock_setup import FEW_STEPS, few_step_pipeline, read_flags

flags = read_flags()
pipe = few_step_pipeline(flags.base, flags.lora)
pipe("a lighthouse at dawn", **FEW_STEPS).images[0].save("picture.png")
