"""Every verb's settings. Flags, YAML files and Python keywords all pass through these classes.

Nothing here imports torch, so that `--help` and a mistyped flag answer at once.
"""

import difflib
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import read_json

# Stands for a default that depends on the model; see each method's `defaults`.
BY_MODEL: Any = None
BUNDLED = "bundled"


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _anchored(value: Any) -> Any:
    """Make a local path absolute, so that it means the same to a resumed run. Leave Hub ids."""
    if not isinstance(value, str | Path) or value in ("", BUNDLED):
        return value
    path = Path(value).expanduser()
    is_pattern = path.suffix in (
        ".tar",
        ".parquet",
        ".arrow",
        ".zip",
        ".gz",
        ".tgz",
    ) and ":" not in str(value)
    return os.path.abspath(path) if is_pattern or os.path.exists(path) else str(value)  # noqa: PTH100, PTH110


def _as_size(value: Any) -> Any:
    sides = value if isinstance(value, list | tuple) else re.split("[xX\u00d7]", str(value))
    if len(sides) > 2:
        raise ValueError("give one side, or WIDTHxHEIGHT")
    return (*sides, *sides)[:2]


Several = BeforeValidator(_as_list)
Location = Annotated[str, BeforeValidator(_anchored), Field(min_length=1)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
# Every number has a limit, far above any real use, so that a slip is refused at once.
Count = Annotated[int, Field(ge=1, le=10**9)]
CountOrZero = Annotated[int, Field(ge=0, le=10**9)]
Positive = Annotated[float, Field(gt=0, le=10**6)]
NonNegative = Annotated[float, Field(ge=0, le=10**6)]
BatchSize = Annotated[int, Field(ge=1, le=65_536)]
MAX_SIDE = 8192
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Locations = Annotated[list[Location], Several]
Scale = Annotated[float, Field(ge=1, le=100)]
ClipSkip = Annotated[int, Field(ge=1, le=24)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_as_size)]


