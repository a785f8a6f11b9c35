"""What differs between SD, SDXL, pixel U-Nets and flow models."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.models.presets import Preset
from lcm_toolkit.models.source import ModelSource
from lcm_toolkit.pipelines.pipeline_flow import class_numbers
from lcm_toolkit.pipelines.scheduling_few_step import training_of

# Named tensors with one row per sample. Only the family knows what they mean.
type Condition = dict[str, Tensor]


class Framing(NamedTuple):
    """How a training image was cut from its original, in SDXL's order."""

    original_height: int
    original_width: int
    crop_top: int
    crop_left: int
    height: int
    width: int

    @classmethod
    def whole(cls, resolution: int) -> Framing:
        return cls(resolution, resolution, 0, 0, resolution, resolution)


class TextEncoder:
    """Prompts to conditions, as the family's stock pipeline computes them."""

    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype) -> None:
        self.family, self.device = family, device
        self.models = [family.source.load(name, dtype).to(device) for name in family.text_encoders]

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> Condition:
        tokens = [
            tokenizer(list(prompts), padding="max_length", truncation=True, return_tensors="pt")
            for tokenizer in self.family.tokenizers
        ]
        return self.family.embed(self.models, [batch.to(self.device) for batch in tokens])


class Family:
    """An unconditional U-Net on pixels, and the base of the richer families."""

    name: ClassVar[str] = "pixel"
    text_encoders: ClassVar[tuple[str, ...]] = ()
    # Stock diffusers has no way to load a LoRA file into a pixel U-Net.
    loads_lora_files: ClassVar[bool] = False

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        with torch.device("meta"):
            self.skeleton = source.component_class("unet").from_config(source.config("unet"))
        config = self.skeleton.config
        if config.in_channels != config.out_channels:
            raise ToolkitError(
                f"{source.name} takes {config.in_channels} channels and predicts "
                f"{config.out_channels}, as inpainting models do; use a text-to-image model."
            )
        if not self.image_components and config.in_channels not in (1, 3):
            raise ToolkitError(f"{source.name} has no VAE, yet draws neither grey nor RGB pixels.")
        if self.skeleton.class_embedding is not None and not self.classes:
            raise ToolkitError(f"{source.name} is class-conditional, which is not supported.")

    @property
    def reads_text(self) -> bool:
        return bool(self.text_encoders)

    @property
    def classes(self) -> list[str]:
        return []

    @property
    def takes_prompts(self) -> bool:
        """Text, or the name of a class."""
        return self.reads_text or bool(self.classes)

    def prompt_encoder(
        self, device: torch.device, dtype: torch.dtype
    ) -> Callable[[Sequence[str]], Condition]:
        return TextEncoder(self, device, dtype)

    def prompt_digest(self) -> str:
        """Changes when a prompt's condition would."""
        return self.source.fingerprint(*self.text_components)

    @property
    def text_components(self) -> tuple[str, ...]:
        tokenizers = (name.replace("text_encoder", "tokenizer") for name in self.text_encoders)
        return (*self.text_encoders, *tokenizers)

    @property
    def image_components(self) -> tuple[str, ...]:
        return ("vae",) if self.source.has("vae") else ()

    @cached_property
    def tokenizers(self) -> list[Any]:
        return [self.source.load(name) for name in self.text_components if "tokenizer" in name]

    @cached_property
    def schedule(self) -> NoiseSchedule:
        config = dict(self.source.load("scheduler").config)
        if "beta_schedule" not in config:
            raise ToolkitError(f"{self.source.name} has no discrete diffusion noise schedule.")
        if self.image_components:
            config["clip_sample"] = False  # latents have no fixed range
        return NoiseSchedule.from_config(config)

    @cached_property
    def downscale(self) -> int:
        """Pixels per latent position, along one side."""
        return self.source.downscale()

    @property
    def latent_shift(self) -> float:
        """Subtracted from the VAE's latents before they are scaled. SD pipelines apply none."""
        return 0.0

    @property
    def native_resolution(self) -> int:
        size = self.skeleton.config.sample_size
        if not isinstance(size, int):
            size = min(size or [0])
        return size * self.downscale

    @property
    def resolution_multiple(self) -> int:
        return self.downscale * 2 ** (len(self.skeleton.down_blocks) - 1)

    @property
    def bucket_step(self) -> int:
        """How much the sides of aspect buckets differ; 0 for a model that draws only squares."""
        return 8 * self.downscale if self.image_components else 0

    @property
    def has_guidance_input(self) -> bool:
        return self.skeleton.config.get("time_cond_proj_dim") is not None

    @property
    def is_few_step(self) -> bool:
        return self.has_guidance_input

    @property
    def takes_second_time(self) -> bool:
        """Whether its network has a `timestep_cond` argument."""
        return self.reads_text

    @property
    def bottleneck_width(self) -> int:
        return self.skeleton.config.block_out_channels[-1]

    def noise_config(self) -> dict[str, Any]:
        return self.schedule.config

    def summary(self) -> str:
        zero_snr = ", zero terminal SNR" if self.schedule.config["rescale_betas_zero_snr"] else ""
        return self.schedule.prediction_type + zero_snr

    def digest(self) -> str:
        """Changes when the U-Net's weights or its noise schedule do."""
        betas = hashlib.sha256(json.dumps(self.noise_config(), sort_keys=True).encode())
        return f"{self.source.weights_digest('unet')}-{betas.hexdigest()[:16]}"

    def latent_shape(self, resolution: int) -> tuple[int, int, int]:
        side = resolution // self.downscale
        return self.skeleton.config.in_channels, side, side

    def condition_size(self) -> int:
        """Numbers in one prompt's embedding."""
        return 0

    def embed(self, models: list[nn.Module], tokens: list[Any]) -> Condition:
        return {}

    def text_summary(self, condition: Condition) -> Tensor:
        """Each prompt as one vector."""
        return condition["pooled"] if "pooled" in condition else condition["text"].mean(1)

    def unconditional(self, empty_prompt: Condition) -> Condition:
        """The text of guidance's second branch, given the embedding of the empty prompt."""
        return empty_prompt

    def unet_arguments(self, condition: Condition) -> dict[str, Any]:
        return {}


