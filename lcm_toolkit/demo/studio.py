"""What the playground shows: a student, its checkpoints and its teacher, for any visitor."""

import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, wraps
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from lcm_toolkit.data.examples import clean_caption
from lcm_toolkit.data.images import as_rgb
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.export.student import write_folder
from lcm_toolkit.families import family_of
from lcm_toolkit.families.pipeline_classes import build_pipeline, thread_safe_class
from lcm_toolkit.inference.loading import load_located, pipeline_dtype
from lcm_toolkit.inference.locating import Located, locate
from lcm_toolkit.inference.optimize import for_image_to_image, optimize
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.runtime.precision import default_device
from lcm_toolkit.settings import BUNDLED, PlaySettings
from lcm_toolkit.training.checkpoints import Checkpoints
from lcm_toolkit.training.export import method_of, student_at
from lcm_toolkit.training.run_folder import RunFolder

EXPORTED = "exported"
TEACHER_STEPS = 25
# Sides go up to this many times the student's own.
MAX_ENLARGEMENT = 2
_TURN = threading.Lock()


def _in_turn[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Loading a model patches torch for every thread, so nothing else may run meanwhile."""

    @wraps(method)
    def locked(*args: P.args, **kwargs: P.kwargs) -> R:
        with _TURN:
            return method(*args, **kwargs)

    return locked


class Studio:
    """It keeps nothing of a visitor. Each call returns a picture, and its milliseconds."""

    def __init__(self, settings: PlaySettings) -> None:
        self.settings, self.device = settings, default_device()
        self._given = settings.teacher_parts(settings.base)
        self._folder = RunFolder(Path(settings.model))
        self._pipelines, self._teacher = lru_cache(2)(self._load), cache(self._load_teacher)
        if not (choices := self.choices()):
            raise ToolkitError(f"{settings.model} has no student or checkpoint yet.")
        self._pipelines(choices[0])
        # Builds the fast networks, so that the first visitor need not wait for that.
        self.student(self.first_prompt, 0, self.resolution, self.resolution, self.steps, choices[0])

    def choices(self) -> list[str]:
        """A run that is still going gains checkpoints, and loses old ones."""
        if not self._folder.exists():
            return [EXPORTED]
        steps = reversed(Checkpoints(self._folder).steps())
        return [EXPORTED] * self._folder.holds_student() + [f"step {step}" for step in steps]

    def _load(self, choice: str) -> tuple[Any, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            student = self._located(choice, Path(scratch))
            if not student.family.pipeline_class("image-to-image"):
                raise ToolkitError("play takes an SD or SDXL student; use generate for this one.")
            # On a CPU, compiling would stall the page at each new size.
            pipeline = optimize(load_located(student), compile=self.device.type == "cuda")
            self.trained = student.manifest.get("sampling", {})
            self.resolution = self.trained.get("resolution", student.family.native_resolution)
        pipeline.set_progress_bar_config(disable=True)
        self.steps = self.trained.get("steps", 4)
        is_bundled = student.manifest.get("sources", {}).get("teacher") == BUNDLED
        self.first_prompt = "fox on blue" if is_bundled else "a lighthouse at dawn"
        return pipeline, for_image_to_image(pipeline)

    def _located(self, choice: str, scratch: Path) -> Located:
        if choice == EXPORTED:
            return locate(self.settings.model, self._given)
        student = student_at(self._method, Checkpoints(self._folder), int(choice.split()[1]))
        write_folder(student, scratch, student.fits_lora_file)
        if student.fits_lora_file:
            return Located(student.family, scratch / LORA_FILE, student.manifest(), None)
        return locate(scratch, {})

    @cached_property
    def _method(self) -> Any:
        record: Any = self._folder.record()
        return method_of(record, self._folder.path, self._given)

    def _load_teacher(self) -> Any:
        if self._folder.exists():
            family = self._method.family
        elif teacher := locate(self.settings.model, self._given, needs_teacher=True).teacher:
            family = family_of(Teacher(teacher))
        else:
            raise ToolkitError("This student does not name its teacher; start again with --base.")
        pipeline_class = thread_safe_class(family.pipeline_class())
        dtype, scheduler = pipeline_dtype(family, self.device), family.schedule.scheduler
        pipeline = build_pipeline(pipeline_class, family.source, dtype, scheduler=scheduler)
        pipeline.set_progress_bar_config(disable=True)
        options = {
            "guidance_scale": self.trained.get("guidance_scale", family.guidance_scale),
            "negative_prompt": family.source.settings.negative_prompt or None,
        }
        return pipeline.to(self.device), options

    @_in_turn
    def student(
        self, prompt: str, seed: int, width: int, height: int, steps: int, checkpoint: str
    ) -> tuple[Image.Image, float]:
        call = self._call(prompt, seed, width, height) | {"num_inference_steps": steps}
        return _timed(self._chosen(checkpoint)[0], call)

    @_in_turn
    def teacher(self, prompt: str, seed: int, width: int, height: int) -> tuple[Image.Image, float]:
        call = self._call(prompt, seed, width, height) | {"num_inference_steps": TEACHER_STEPS}
        pipeline, options = self._teacher()
        return _timed(pipeline, call | options)

    @_in_turn
    def redraw(
        self,
        image: Image.Image,
        strength: float,
        prompt: str,
        seed: int,
        width: int,
        height: int,
        steps: int,
        checkpoint: str,
    ) -> tuple[Image.Image, float]:
        call = self._call(prompt, seed, width, height)
        fitted = ImageOps.fit(as_rgb(image), (call.pop("width"), call.pop("height")))
        call |= {"image": fitted, "strength": strength, "num_inference_steps": steps}
        return _timed(self._chosen(checkpoint)[1], call)

    def _chosen(self, checkpoint: str) -> tuple[Any, Any]:
        if checkpoint not in self.choices():
            raise ToolkitError("The run has no such checkpoint now; choose another.")
        return self._pipelines(checkpoint)

    def _call(self, prompt: str, seed: int, width: int, height: int) -> dict[str, Any]:
        most = MAX_ENLARGEMENT * self.resolution
        if not all(side and side % 8 == 0 and 8 <= side <= most for side in (width, height)):
            raise ToolkitError(f"Width and height must be multiples of 8, from 8 to {most}.")
        if seed is None or not 0 <= seed < 2**63:
            raise ToolkitError("The seed must be a whole number, 0 or more.")
        prompt, generator = (
            clean_caption(prompt or "", "The prompt"),
            torch.Generator().manual_seed(seed),
        )
        return {"prompt": prompt, "width": width, "height": height, "generator": generator}


def _timed(pipeline: Any, call: dict[str, Any]) -> tuple[Image.Image, float]:
    started = time.perf_counter()
    try:
        return pipeline(**call).images[0], 1000 * (time.perf_counter() - started)
    except (ValueError, FloatingPointError, torch.OutOfMemoryError) as error:
        raise ToolkitError(f"{first_line(error)}.") from error
