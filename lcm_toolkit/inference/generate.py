"""`lcm-toolkit generate`."""

import json
import re
from itertools import count, product
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from lcm_toolkit.data.images import UnreadableImage, open_image
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import atomic
from lcm_toolkit.inference.loading import Task, load_located
from lcm_toolkit.inference.locating import Located, locate
from lcm_toolkit.inference.manifest import HEADER_FIELD
from lcm_toolkit.pipelines.few_step import call_signature, stock_class
from lcm_toolkit.pipelines.scheduling_few_step import training_of
from lcm_toolkit.settings import MAX_SIDE, GenerateSettings

FLAGS = {
    "num_inference_steps": "--steps",
    "guidance_scale": "--guidance",
    "height` and `width` have": "--resolution has",
}
# The middle of the 1 to 2 that diffusers advises for LCM-LoRAs.
NEGATIVE_GUIDANCE = 1.5
# The settings that A1111 and image viewers read, by their names there.
A1111_NAMES = {
    "steps": "Steps",
    "scheduler": "Sampler",
    "guidance": "CFG scale",
    "seed": "Seed",
    "size": "Size",
    "model": "Model",
    "strength": "Denoising strength",
    "clip_skip": "Clip skip",
}


def generate(settings: GenerateSettings) -> list[Path]:
    student = locate(settings.model, settings.teacher_parts(settings.base))
    family = student.family
    if family.reads_text and not settings.prompt:
        raise ToolkitError("--prompt is required.")
    options = _options(settings, student)
    if not family.takes_prompts and (settings.prompt or options.keys() - {"num_inference_steps"}):
        raise ToolkitError("An unconditional model takes no --prompt, --guidance or --resolution.")
    if family.classes and settings.resolution:
        raise ToolkitError("This model makes one size only; leave out --resolution.")

    task: Task = "image-to-image" if settings.image else "text-to-image"
    pipeline = load_located(student, "inpainting" if settings.mask else task)
    pipeline.set_progress_bar_config(disable=True)
    written = []
    seeds = range(settings.seed, settings.seed + settings.count)
    for prompt, seed in product(settings.prompt or [""], seeds):
        text = {"prompt": prompt} if family.takes_prompts else {}
        try:
            result = pipeline(**text, generator=torch.Generator().manual_seed(seed), **options)
        except ValueError as error:
            raise ToolkitError(f"{_in_flags(first_line(error))}.") from error
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)):
                raise
            raise ToolkitError("The device ran out of memory; lower --resolution.") from error
        image = result.images[0]
        record = {"prompt": prompt, "seed": seed, "size": f"{image.width}x{image.height}"}
        record |= _record(settings, student, pipeline, options)
        written.append(_unused_path(settings.output, prompt, seed))
        with atomic(written[-1]) as partial:
            image.save(partial, pnginfo=_png_text(record))
        print(written[-1])
    return written


def _options(settings: GenerateSettings, student: Located) -> dict[str, Any]:
    """The pipeline's arguments, less those left to it."""
    width, height = settings.resolution or (None, None)
    options: dict[str, Any] = {"num_inference_steps": settings.steps}
    options |= _guidance(settings, student)
    if settings.image:
        options |= _images(settings, settings.image)
    elif settings.mask or settings.strength:
        raise ToolkitError("--mask and --strength need an --image.")
    else:
        options |= {"width": width, "height": height}
    return {name: value for name, value in options.items() if value is not None}


def _guidance(settings: GenerateSettings, student: Located) -> dict[str, Any]:
    sampling, scale = student.manifest.get("sampling"), settings.guidance
    if not settings.negative_prompt:
        is_guided = "true_cfg_scale" in (sampling or {}) and scale is not None
        return {"true_cfg_scale" if is_guided else "guidance_scale": scale}
    if not student.family.takes_negative_prompts:
        raise ToolkitError("This model's pipeline takes no --negative-prompt.")
    if student.family.has_guidance_input or not student.family.reads_text:
        raise ToolkitError(
            "This model cannot be guided away from a --negative-prompt; use a LoRA or a single "
            "file, or give that flag in training."
        )
    if scale is not None and scale <= 1:
        raise ToolkitError("--negative-prompt has no effect unless --guidance is above 1.")
    if sampling is None:
        return {"negative_prompt": settings.negative_prompt, "guidance_scale": scale}
    scale = scale or sampling.get("true_cfg_scale", NEGATIVE_GUIDANCE)
    return {"negative_prompt": settings.negative_prompt, "true_cfg_scale": scale}