class StableDiffusion(Family):
    """SD1.x and SD2.x."""

    name = "sd"
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    loads_lora_files = True

    @property
    def resolution_multiple(self) -> int:
        return max(self.downscale, 8)

    def condition_size(self) -> int:
        positions = self.source.config("text_encoder")["max_position_embeddings"]
        return positions * self.skeleton.config.cross_attention_dim

    def embed(self, models: list[nn.Module], tokens: list[Any]) -> Condition:
        masked = getattr(models[0].config, "use_attention_mask", False)
        mask = tokens[0].attention_mask if masked else None
        return {"text": models[0](tokens[0].input_ids, attention_mask=mask).last_hidden_state}

    def unet_arguments(self, condition: Condition) -> dict[str, Any]:
        return {"encoder_hidden_states": condition["text"]}


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    text_encoders = ("text_encoder", "text_encoder_2")

    def embed(self, models: list[nn.Module], tokens: list[Any]) -> Condition:
        outputs = [
            model(batch.input_ids, output_hidden_states=True)
            for model, batch in zip(models, tokens, strict=True)
        ]
        return {
            "text": torch.cat([output.hidden_states[-2] for output in outputs], dim=-1),
            "pooled": outputs[1].text_embeds,
        }

    def unconditional(self, empty_prompt: Condition) -> Condition:
        if self.source.index.get("force_zeros_for_empty_prompt", True):
            return {name: torch.zeros_like(value) for name, value in empty_prompt.items()}
        return empty_prompt

    def unet_arguments(self, condition: Condition) -> dict[str, Any]:
        added = {"text_embeds": condition["pooled"], "time_ids": condition["framing"]}
        return super().unet_arguments(condition) | {"added_cond_kwargs": added}


class Flow(Family):
    """A U-Net or SiT on a continuous path, in pixels or latents, with or without classes."""

    name = "flow"

    @cached_property
    def flow(self) -> Any:
        """Its scheduler. A preset has none until a method gives it a path."""
        return self.source.load("scheduler") if self.source.has("scheduler") else None

    @cached_property
    def classes(self) -> list[str]:
        if isinstance(self.source, Preset):
            return self.source.classes
        return training_of(self.flow).get("classes", [])

    @property
    def latent_shift(self) -> float:
        if isinstance(self.source, Preset):
            return self.source.latent_shift or 0.0
        return training_of(self.flow).get("latent_shift", 0.0)

    def prompt_encoder(
        self, device: torch.device, dtype: torch.dtype
    ) -> Callable[[Sequence[str]], Condition]:
        def encode(names: Sequence[str]) -> Condition:
            try:
                return {"label": class_numbers(list(names), self.classes)}
            except ValueError as error:
                raise ToolkitError(f"{error}.") from error

        return encode

    def prompt_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.classes).encode()).hexdigest()

    @property
    def resolution_multiple(self) -> int:
        patch = self.skeleton.config.get("patch_size")
        return self.downscale * patch if patch else super().resolution_multiple

    @property
    def bucket_step(self) -> int:
        return 0

    @property
    def is_few_step(self) -> bool:
        return bool(self.flow and (self.flow.config.restarts or self.flow.config.reads_end))

    @property
    def takes_second_time(self) -> bool:
        return True

    def noise_config(self) -> dict[str, Any]:
        return self.flow.config.network if self.flow else {}

    def summary(self) -> str:
        classes = f"{len(self.classes):,} classes" if self.classes else "no classes"
        return f"{self.skeleton.num_parameters() / 1e6:.3g}M parameters, {classes}"

    def unet_arguments(self, condition: Condition) -> dict[str, Any]:
        return {"encoder_hidden_states": None, "class_labels": condition.get("label")}


def family_of(source: ModelSource) -> Family:
    """Recognise a pipeline by its parts, since its class name may be anything."""
    if isinstance(source, Preset) or (source.has_flow_scheduler and not source.has("text_encoder")):
        return Flow(source)
    unet = source.index["unet"][1] if source.has("unet") else None
    if unet == "UNet2DModel" and not source.has("vqvae"):
        return Family(source)
    if unet == "UNet2DConditionModel" and source.has("vae") and source.has("text_encoder"):
        return (StableDiffusionXL if source.has("text_encoder_2") else StableDiffusion)(source)
    raise ToolkitError(
        f"{source.name} is a {source.index.get('_class_name')}; the supported models are SD1.x, "
        "SD2.x, SDXL base, unconditional pixel U-Nets, and those trained here from scratch."
    )
