"""What a model family owns. The defaults are those of a flow transformer in diffusers."""

import hashlib
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.guidance import Guidance
from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule, rectified_flow_schedule
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.pipeline_classes import build_pipeline, few_step_class
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY
from lcm_toolkit.pipelines.scheduling_flow_map import per_sample
from lcm_toolkit.runtime.rewriter import Rewriter

# Named tensors, (batch, ...) unless they are one sample's. Only the family knows what they mean.
type Condition = dict[str, Tensor]
# Takes prompts and whether they are for guidance's second branch. Gives one condition for each.
type PromptEncoder = Callable[[Sequence[str], bool], list[Condition]]
# The entry of every condition that holds SDXL's size and crop, under the name that caches have.
TIME_IDS = "framing"
# What a transformer block keeps for its backward pass, per token and channel.
BLOCK_ACTIVATIONS = 24
# For a teacher's own images. A first-order solver needs more steps than DPM-Solver++ does.
EULER_STEPS = 20
# The projections of an attention over image and text together.
JOINT_ATTENTION = (
    *("to_q", "to_k", "to_v", "to_out.0"),
    *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
)


class LoraFactors(NamedTuple):
    """One layer's update is alpha / rank * up @ down."""

    down: Tensor
    up: Tensor
    alpha: float

    def update(self) -> Tensor:
        product = self.up.flatten(1).float() @ self.down.flatten(1).float()
        return (product * (self.alpha / len(self.down))).view(-1, *self.down.shape[1:])


