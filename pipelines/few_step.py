"""What turns a stock diffusers pipeline into one that is right for a few-step student."""

import copy
import inspect
import json
import shutil
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import DiffusionPipeline, LCMScheduler, SchedulerMixin
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from .scheduling_few_step import (
    FewStepScheduler,
    even_steps,
    follows_path,
    start_part_way,
    training_of,
)

call_signature = cache(inspect.signature)
SHARED_CODE = ("few_step.py", "scheduling_few_step.py")
_LOCKS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextmanager
def exclusive(pipeline: Any) -> Iterator[None]:
    """Lock a pipeline's models and scheduler, which other pipelines may share."""
    parts = [x for x in list(vars(pipeline).values()) if isinstance(x, nn.Module | SchedulerMixin)]
    with ExitStack() as locks:
        for part in sorted(parts, key=id):  # one order for all, so that none deadlocks
            locks.enter_context(_LOCKS.setdefault(part, threading.RLock()))
        yield


def network_of(pipeline: Any) -> Any:
    return pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer


def stock_class(pipeline_class: type) -> Any:
    return next(cls for cls in pipeline_class.__mro__ if cls.__module__.startswith("diffusers."))


def _argument_names(call: Callable) -> list[str]:
    parameters = call_signature(call).parameters.values()
    return [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD][1:]


def raise_if_non_finite(stage: str, finite: bool) -> None:
    if not finite:
        raise FloatingPointError(
            f"The {stage} gave non-finite values; check its weights, or use bfloat16 or float32."
        )


@contextmanager
def student_call(pipeline: Any) -> Iterator[None]:
    """Feed the inputs that the stock loop omits. Raise where it would return a black image."""
    vae, scheduler = getattr(pipeline, "vae", None), pipeline.scheduler
    network = network_of(pipeline)
    stages = {
        "VAE encoder": getattr(vae, "encoder", None),
        "U-Net" if hasattr(pipeline, "unet") else "transformer": network,
        "VAE decoder": getattr(vae, "decoder", None),
    }

    def check(stage: str, module: nn.Module, inputs: Any, output: Any) -> None:
        result = output if torch.is_tensor(output) else output[0]
        parts = result if isinstance(result, list) else [result]
        raise_if_non_finite(stage, all(part.isfinite().all() for part in parts))

    def complete(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        pooled = (kwargs.get("added_cond_kwargs") or {}).get("text_embeds")
        for text in filter(torch.is_tensor, (kwargs.get("encoder_hidden_states"), pooled)):
            raise_if_non_finite("text encoder", bool(text.isfinite().all()))
        features = None
        if follows_path(scheduler):
            features = scheduler.timestep_cond(args[1])
        elif (scale := getattr(pipeline, "_embedded_guidance", None)) is not None:
            w = torch.full((len(args[0]),), 1000 * (scale - 1))
            features = get_timestep_embedding(w, network.config.time_cond_proj_dim)
        return args, kwargs if features is None else kwargs | {
            "timestep_cond": features.to(args[0])
        }

    with ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(complete, with_kwargs=True))
        for stage, module in stages.items():
            if module is not None:
                hooks.enter_context(module.register_forward_hook(partial(check, stage)))
        yield


@contextmanager
def seeded_steps(scheduler: Any, generator: Any) -> Iterator[None]:
    """Flow pipelines keep their generator from the scheduler, so a seed would not repeat."""
    with ExitStack() as undo:
        if scheduler.config.get("stochastic_sampling") and "step" not in vars(scheduler):
            vars(scheduler)["step"] = partial(scheduler.step, generator=generator)
            undo.callback(vars(scheduler).pop, "step")
        yield


def copy_code(pipeline_class: type, folder: Path) -> None:
    """Put a custom pipeline's files where diffusers looks for them."""
    modules = (Path(inspect.getfile(cls)) for cls in pipeline_class.__mro__)
    entry = next(file for file in modules if file.name.startswith("pipeline"))
    shutil.copyfile(entry, folder / "pipeline.py")
    for name in SHARED_CODE:
        shutil.copyfile(Path(__file__).with_name(name), folder / name)