def _images(settings: GenerateSettings, file: Path) -> dict[str, Any]:
    """The image and its mask, cropped to the size rather than stretched."""
    image = _opened(file)
    width, height = settings.resolution or (image.width // 8 * 8, image.height // 8 * 8)
    if not all(side % 8 == 0 and 0 < side <= MAX_SIDE for side in (width, height)):
        raise ToolkitError(f"Give a --resolution divisible by 8, from 8 to {MAX_SIDE}.")
    options = {"image": ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)}
    if not settings.mask:
        return options | {"strength": settings.strength or 0.5}
    mask = ImageOps.fit(_opened(settings.mask).resize(image.size), (width, height))
    size = {"width": width, "height": height}
    return options | size | {"mask_image": mask, "strength": settings.strength or 1.0}


def _opened(file: Path) -> Image.Image:
    try:
        return open_image(file)
    except UnreadableImage as error:
        raise ToolkitError(f"Cannot read {file}: {error}.") from error


def _record(
    settings: GenerateSettings, student: Located, pipeline: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """The last call's other settings, defaults included. It names files, but no path."""
    if student.manifest:
        steps = training_of(pipeline.scheduler)["steps"]
    else:
        stock = call_signature(stock_class(type(pipeline)).__call__)
        steps = stock.parameters["num_inference_steps"].default
    files = settings.model_dump(include={"model", "vae", "image", "mask"})
    files["base"] = student.teacher and student.teacher.teacher
    record = {name: _shown(file) for name, file in files.items() if file} | {
        "style_lora": list(map(_shown, settings.style_lora)),
        "negative_prompt": settings.negative_prompt,
        "steps": settings.steps or steps,
        "scheduler": stock_class(type(pipeline.scheduler)).__name__,
        "guidance": getattr(pipeline, "guidance_scale", settings.guidance),
        "strength": options.get("strength"),
        "clip_skip": settings.clip_skip or student.manifest.get("teacher", {}).get("clip_skip"),
    }
    return {name: value for name, value in record.items() if value not in (None, "", [])}


def _shown(location: Any) -> str:
    return Path(location).name if Path(location).is_absolute() else str(location)


def _png_text(record: dict[str, Any]) -> PngInfo:
    """Exactly as JSON, and in A1111's lines, where a line break would end a prompt."""

    def value(text: Any) -> str:
        return json.dumps(text) if re.search(r'[,:"\n\r]', str(text)) else str(text)

    lines = [" ".join(record["prompt"].split())]
    if "negative_prompt" in record:
        lines.append(" ".join(["Negative prompt:", *record["negative_prompt"].split()]))
    lines.append(
        ", ".join(f"{x}: {value(record[k])}" for k, x in A1111_NAMES.items() if k in record)
    )
    text = PngInfo()
    text.add_text("parameters", "\n".join(lines).encode(errors="replace").decode())
    text.add_text(HEADER_FIELD, json.dumps(record))
    return text


def _in_flags(message: str) -> str:
    for argument, flag in FLAGS.items():
        message = re.sub(f"`?{argument}`?", flag, message)
    return message


def _unused_path(folder: Path, prompt: str, seed: int) -> Path:
    stem = "-".join([*re.findall(r"\w+", prompt[:48].lower()), f"seed{seed}"])
    names = (f"{stem}-{copy}.png" if copy > 1 else f"{stem}.png" for copy in count(1))
    return next(folder / name for name in names if not (folder / name).exists())
