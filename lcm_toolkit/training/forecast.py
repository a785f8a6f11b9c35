"""`--dry-run`: whether a run will fit, what it will fetch, and how long it will take."""

import math
import time

import torch

from lcm_toolkit.console import gibibytes, plural
from lcm_toolkit.runtime.precision import synchronize
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.preparation import GENERATED_REUSE
from lcm_toolkit.training.run_folder import as_yaml

# FLOP/s for a card that is known by its memory alone.
ASSUMED_RATE = 100e12
# A training step reaches about this share of the device's rate at one large convolution.
SUSTAINED_SHARE = 0.5


def sustained_rate(plan: Plan) -> float:
    if plan.settings.device_memory:
        return ASSUMED_RATE
    count, seconds = 256 if plan.device.type == "cuda" else 2, []
    images, kernel = (
        torch.ones(shape, device=plan.device, dtype=plan.dtype).to(
            memory_format=torch.channels_last
        )
        for shape in ((count, 256, 32, 32), (256, 256, 3, 3))
    )
    for _ in range(4):
        started = time.perf_counter()
        torch.conv2d(images, kernel, padding=1)
        synchronize(plan.device)
        seconds.append(time.perf_counter() - started)
    return SUSTAINED_SHARE * 2 * count * 32**2 * kernel.numel() / min(seconds)


def step_flops(plan: Plan) -> float:
    forwards = plan.settings.batch_size * plan.method.forwards_per_sample
    return forwards * plan.family.forward_flops(plan.settings.resolution)


def _duration(seconds: float) -> str:
    size, unit = next(x for x in ((3600, "h"), (60, "min"), (0, "s")) if seconds >= x[0])
    return f"{seconds / max(1, size):,.1f} {unit}"


def _time(plan: Plan) -> str:
    settings, rate = plan.settings, sustained_rate(plan) * plan.processes
    step = step_flops(plan) / rate
    steps = min(settings.max_steps or math.inf, 60 * (settings.max_minutes or math.inf) // step)
    source = "assumed" if settings.device_memory else "from a trial on this device"
    text = (
        f"{_duration(steps * step)} for {plural(int(steps), 'step')} of {step * rate / 1e12:.3g} "
        f"TFLOP, at {rate / 1e12:.3g} TFLOP/s ({source})"
    )
    if settings.teacher and not settings.max_minutes:
        used = steps * settings.batch_size * plan.method.batches_per_step
        calls = settings.draw_steps * plan.method.guidance.calls
        forwards = calls * min(used, settings.max_samples or used / GENERATED_REUSE)
        seconds = forwards * plan.family.forward_flops(settings.resolution) / rate
        text += f", and {_duration(seconds)} first if the teacher must generate the images"
    return text


def forecast(plan: Plan) -> str:
    """The resolved settings as YAML, then the estimates as its comments."""
    settings, estimate, layout, family = plan.settings, plan.estimate, plan.layout, plan.family
    checkpointing = "with" if layout.gradient_checkpointing else "without"
    components = (family.component, *family.image_components, *family.text_components)
    download = family.source.download_size(components) if settings.teacher else 0
    lines = [
        ": ".join(plan.summary()),
        f"estimated memory: {gibibytes(estimate.peak(layout))} of {gibibytes(plan.memory)} "
        f"({gibibytes(estimate.weights)} weights and optimiser; "
        f"{plural(layout.device_batch_size, 'sample')} per micro-batch, "
        f"{checkpointing} gradient checkpointing)",
        estimate.misfit(settings, plan.memory) or "It fits.",
        f"the teacher's download: {gibibytes(download)}",
        f"estimated disk: {gibibytes(estimate.run_folder(settings))} in the output, and "
        f"{gibibytes(1000 * estimate.cache_per_sample)} of cache per 1,000 images",
        f"estimated time: {_time(plan)}",
    ]
    return as_yaml(settings) + "\n".join(f"# {line}" for line in lines)