def _shown(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return "so large"
    text = str(value) if isinstance(value, str | Path) else reprlib.repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, where None means "not given", and report a fault by its flag."""
        try:
            return cls.model_validate({k: v for k, v in values.items() if v is not None})
        except ValidationError as error:
            fault = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            reason = fault["msg"].removeprefix("Value error, ")
            if not fault["loc"]:
                raise ToolkitError(reason) from None
            name = str(fault["loc"][0])
            if fault["type"] == "missing":
                raise ToolkitError(f"{flag(name)} is required.") from None
            if fault["type"] == "extra_forbidden":
                raise ToolkitError(cls.unknown(name)) from None
            raise ToolkitError(
                f"{flag(name)} cannot be {_shown(fault['input'])}: {reason[0].lower()}{reason[1:]}."
            ) from None

    @classmethod
    def unknown(cls, name: str) -> str:
        close = difflib.get_close_matches(name.strip("-").replace("-", "_"), cls.model_fields, n=1)
        return f"There is no setting {name}" + (
            f"; did you mean {flag(close[0])}?" if close else "."
        )


def recorded_settings(folder: Path) -> dict[str, Any]:
    """Those of the run in this folder, if there is one."""
    record = folder / "run.json"
    return read_json(record).get("settings", {}) if record.is_file() else {}


class TeacherSettings(Settings):
    """All that makes up a teacher. A student records these, to find its base and its yardstick."""

    teacher: Location
    """Hub id, diffusers folder or .safetensors checkpoint; `bundled` is the demo's teacher."""
    teacher_config: Location | None = None
    """Configs and tokenizers for a single-file teacher. Default: its family's."""
    vae: Location | None = None
    """A VAE to use instead of the teacher's: Hub id, folder or .safetensors file."""
    style_lora: Locations = []
    """LoRAs to merge into the teacher first."""
    style_weight: Annotated[list[Annotated[float, Field(ge=-100, le=100)]], Several] = Field([1.0])
    """The strength of each."""
    clip_skip: ClipSkip | None = None
    """Read the text encoder's Nth layer from the end, as A1111 counts: anime models want 2."""
    max_sequence_length: Annotated[int, Field(ge=1, le=512)] | None = None
    """The most tokens of a prompt that a transformer reads. Default: its pipeline's."""
    negative_prompt: str = ""
    """Distil the teacher as guided away from this text."""
    prediction_type: Literal["epsilon", "v_prediction"] | None = None
    """Override what the teacher's files say."""
    zero_snr: bool | None = None
    """Override whether its schedule ends at zero signal."""

    @model_validator(mode="after")
    def _check_styles(self) -> Self:
        styles, weights = len(self.style_lora), len(self.style_weight)
        if styles and styles != weights and self.style_weight != [1.0]:
            raise ValueError(
                f"Give one --style-weight for each --style-lora, not {weights} for {styles}."
            )
        return self

    @property
    def style_weights(self) -> list[float]:
        return (self.style_weight * len(self.style_lora))[: len(self.style_lora)]


class TrainSettings(TeacherSettings):
    """What every method takes."""

    method: ClassVar[str]

    data: Location | None = None
    """Prompt file, image folder or archive, shards, or Hub data set. Default: our prompts."""
    prompt_prefix: str = ""
    """Text to put before every caption or prompt, in training and validation."""
    output: UserPath
    """Folder for the student and the run's files. Repeating the command resumes it."""
    init: Location | None = None
    """A student or LoRA of this teacher to start from: Hub id, folder or LoRA file."""
    max_steps: Count | None = None
    """Optimiser steps. Default: by model size, unless --max-minutes is given."""
    max_minutes: Positive | None = None
    """Time for generating, encoding and training. Loading and the export come on top."""
    batch_size: BatchSize = BY_MODEL
    """Samples per step, over all devices and accumulation."""
    learning_rate: Positive = BY_MODEL
    """Peak learning rate."""
    resolution: Side = BY_MODEL
    """Side of the training images in pixels."""
    guidance: Annotated[list[Scale], Several, Field(min_length=1, max_length=2)] = BY_MODEL
    """The teacher's guidance_scale to distil: one value, or a range for a full student."""
    lora_rank: Annotated[int, Field(ge=0, le=4096)] = BY_MODEL
    """Rank of the adapters; 0 trains all weights."""
    lora_alpha: Positive = BY_MODEL
    """The adapters' update is scaled by alpha / rank. Unset, it equals the rank."""
    seed: Seed = 0
    """Seed of all randomness."""
    learning_rate_decay: Literal["constant", "linear"] = BY_MODEL
    """Keep the rate, or lower it to zero over the run."""
    warmup_steps: CountOrZero = BY_MODEL
    """Steps over which the rate rises from zero."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    optimizer: Literal["adamw", "adamw-8bit", "muon"] = BY_MODEL
    """adamw, unless auto picks muon, which is for LoRAs. The 8-bit one needs the 8bit extra."""
    aspect_buckets: bool = True
    """Keep images near their shape, instead of cropping them square."""
    max_samples: Count | None = None
    """Most images to encode, or the number to generate. Default: what the run will use."""
    draw_steps: Annotated[int, Field(ge=1, le=250)] = BY_MODEL
    """DPM-Solver++ steps for each image that the teacher generates."""
    cache_dir: UserPath | None = None
    """Where latents and embeddings are kept. Default: beside the Hugging Face cache."""
    mixed_precision: Literal["no", "fp16", "bf16"] | None = None
    """Default: accelerate's fp16 or bf16 if set, else bf16 where it is the faster."""
    quantize: Literal["no", "int8", "fp8"] | None = None
    """Hold a LoRA run's frozen transformer in 8 bits. Default: int8 if nothing else fits."""
    device_batch_size: BatchSize | None = None
    """Samples per micro-batch. Default: as many as fit."""
    gradient_checkpointing: bool | None = None
    """Trade time for memory. Default: only if one sample would not fit otherwise."""
    fsdp: bool = False
    """Shard a full student and its optimiser over the processes (FSDP2)."""
    attention: Literal["auto", "sdpa", "xformers"] = "auto"
    """Attention kernel; auto takes the faster one on CUDA."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. Default: each minute, or less often if saving is slow."""
    keep_checkpoints: Count = 2
    """Recent checkpoints to keep, besides the best one."""
    validate_every: CountOrZero | None = None
    """Steps between validations; 0 turns them off. Default: within 10% of the run."""
    report_to: Annotated[list[str], Several] = []
    """accelerate trackers to log to, such as tensorboard or wandb."""
    push_to_hub: str | None = None
    """Hub repository to upload the student to."""
    hub_public: bool = False
    """Allow that repository to be public."""
    dry_run: bool = False
    """Print the resolved settings and estimates, reading configs only."""
    device_memory: Positive | None = None
    """With --dry-run: plan for a GPU of this many GB, instead of this machine's device."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = BY_MODEL
    """Decay of the target network's weights; 0 uses the student itself."""
    guidance_boost: Annotated[float, Field(ge=1, le=10**6)] = BY_MODEL
    """Above 1, the guidance input learns this much faster, and from its smooth features only."""


class FindsTeacher(Settings):
    """For a student whose teacher had local parts, if those cannot be found."""

    vae: Location | None = None
    """The --vae that it was trained with. Default: the one that it names."""
    style_lora: Locations = []
    """The --style-lora that it was trained with. Default: those that it names."""
    clip_skip: ClipSkip | None = None
    """As in training. Default: the student's own."""
    teacher_config: Location | None = None
    """Configs and tokenizers for a single file of an unusual architecture."""

    def teacher_parts(self, teacher: str | None) -> dict[str, Any]:
        given = {"teacher": teacher} | self.model_dump(include=set(FindsTeacher.model_fields))
        return {name: value for name, value in given.items() if value}


class GenerateSettings(FindsTeacher):
    model: Location
    """Hub id, folder or .safetensors file of the student."""
    prompt: Annotated[list[str], Several] = []
    """One or more prompts."""
    output: UserPath
    """Folder for the images. Existing ones are kept."""
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Sampling steps. Default: the student's own."""
    seed: Seed = 0
    """Seed of each prompt's first image; further images count up from it."""
    count: Annotated[int, Field(ge=1, le=100_000)] = 1
    """Images per prompt."""
    guidance: NonNegative | None = None
    """guidance_scale, for a student that has a guidance input or with --negative-prompt."""
    negative_prompt: str = ""
    """Text to guide away from. A student then runs twice a step, at --guidance 1.5 by default."""
    resolution: Size | None = None
    """One side, or WIDTHxHEIGHT. Default: that of --image, or what the student was trained on."""
    image: UserPath | None = None
    """An image to start from."""
    mask: UserPath | None = None
    """Repaint only where this image is white or transparent."""
    strength: Annotated[float, Field(gt=0, le=1)] | None = None
    """How much noise is added to --image. Default: 0.5, or 1 with --mask."""
    base: Location | None = None
    """Base model for a LoRA. Default: the one that it names."""


class EvaluateSettings(FindsTeacher):
    model: Location
    """Hub id, folder or .safetensors file of the student."""
    output: UserPath
    """Folder for the report."""
    teacher: Location | None = None
    """Hub id or folder of its teacher. Default: the one that it names."""
    prompts: UserPath | Annotated[list[str], Field(min_length=1)] | None = None
    """Text file with one prompt per line. Default: those of ours that training leaves out."""
    samples: Annotated[int, Field(ge=8, le=50_000)] = 400
    """Images per row of the comparison."""
    compare: Locations = []
    """Other students of the same teacher, such as a published LCM-LoRA."""
    real: UserPath | None = None
    """Folder of real images to measure against, instead of the teacher's samples or the data."""
    metrics: Annotated[list[Literal["dino", "clip", "fid", "resnet"]], Several] = ["dino", "clip"]
    """Any of dino, clip, fid and resnet. Unless this is given, an ADD student also gets resnet."""
    clip_model: str = "hf-hub:laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
    """The open_clip model for CLIP score: hf-hub:ID or local-dir:PATH."""
    guidance: Scale | None = None
    """The teacher's guidance_scale. Default: what the student was distilled at, else 7.5."""
    teacher_steps: Annotated[int, Field(ge=1, le=250)] = 25
    """DPM-Solver++ steps of the teacher's own samples."""
    seed: Seed = 0
    """Seed of all samples."""
    cache_dir: UserPath | None = None
    """Where the teacher's features are kept. Default: beside the Hugging Face cache."""


class ExportSettings(FindsTeacher):
    model: Location
    """A training run's folder, finished or not; or any LoRA or model that `generate` takes."""
    format: Literal["diffusers", "lora", "single-file"] | None = None
    """A pipeline or one checkpoint file, with any LoRA merged in; or a run's LoRA alone.

    Default: single-file if --output ends in .safetensors, else diffusers."""
    output: UserPath
    """A new or empty folder; for a LoRA or single-file, a new .safetensors file."""
    base: Location | None = None
    """The checkpoint to merge a LoRA into. Default: the one that it names."""
    teacher: Location | None = None
    """Where the run's teacher is now, if it cannot be found."""
    guidance: Scale | None = None
    """The guidance_scale to bake into a single file. Default: the student's usual one."""
    checkpoint: Literal["last", "best"] | CountOrZero | None = None
    """last, best, or a step number. Default: the one that the run itself exported."""


class StreamSettings(Settings):
    strength: Annotated[float, Field(gt=0, le=1)] = 0.5
    num_inference_steps: Annotated[int, Field(ge=1, le=50)] | None = None
    seed: Seed = 0
    size: tuple[int, int] | None = None
    guidance_scale: NonNegative | None = None
    controlnet_conditioning_scale: Annotated[float, Field(ge=0, le=100)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=64)] = 1
    live: bool = False


class PlaySettings(FindsTeacher):
    model: Location
    """Hub id, folder or LoRA file of the student. A run's folder also offers its checkpoints."""
    base: Location | None = None
    """Its base model and teacher. Default: the one that it names."""
    host: str = "127.0.0.1"
    """The address to listen on. Anyone who can reach it can use the page."""
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """Default: the first free one from 7860."""
    share: bool = False
    """Also serve it to the whole internet, through a Gradio share link."""


class DemoSettings(Settings):
    output: UserPath = Field(Path("lcm-demo"), validate_default=True)
    """Folder for the student, the comparison and the report."""
    max_minutes: Positive = 2.5
    """Time for distilling."""
