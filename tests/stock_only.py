"""RandomStream with stock diffusers in a process where lcm_toolkit cannot be imported.

Usage: stock_only.py JOBS.json RESULTS.safetensors
"""

import json
import sys
from pathlib import Path

sys.modules["lcm_toolkit"] = None

import torch  # noqa: E402
from diffusers import DiffusionPipeline, LCMScheduler  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

results = {}
for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
    pipe = DiffusionPipeline.from_pretrained(job["model"], **job.get("loading", {}))
    if "lora" in job:
        if "loading" not in job:
            pipe.scheduler = LCMScheduler.from_config(pipe.scheduler.config)
        pipe.load_lora_weights(job["lora"])
        layers = [module for module in pipe.unet.modules() if hasattr(module, "lora_B")]
        loaded = sum(bool(next(layer.lora_B.parameters()).any()) for layer in layers)
        results[f"{name}/layers"] = torch.tensor(loaded)
    generator = torch.Generator().manual_seed(0)
    results[name] = pipe(**job["call"], generator=generator, output_type="pt").images.contiguous()
save_file(results, sys.argv[2])
