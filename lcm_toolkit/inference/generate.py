"""`lcm-toolkit generate`."""

import re
from itertools import count, product
from pathlib import Path

import torch

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import atomic
from lcm_toolkit.inference.loading import load_located, locate
from lcm_toolkit.settings import GenerateSettings

FLAGS = {
    "num_inference_steps": "--steps",
    "guidance_scale": "--guidance",
    "height` and `width` have": "--resolution has",
}


def generate(settings: GenerateSettings) -> list[Path]:
    student = locate(settings.model, settings.teacher_parts(settings.base))
    family = student.family
    if family.reads_text and not settings.prompt:
        raise ToolkitError("--prompt is required.")
    given = {
        "num_inference_steps": settings.steps,
        "guidance_scale": settings.guidance,
        "height": settings.resolution,
        "width": settings.resolution,
    }
    options = {name: value for name, value in given.items() if value is not None}
    if not family.takes_prompts and (settings.prompt or options.keys() - {"num_inference_steps"}):
        raise ToolkitError("An unconditional model takes no --prompt, --guidance or --resolution.")
    if family.classes and settings.resolution:
        raise ToolkitError("This model makes one size only; leave out --resolution.")

    pipeline = load_located(student)
    pipeline.set_progress_bar_config(disable=True)
    written = []
    seeds = range(settings.seed, settings.seed + settings.count)
    for prompt, seed in product(settings.prompt or [""], seeds):
        text = [prompt] if family.takes_prompts else []
        try:
            result = pipeline(*text, generator=torch.Generator().manual_seed(seed), **options)
        except ValueError as error:
            raise ToolkitError(f"{_in_flags(first_line(error))}.") from error
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)):
                raise
            raise ToolkitError("The device ran out of memory; lower --resolution.") from error
        written.append(_unused_path(settings.output, prompt, seed))
        with atomic(written[-1]) as partial:
            result.images[0].save(partial)
        print(written[-1])
    return written


def _in_flags(message: str) -> str:
    for argument, flag in FLAGS.items():
        message = re.sub(f"`?{argument}`?", flag, message)
    return message


def _unused_path(folder: Path, prompt: str, seed: int) -> Path:
    stem = "-".join([*re.findall(r"\w+", prompt[:48].lower()), f"seed{seed}"])
    names = (f"{stem}-{copy}.png" if copy > 1 else f"{stem}.png" for copy in count(1))
    return next(folder / name for name in names if not (folder / name).exists())
