"""The LoRA stacked with a style LoRA, at the weights that the LCM-LoRA report suggests."""

from stock_setup import FEW_STEPS, few_step_pipeline, read_flags

flags = read_flags(style="")
pipe = few_step_pipeline(flags.base, flags.lora)
pipe.load_lora_weights(flags.style, adapter_name="style")
pipe.set_adapters(["lcm", "style"], [1.0, 0.8])
pipe("a lighthouse at dawn", **FEW_STEPS).images[0].save("picture.png")