def save_with_code(pipeline: Any, save_directory: str | Path, **options: Any) -> None:
    """Name the custom classes and add their code: stock ones would give wrong images."""
    if options.get("push_to_hub"):
        raise ValueError("Save this pipeline to a folder, and upload that.")
    folder, code_class = Path(save_directory), getattr(pipeline, "code_class", type(pipeline))
    DiffusionPipeline.save_pretrained(pipeline, folder, **options)
    index = json.loads((folder / "model_index.json").read_text(encoding="utf-8"))
    index["_class_name"] = ["pipeline", code_class.__name__]
    for name in ("unet", "scheduler"):
        kind = type(getattr(pipeline, name))
        if not kind.__module__.startswith("diffusers."):
            code = Path(inspect.getfile(kind))
            shutil.copyfile(code, folder / name / code.name)
            index[name] = [code.stem, kind.__name__]
    index.pop("_name_or_path", None)
    (folder / "model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    copy_code(code_class, folder)


def _is_lora_layer(module: Any) -> bool:
    return hasattr(module, "lora_A")


def _merged(module: Any) -> Any:
    """A copy with the active LoRAs merged in. It shares the weights that they leave alone."""
    if _is_lora_layer(module):
        layer = copy.deepcopy(module).cpu()
        if layer.get_base_layer().weight.dtype == torch.bfloat16:
            layer.float()  # or a small update would round away
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not (layer.disable_adapters or layer.merged):
            layer.merge()
        return layer.get_base_layer()
    plain = copy.copy(module)
    plain._modules = {k: x if x is None else _merged(x) for k, x in module._modules.items()}
    vars(plain).pop("peft_config", None)
    vars(plain).pop("_hf_peft_config_loaded", None)
    return plain


class PipelineMixin:
    """Lets threads share a stock pipeline, and mends its `clip_skip`. List it first."""

    text_encoder: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if len(args) <= len(names := _argument_names(call.__func__)):
            args, kwargs = (), dict(**dict(zip(names, args, strict=False)), **kwargs)
        with exclusive(self):
            return self.run_stock(partial(call, *args), self.stock_arguments(**kwargs))

    def stock_arguments(self, **arguments: Any) -> dict[str, Any]:
        return arguments

    def run_stock(self, call: Callable, arguments: dict[str, Any]) -> Any:
        return call(**arguments)

    def encode_prompt(self, *args: Any, **kwargs: Any) -> Any:
        with exclusive(self), ExitStack() as undo:
            # diffusers looks for the last norm under `text_model`, which transformers 5 removed.
            if norm := getattr(self.text_encoder, "final_layer_norm", None):
                attributes = vars(self.text_encoder)
                if "text_model" not in attributes:
                    attributes["text_model"] = SimpleNamespace(final_layer_norm=norm)
                    undo.callback(attributes.pop, "text_model")
            return super().encode_prompt(*args, **kwargs)  # type: ignore[misc]


class FewStepMixin(PipelineMixin):
    """Defaults to the student's own steps, size and guidance. List it before the stock class.

    A call takes the stock pipeline's arguments, and `true_cfg_scale`. A student's guidance is
    already in its weights: `guidance_scale` steers one that has a guidance input and is otherwise
    ignored. `true_cfg_scale` above 1 adds classifier-free guidance on top of a LoRA, which is what
    makes a negative prompt count.
    """

    scheduler: Any
    config: Any
    components: dict[str, Any]
    # The stock pipeline's guidance_scale for no guidance.
    unguided_scale = 1.0

    def register_modules(self, **modules: Any) -> None:
        if modules.get("scheduler") is not None:
            modules["scheduler"] = FewStepScheduler.replacing(
                modules["scheduler"], on_latents="vae" in modules
            )
        super().register_modules(**modules)  # type: ignore[misc]

    def run_stock(self, call: Callable, arguments: dict[str, Any]) -> Any:
        with student_call(self), seeded_steps(self.scheduler, arguments.get("generator")):
            return call(**arguments)

    def stock_arguments(self, **arguments: Any) -> dict[str, Any]:
        """The arguments with which the stock pipeline runs this student correctly."""
        training, names = (
            training_of(self.scheduler),
            _argument_names(stock_class(type(self)).__call__),
        )
        defaults = {"num_inference_steps": training["steps"]}
        has_size = (
            arguments.get("image") is not None or arguments.get("height") or arguments.get("width")
        )
        if "height" in names and not has_size:
            defaults |= dict.fromkeys(("height", "width"), training.get("resolution"))
        if type(self.scheduler).__name__ == "TCDScheduler":  # pipelines override its own with 0
            defaults["eta"] = training.get("eta", 0.3)
        if "max_sequence_length" in training:
            defaults["max_sequence_length"] = training["max_sequence_length"]
        if "true_cfg_scale" in names:  # its guidance_scale only goes to an input, if there is one
            defaults["true_cfg_scale"] = 1.0
            if "guidance_range" in training and network_of(self).config.guidance_embeds:
                defaults["guidance_scale"] = training["guidance_scale"]
        arguments |= {k: v for k, v in defaults.items() if arguments.get(k) is None}
        self._has_own_schedule = any(
            arguments.get(name) is not None for name in ("timesteps", "sigmas", "denoising_start")
        )
        most = self.scheduler.config.get("original_inference_steps", 1000)
        if not (self._has_own_schedule or 1 <= arguments["num_inference_steps"] <= most):
            raise ValueError(f"num_inference_steps must be 1 to {most} for this student.")
        if "sigmas" in names and not self._has_own_schedule:
            arguments |= even_steps(self.scheduler, arguments["num_inference_steps"])
        if "guidance_scale" in names and "true_cfg_scale" not in names:
            true_scale = arguments.pop("true_cfg_scale", training.get("true_cfg_scale", 1.0))
            scale = self._guidance_to_use(arguments.get("guidance_scale"), true_scale)
            has_input = self._has_guidance_input()
            if arguments.get("negative_prompt") and (has_input or scale <= 1):
                _warn("negative_prompt has no effect without true_cfg_scale above 1.")
            # Some stock pipelines know nothing of a guidance input, and would guide again.
            is_omitted = has_input and not hasattr(self, "get_guidance_scale_embedding")
            self._embedded_guidance = scale if is_omitted else None
            off = getattr(getattr(self, "code_class", None) or self, "unguided_scale", 1.0)
            arguments["guidance_scale"] = off if is_omitted else scale + (off - 1)
        return arguments

    def _has_guidance_input(self) -> bool:
        return network_of(self).config.get("time_cond_proj_dim") is not None

    def _guidance_to_use(self, requested: float | None, true_cfg_scale: float) -> float:
        if not self._has_guidance_input():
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

    def get_timesteps(
        self, num_inference_steps: int, strength: float, device: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, int]:
        """`strength` sets the starting noise, where stock pipelines drop whole steps."""
        scheduler = self.scheduler
        if not self._has_own_schedule and start_part_way(
            scheduler, num_inference_steps, strength, device
        ):
            return scheduler.timesteps, len(scheduler.timesteps)
        strength = max(strength, 1.001 / num_inference_steps)  # or no step might run
        return super().get_timesteps(num_inference_steps, strength, device, *args, **kwargs)  # type: ignore[misc]

    def load_lora_weights(self, *args: Any, **kwargs: Any) -> None:
        """Add a LoRA to the active ones, where diffusers would switch the student off."""
        with exclusive(self):
            before = {layer: list(layer.active_adapters) for layer in self._lora_layers()}
            super().load_lora_weights(*args, **kwargs)  # type: ignore[misc]
            earlier = [name for names in before.values() for name in names]
            for layer in self._lora_layers():
                names = dict.fromkeys([*before.get(layer, earlier), *layer.active_adapters])
                layer.set_adapter(list(names), inference_mode=True)

    def _lora_layers(self) -> list[Any]:
        models = (x for x in self.components.values() if isinstance(x, nn.Module))
        return [layer for model in models for layer in model.modules() if _is_lora_layer(layer)]

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Save with LoRAs merged in, and under stock class names wherever those sample the same."""
        with exclusive(self):
            parts = {
                name: _merged(part) if isinstance(part, nn.Module) else part
                for name, part in self.components.items()
            }
            if follows_path(self.scheduler):
                merged = copy.copy(self)
                vars(merged).update(parts)
                save_with_code(merged, *args, **kwargs)
                return
            stock = stock_class(type(self))
            names = stock._get_signature_keys(stock)[1]
            options = {name: value for name, value in self.config.items() if name in names}
            if isinstance(self.scheduler, FewStepScheduler):
                parts["scheduler"] = LCMScheduler.from_config(self.scheduler.config)
            stock(**parts, **options).save_pretrained(*args, **kwargs)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
