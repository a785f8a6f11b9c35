"""What turns a stock diffusers pipeline into one that is right for a few-step student."""

import inspect
import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers import DiffusionPipeline, LCMScheduler

from .scheduling_few_step import FewStepScheduler, training_of

call_signature = cache(inspect.signature)
SHARED_CODE = ("few_step.py", "scheduling_few_step.py")


def stock_class(pipeline_class: type) -> Any:
    return next(cls for cls in pipeline_class.__mro__ if cls.__module__.startswith("diffusers."))


def _argument_names(pipeline_class: type) -> list[str]:
    return list(call_signature(stock_class(pipeline_class).__call__).parameters)[1:]


def by_keyword(pipeline_class: type, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = _argument_names(pipeline_class)[: len(args)]
    return dict(**dict(zip(names, args, strict=True)), **kwargs)


def raise_if_non_finite(stage: str, finite: bool) -> None:
    if not finite:
        raise FloatingPointError(
            f"The {stage} gave non-finite values; check its weights, or use bfloat16 or float32."
        )


def follows_path(scheduler: Any) -> bool:
    """By name, since diffusers loads a repository's own copy of the class."""
    return type(scheduler).__name__ == "FlowMapScheduler"


@contextmanager
def student_call(pipeline: Any) -> Iterator[None]:
    """Tell a flow map where its jumps end. Raise where diffusers would return a black image."""
    vae = getattr(pipeline, "vae", None)
    stages = {
        "text encoder": getattr(pipeline, "text_encoder", None),
        "second text encoder": getattr(pipeline, "text_encoder_2", None),
        "VAE encoder": getattr(vae, "encoder", None),
        "U-Net": pipeline.unet,
        "VAE decoder": getattr(vae, "decoder", None),
    }

    def check(stage: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        result = output if torch.is_tensor(output) else output[0]
        raise_if_non_finite(stage, bool(result.isfinite().all()))

    def with_jump(unet: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        features = pipeline.scheduler.timestep_cond(args[1])
        return (
            None if features is None else (args, kwargs | {"timestep_cond": features.to(args[0])})
        )

    with ExitStack() as hooks:
        if follows_path(pipeline.scheduler):
            hooks.enter_context(
                pipeline.unet.register_forward_pre_hook(with_jump, with_kwargs=True)
            )
        for stage, module in stages.items():
            if module is not None:
                hooks.enter_context(module.register_forward_hook(partial(check, stage)))
        yield


def copy_code(pipeline_class: type, folder: Path) -> None:
    """Put a custom pipeline's files where diffusers looks for them."""
    modules = (Path(inspect.getfile(cls)) for cls in pipeline_class.__mro__)
    entry = next(file for file in modules if file.name.startswith("pipeline"))
    shutil.copyfile(entry, folder / "pipeline.py")
    for name in SHARED_CODE:
        shutil.copyfile(Path(__file__).with_name(name), folder / name)


def save_with_code(pipeline: Any, save_directory: str | Path, **options: Any) -> None:
    """Name the custom classes and add their code: stock ones would draw wrong pictures."""
    if options.get("push_to_hub"):
        raise ValueError("Save this pipeline to a folder, and upload that.")
    folder = Path(save_directory)
    DiffusionPipeline.save_pretrained(pipeline, folder, **options)
    index = json.loads((folder / "model_index.json").read_text(encoding="utf-8"))
    index["_class_name"] = ["pipeline", type(pipeline).__name__]
    for name in ("unet", "scheduler"):
        kind = type(getattr(pipeline, name))
        if not kind.__module__.startswith("diffusers."):
            code = Path(inspect.getfile(kind))
            shutil.copyfile(code, folder / name / code.name)
            index[name] = [code.stem, kind.__name__]
    index.pop("_name_or_path", None)
    (folder / "model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    copy_code(type(pipeline), folder)


class FewStepMixin:
    """Defaults to the student's own steps, size and guidance. List it before the stock class."""

    takes_size: ClassVar[bool] = True
    scheduler: Any
    unet: Any
    config: Any
    components: dict[str, Any]

    def register_modules(self, **modules: Any) -> None:
        if modules.get("scheduler") is not None and not follows_path(modules["scheduler"]):
            modules["scheduler"] = FewStepScheduler.replacing(
                modules["scheduler"], on_latents="vae" in modules
            )
        super().register_modules(**modules)  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the stock pipeline's arguments, and `true_cfg_scale`.

        A student's guidance is already in its weights. `guidance_scale` steers a student that has
        a guidance input and is otherwise ignored; `true_cfg_scale` above 1 adds classifier-free
        guidance on top of a LoRA, which is what makes a negative prompt count.
        """
        arguments = self.student_arguments(**by_keyword(type(self), args, kwargs))
        with student_call(self):
            return super().__call__(**arguments)  # type: ignore[misc]

    def student_arguments(self, **arguments: Any) -> dict[str, Any]:
        """The arguments with which the stock pipeline runs this student correctly."""
        training = training_of(self.scheduler)
        defaults = {"num_inference_steps": training["steps"]}
        if self.takes_size and not (arguments.get("height") or arguments.get("width")):
            defaults |= dict.fromkeys(("height", "width"), training.get("resolution"))
        if "guidance_scale" in _argument_names(type(self)):
            arguments["guidance_scale"] = self._guidance_to_use(
                arguments.get("guidance_scale"), arguments.pop("true_cfg_scale", 1.0)
            )
            if arguments.get("negative_prompt") and (
                self.unet.config.time_cond_proj_dim or arguments["guidance_scale"] <= 1
            ):
                _warn("negative_prompt has no effect without true_cfg_scale above 1.")
        return arguments | {k: v for k, v in defaults.items() if arguments.get(k) is None}

    def _guidance_to_use(self, requested: float | None, true_cfg_scale: float) -> float:
        if self.unet.config.time_cond_proj_dim is None:
            if requested is not None and requested > 1:
                _warn(
                    f"guidance_scale={requested} is ignored: this student's guidance is in its "
                    "weights. To guide a second time, pass true_cfg_scale."
                )
            return true_cfg_scale
        if true_cfg_scale > 1:
            raise ValueError("A student with a guidance input takes no true_cfg_scale.")
        training = training_of(self.scheduler)
        if requested is None:
            return training["guidance_scale"]
        low, high = training.get("guidance_range", (requested, requested))
        nearest = min(max(requested, low), high)
        if nearest != requested:
            _warn(f"This student knows guidance_scale {low} to {high}; using {nearest}.")
        return nearest

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Save under stock class names, so that diffusers opens the folder with no custom code."""
        if follows_path(self.scheduler):
            save_with_code(self, *args, **kwargs)
            return
        stock = stock_class(type(self))
        options = {k: v for k, v in self.config.items() if k in stock._get_signature_keys(stock)[1]}
        parts = self.components
        if isinstance(self.scheduler, FewStepScheduler):
            parts = parts | {"scheduler": LCMScheduler.from_config(self.scheduler.config)}
        stock(**parts, **options).save_pretrained(*args, **kwargs)


class FewStepImageToImageMixin(FewStepMixin):
    takes_size = False

    def get_timesteps(
        self, num_inference_steps: int, strength: float, *args: Any, **kwargs: Any
    ) -> Any:
        """Run at least one step: diffusers rounds steps * strength down, even to none."""
        strength = max(strength, 1.001 / num_inference_steps)
        return super().get_timesteps(num_inference_steps, strength, *args, **kwargs)  # type: ignore[misc]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