class Family(ABC):
    """One model's configs, and how to run it. `skeleton` is its network without weights."""

    name: ClassVar[str]
    # The pipeline's name for the denoising network, and the class of its stock pipeline.
    component: ClassVar[str] = "transformer"
    pipeline_name: ClassVar[str]
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    # The teacher's usual one.
    guidance_scale: ClassVar[float] = 1.0
    # The ends of the names of the layers that a LoRA adapts.
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    # Whether its stock pipeline can be guided away from a text.
    takes_negative_prompts: ClassVar[bool] = True
    # Whether its network must be told the guidance scale at every call, as `guidance`.
    reads_guidance: ClassVar[bool] = False
    # Its pipeline's default `max_sequence_length`; 0 if it has no such argument.
    usual_text_length: ClassVar[int] = 0
    # Whether a batch's shapes are the same for all prompts, as a CUDA graph needs.
    has_fixed_shapes: ClassVar[bool] = True
    # Whether its VAE takes videos, (batch, channels, frames, height, width).
    vae_takes_frames: ClassVar[bool] = False
    # The side of the patches of the VAE's latents that are folded into channels.
    latent_patch: ClassVar[int] = 1
    # What its pipelines run in on a GPU. Most transformers overflow fp16.
    gpu_dtype: ClassVar[torch.dtype] = torch.bfloat16
    # Whether stock diffusers can load a LoRA file into it. If not, exports are merged.
    loads_lora_files: ClassVar[bool] = True
    # Whether its network has a `time_embedding` that takes a `timestep_cond`.
    takes_timestep_cond: ClassVar[bool] = False
    # Whether all its students are sampled by a FlowMapScheduler, for want of a stock one.
    needs_flow_map_scheduler: ClassVar[bool] = False
    # The config entries in which a network must equal its base's.
    base_keys: ClassVar[tuple[str, ...]] = ("_class_name",)
    # Whether ComfyUI and A1111 run its students, as LoRAs or as single files.
    has_single_files: ClassVar[bool] = False
    rewriter: ClassVar[type[Rewriter]] = Rewriter
    # The pipeline whose code an export carries, and the template of its model card.
    custom_pipeline: ClassVar[Any] = None
    card_template: ClassVar[str] = "export/card.md.jinja"

    def __init__(self, source: ModelSource) -> None:
        self.source, self.skeleton = source, source.skeleton(self.component)
        self.config = self.skeleton.config

    @classmethod
    @abstractmethod
    def recognises(cls, source: ModelSource) -> bool:
        """By its parts, since a pipeline's own class name may be anything."""

    @abstractmethod
    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        """Call the network, with any packing done and undone. The output is shaped like `x`.

        `timesteps` and the output are as the pipeline's scheduler gives and takes them. `extra`
        may hold a `timestep_cond` or a `guidance`, if the family takes one.
        """

    @property
    def defaults(self) -> dict[str, Any]:
        """Settings whose default depends on the family more than on the method."""
        return {"guidance": [self.guidance_scale], "draw_steps": EULER_STEPS}

    @property
    def title(self) -> str:
        """As its users call it."""
        return self.name

    def summary(self) -> str:
        return f"flow with shift {self.schedule.config['shift']:g}"

    def digest(self) -> str:
        """Changes when the network's weights or its noise schedule do."""
        noise = hashlib.sha256(json.dumps(self.noise_config(), sort_keys=True).encode())
        return f"{self.source.weights_digest(self.component)}-{noise.hexdigest()[:16]}"

    # Time.

    @cached_property
    def schedule(self) -> NoiseSchedule:
        """The teacher's."""
        return rectified_flow_schedule(self.source.load("scheduler"))

    def teacher_times(self, steps: int, resolution: int) -> Tensor:
        """Where each step of its own pipeline starts."""
        return self.schedule.sampling_times(steps)

    def noise_config(self) -> dict[str, Any]:
        return self.schedule.config

    def few_step_schedule(
        self, as_lora: bool, quartered: bool = False, config: dict[str, Any] | None = None
    ) -> NoiseSchedule:
        """That of a student which always jumps to data, with the stock scheduler that samples it.

        `quartered` asks for four evenly spaced timesteps. `config` overrides the teacher's.
        """
        own = (config or self.schedule.config) | {"stochastic_sampling": True}
        return rectified_flow_schedule(diffusers.FlowMatchEulerDiscreteScheduler(**own))

    @property
    def has_guidance_input(self) -> bool:
        """Whether it is a student that was given one."""
        return self.config.get("time_cond_proj_dim") is not None

    @property
    def only_inpaints(self) -> bool:
        """Whether its network also reads a mask and the masked image."""
        return False

    @property
    def is_few_step(self) -> bool:
        return STUDENT_KEY in self.schedule.scheduler.config

    # Guidance. A scale is always that of the teacher's own pipeline.

    def guidance(self, low: float, high: float) -> Guidance:
        """How the teacher applies this range."""
        return Guidance("classifier-free", low, high)

    def guided(
        self, without: Estimate, given: Estimate, scale: Tensor, x: Tensor, t: Tensor
    ) -> Estimate:
        """Classifier-free guidance, from the estimates without and with the prompt."""
        weight = per_sample(scale, x)
        return Estimate(*(a.lerp(b, weight) for a, b in zip(without, given, strict=True)))

    def guided_call(self, scale: float, negative_prompt: Any) -> dict[str, Any]:
        """The stock pipeline's arguments for the guided teacher."""
        negative = {"negative_prompt": negative_prompt} if negative_prompt else {}
        return {"guidance_scale": scale} | negative

    def unguided(self, trained_scale: float) -> dict[str, Any]:
        """Its arguments for one network call a step, as a student's LoRA needs."""
        return {"guidance_scale": 1.0}

    # Images.

    @property
    def image_components(self) -> tuple[str, ...]:
        return ("vae",) if self.source.has("vae") else ()

    @cached_property
    def downscale(self) -> int:
        """Pixels per latent position, along one side."""
        return self.source.downscale() * self.latent_patch

    @property
    def vae_width(self) -> int:
        """The channels of its outermost layers."""
        return self.source.config("vae")["block_out_channels"][0]

    @property
    def latent_shift(self) -> float:
        """Subtracted from the VAE's latents before they are scaled."""
        return self.source.config("vae").get("shift_factor") or 0.0

    def latent_statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        """For each channel or for all, what is subtracted from latents, and then their scale."""
        config = vae.config
        mean, std = (
            torch.tensor(config.latents_mean or [0.0]),
            torch.tensor(config.latents_std or [1.0]),
        )
        return mean + self.latent_shift, config.get("scaling_factor", 1.0) / std

    @property
    def latent_channels(self) -> int:
        return self.config.in_channels

    def latent_shape(self, resolution: int) -> tuple[int, int, int]:
        return self.latent_channels, resolution // self.downscale, resolution // self.downscale

    @property
    def native_resolution(self) -> int:
        size = self.config.sample_size
        return self.downscale * (size if isinstance(size, int) else min(size or [0]))

    @cached_property
    def patch_size(self) -> int:
        """Latent positions per token, along one side."""
        return self.config.patch_size

    @property
    def resolution_multiple(self) -> int:
        return self.downscale * self.patch_size

    @property
    def bucket_step(self) -> int:
        """How much the sides of aspect buckets differ; 0 for a model that makes only squares."""
        return 8 * self.downscale if self.image_components else 0

    # Prompts.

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

    @property
    def text_components(self) -> tuple[str, ...]:
        encoders = list(filter(self.source.has, self.text_encoders))
        return (*encoders, *(name.replace("text_encoder", "tokenizer") for name in encoders))

    def prompt_digest(self) -> str:
        """Changes when a prompt's condition would."""
        length = f"+{self.text_length}" if self.text_length else ""
        return self.source.fingerprint(*self.text_components) + length

    @property
    def text_length(self) -> int:
        return self.source.max_sequence_length or self.usual_text_length

    @classmethod
    def skipped_text_layers(cls, source: ModelSource, clip_skip: int) -> int:
        """How many more of its text encoder's last layers `--clip-skip` leaves out."""
        raise ToolkitError(f"--clip-skip is for SD and SDXL, and {source.name} is neither.")

    def prompt_options(self) -> Any:
        """Any option of its pipeline that changes the condition of a negative prompt."""
        return None

    def prompt_encoder(self, device: torch.device, dtype: torch.dtype) -> PromptEncoder:
        """Load the text encoders alone, inside a stock pipeline."""
        pipeline = build_pipeline(self.pipeline_class(), self.source, dtype, self.text_components)
        for name in filter(self.source.has, self.text_encoders):
            getattr(pipeline, name).to(device)

        @torch.no_grad()
        def encode(prompts: Sequence[str], negative: bool) -> list[Condition]:
            with _without_warnings(type(pipeline).__module__):  # one for each truncated prompt
                return self.encode_prompts(pipeline, list(prompts), negative, device)

        return encode

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        """Each prompt's condition, by the pipeline's `encode_prompt`.

        Its `text` is (tokens, width). Where prompts differ in length, `collate` pads every entry
        with zeros, so a `mask` of ones tells the tokens that count.
        """
        raise NotImplementedError

    @staticmethod
    def collate(rows: Sequence[Condition]) -> Condition:
        def stacked(values: list[Tensor]) -> Tensor:
            is_even = all(value.shape == values[0].shape for value in values)
            return torch.stack(values) if is_even else nn.utils.rnn.pad_sequence(values, True)

        return {name: stacked([row[name] for row in rows]) for name in rows[0]}

    @cached_property
    def tokenizer(self) -> Any:
        """The one that reads furthest."""
        return self.source.load(self.text_components[-1])

    def count_truncated(self, prompts: Sequence[str]) -> int:
        tokens = self.tokenizer(list(prompts), verbose=False).input_ids
        limit = self.text_length or self.tokenizer.model_max_length
        return sum(len(ids) > limit for ids in tokens)

    def text_summary(self, condition: Condition) -> Tensor:
        """Each prompt as one vector: (batch, width)."""
        if (mask := condition.get("mask")) is None:
            return condition["text"].mean(1)
        return (condition["text"] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    # Inside the network.

    def blocks(self, network: Any) -> list[nn.Module]:
        """Its repeated blocks, in the order in which they run."""
        return [x for x in network.modules() if type(x).__name__ in network._no_split_modules]

    def feature_tap(self, network: Any) -> nn.Module | None:
        """The module whose output a discriminator reads."""
        blocks = self.blocks(network)
        return blocks[(len(blocks) - 1) // 2]

    @property
    def feature_width(self) -> int:
        return self.config.num_attention_heads * self.config.attention_head_dim

    def feature_map(self, output: Any, x: Tensor) -> Tensor:
        """The tap's output as (batch, feature_width, rows, columns). Image tokens come last."""
        rows, columns = (side // self.patch_size for side in x.shape[2:])
        tokens = output[-1] if isinstance(output, tuple) else output
        return tokens[:, -rows * columns :].mT.unflatten(2, (rows, columns))

    def tokens(self, resolution: int) -> int:
        """How many pass through each block, for estimates."""
        return (resolution // self.resolution_multiple) ** 2 + self.text_length

    def saved_activations(self, resolution: int) -> int:
        """Roughly how many numbers one sample's forward pass keeps for the backward pass."""
        tokens = self.tokens(resolution)
        return BLOCK_ACTIVATIONS * self.feature_width * len(self.blocks(self.skeleton)) * tokens

    @property
    def checkpointed_fraction(self) -> float:
        """What gradient checkpointing leaves: each block's input, and one block with gradients."""
        return min(1, 1 / BLOCK_ACTIVATIONS + 2 / len(self.blocks(self.skeleton)))

    def forward_flops(self, resolution: int) -> float:
        """Roughly those of one sample's forward pass."""
        tokens, width = self.tokens(resolution), self.feature_width
        return len(self.blocks(self.skeleton)) * tokens * width * (24 * width + 4 * tokens)

    def condition_size(self) -> int:
        """The most numbers in one prompt's condition, for estimating the cache; 0 if unknown."""
        widths = (self.config.get(name) for name in ("joint_attention_dim", "cap_feat_dim"))
        return self.text_length * next(filter(None, widths), 0)

    # Pipelines and files.

    @classmethod
    def pipeline_class(cls, task: str = "text-to-image", controlnet: bool = False) -> Any:
        """The stock one; None if the family has no such task."""
        is_plain = task == "text-to-image" and not controlnet
        return getattr(diffusers, cls.pipeline_name) if is_plain else None

    def student_pipeline_class(self, stock: Any) -> Any:
        return few_step_class(stock, self.custom_pipeline)

    def accepts_controlnet(self, controlnet: Any) -> bool:
        return False

    def lora_names(self, component: str, path: str) -> list[str]:
        """What LoRA files may call a layer. Dots and underscores count as the same."""
        prefixes = [f"{component}."]
        if component == self.component:
            prefixes += ["", "diffusion_model.", "lycoris_", f"lora_{component}_"]
        return [prefix + path for prefix in prefixes]

    def lora_tensors(self, layers: dict[str, LoraFactors]) -> dict[str, Tensor]:
        """A LoRA file's tensors. diffusers' layout has no alpha, so that goes into the weights."""
        tensors = {}
        for path, (down, up, alpha) in layers.items():
            tensors[f"{self.component}.{path}.lora_A.weight"] = down
            tensors[f"{self.component}.{path}.lora_B.weight"] = up * (alpha / len(down))
        return tensors

    def file_header(self, is_lora: bool) -> dict[str, str]:
        """What readers look for in a safetensors header."""
        return {}

    def single_file_tensors(self, network: Any, guidance_scale: float) -> dict[str, Tensor]:
        """A whole checkpoint with this network in it, as ComfyUI and A1111 read it."""
        raise NotImplementedError


def rows_of(batch: Condition) -> list[Condition]:
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def unpadded(texts: Sequence[Tensor]) -> list[Condition]:
    """Texts of different lengths, each with the mask that tells it from `collate`'s padding."""
    return [{"text": x, "mask": x.new_ones(len(x), dtype=torch.bool)} for x in texts]


@contextmanager
def _without_warnings(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    logger.addFilter(is_error := lambda record: record.levelno > logging.WARNING)
    try:
        yield
    finally:
        logger.removeFilter(is_error)
