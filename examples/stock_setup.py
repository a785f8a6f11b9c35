"""What the stock-diffusers examples share: their flags, and the two lines that add the LoRA."""

import argparse

import torch
from diffusers import AutoPipelineForText2Image, LCMScheduler

# Guidance is already in the LoRA; a scale above 1 would apply it twice.
FEW_STEPS = {"num_inference_steps": 4, "guidance_scale": 1.0}


def read_flags(**extra: str) -> argparse.Namespace:
    defaults = {
        "base": "stable-diffusion-v1-5/stable-diffusion-v1-5",  # or any SD or SDXL model
        "lora": "latent-consistency/lcm-lora-sdv1-5",  # or the --output of your own run
    }
    parser = argparse.ArgumentParser()
    for name, default in (defaults | extra).items():
        parser.add_argument(f"--{name}", default=default, required=not default)
    return parser.parse_args()


def few_step_pipeline(base: str, lora: str, auto_class: type = AutoPipelineForText2Image, **parts):
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipe = auto_class.from_pretrained(base, dtype=dtype, **parts).to(device, dtype)
    pipe.scheduler = LCMScheduler.from_config(pipe.scheduler.config)
    pipe.load_lora_weights(lora, adapter_name="lcm")
    return pipe
