"""Settings of the flow-map methods. Their defaults, and so the methods, are rows of defaults.py."""

import math
import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.settings import (
    BY_MODEL,
    BatchSize,
    Location,
    Positive,
    Several,
    flag,
)

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
GridSize = Annotated[int, Field(ge=2, le=100_000)]
PRESETS = r"^(unet-(tiny|cifar)|sit-(t|s|b|l|xl)/[1-9]\d?)$"
ONLY_FROM_SCRATCH = ("channels", "classes", "dropout", "latent_shift")
ONLY_WITH_TEACHER = ("teacher_config", "style_lora", "negative_prompt", "init")


class FlowMapSettings(MethodSettings):
    uses_lora = True
    is_flow_map = True
    shared_defaults: ClassVar[tuple[str, ...]] = ("flow map",)
    # What a student may start from.
    starts: ClassVar[tuple[str, ...]] = ("model",)
    # Whether it learns --guidance without a teacher. If not, sampling applies it.
    learns_guidance: ClassVar[bool] = False
    # The least and most noise over signal, where the path and the teacher leave that open.
    noise_ratios: ClassVar[tuple[float, float]] = (0.0, math.inf)

    teacher: Location = BY_MODEL
    """The model to distil: Hub id, folder or checkpoint; `bundled` is the demo's teacher."""
    model: str | None = None
    """Train this network from scratch: unet-tiny, unet-cifar, or sit-t|s|b|l|xl/PATCH."""
    channels: Annotated[Literal[1, 3], BeforeValidator(int)] | None = None
    """1 for a grey --model in pixels. With --vae it works in that VAE's latents."""
    latent_shift: Annotated[float, Field(ge=-100, le=100)] = BY_MODEL
    """Subtracted from a --model's latents before they are scaled. Default: the VAE's own."""
    labels: bool = True
    """Take the names of the folders in --data as the classes of a --model."""
    classes: list[str] | None = None
    """Those names, in the model's order. Default: sorted."""
    label_dropout: Rate = 0.1
    """Share of samples that a --model sees without their class."""
    dropout: Rate = 0.0
    """Dropout within a --model's blocks."""
    time_scale: Positive = BY_MODEL
    """A --model's time input runs from 0 to this."""
    export_decay: Rate = BY_MODEL
    """Decay of the average of the weights that is validated and exported; 0 keeps none."""
    adam_beta1: Rate = BY_MODEL
    """Decay of Adam's first moment."""
    adam_beta2: Rate = BY_MODEL
    """Decay of Adam's second moment."""

    path: Literal["edm", "linear", "cosine"] = BY_MODEL
    """The path from data to noise."""
    data_spread: Positive = BY_MODEL
    """The standard deviation that the path assumes of the data."""
    time_sampler: Literal["uniform", "lognormal"] = BY_MODEL
    """How start times are drawn."""
    time_mean: Annotated[float, Field(ge=-10, le=10)] = BY_MODEL
    """Mean of log(noise / signal), for the lognormal sampler."""
    time_deviation: Annotated[float, Field(ge=0.1, le=10)] = BY_MODEL
    """Its standard deviation."""
    one_step_share: Share = BY_MODEL
    """Share of samples that start where sampling does, whatever time was drawn."""
    end_time: Literal["fixed", "random", "gradual"] = BY_MODEL
    """Jumps end at data, at a random time, or first the one and then the other."""
    gradual_share: Annotated[float, Field(gt=0, le=1)] = BY_MODEL
    """Share of the run after which gradual ends are all random."""
    distance: Literal["l2", "l1", "huber", "lpips", "mmd"] = BY_MODEL
    """Between a prediction and its target. lpips needs pixels and the lpips extra."""
    adaptive_power: Share = BY_MODEL
    """Each sample's loss is divided by itself plus --adaptive-constant, to this power."""
    adaptive_constant: Positive = BY_MODEL
    """See --adaptive-power."""
    learned_weighting: bool = BY_MODEL
    """Divide the loss by a learned estimate of its size at each time."""

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        given = [name for name in ("teacher", "model") if getattr(self, name)]
        if len(given) != 1 or given[0] not in self.starts:
            both = ", not both" if len(self.starts) == len(given) == 2 else ""
            raise ValueError(f"{self.method} takes {' or '.join(map(flag, self.starts))}{both}.")
        if self.model and not re.match(PRESETS, self.model):
            raise ValueError(
                f"There is no --model {self.model}; use unet-tiny, unet-cifar, "
                "or a SiT such as sit-b/2."
            )
        for name in ONLY_FROM_SCRATCH if self.teacher else (*ONLY_WITH_TEACHER, "lora_rank"):
            if getattr(self, name):
                raise ValueError(f"{flag(name)} does not go with {flag(given[0])}.")
        if self.model and not self.data:
            raise ValueError("--model needs images to learn from; give --data.")
        if self.vae and self.channels:
            raise ValueError("--channels is for pixels; leave it out with --vae.")
        return self

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.guidance and len(set(self.guidance)) > 1:
            raise ValueError(f"{self.method} takes one --guidance, not a range.")
        if self.fsdp:
            raise ValueError(f"{self.method} cannot shard its networks; leave out --fsdp.")
        if self.distance in ("lpips", "mmd") and not isinstance(self, ConsistencySettings):
            raise ValueError(f"{self.method} compares velocities; use --distance l2, l1 or huber.")
        if self.ema_decay and not isinstance(self, ConsistencySettings | ShortcutSettings):
            raise ValueError(f"{self.method} has no target network; leave out --ema-decay.")
        if self.guidance and self.usual_guidance > 1 and self.model and not self.label_dropout:
            raise ValueError("--guidance needs some --label-dropout.")
        return self

    @property
    def preset(self) -> str | None:
        return self.model

    @property
    def exported_average(self) -> float:
        return self.export_decay

    def adam_betas(self, player: str) -> tuple[float, float]:
        return self.adam_beta1, self.adam_beta2

    @property
    def reads_end(self) -> bool:
        return self.end_time != "fixed"

    @property
    def restarts(self) -> bool:
        """Whether sampling jumps to data at every step, and adds noise again."""
        return not self.reads_end

    @property
    def sampling_guidance(self) -> float:
        return 1.0 if self.teacher or self.learns_guidance else self.usual_guidance


class FlowSettings(FlowMapSettings):
    """Plain flow matching from scratch: the many-step baseline, and a teacher for the others."""

    method = "flow"
    implementation = "lcm_toolkit.methods.flow:FlowMatching"
    sampling_steps = 50

    @model_validator(mode="after")
    def _check_no_jumps(self) -> Self:
        if self.end_time not in (None, "fixed"):
            raise ValueError("flow learns no jumps; leave out --end-time.")
        return self

    @property
    def restarts(self) -> bool:
        return False

    @property
    def passes_per_sample(self) -> float:
        return 3


class ConsistencySettings(FlowMapSettings):
    implementation = "lcm_toolkit.methods.consistency:Consistency"
    noise_ratios = (0.002, 80.0)

    grid_size: Annotated[list[GridSize], Several, Field(min_length=1, max_length=2)] = BY_MODEL
    """Points of the time grid: one number, or those at the run's start and end."""
    curriculum: Literal["root", "doubling"] = BY_MODEL
    """How the grid grows from the one to the other."""
    solver: Literal["euler", "ddim", "heun"] = BY_MODEL
    """For the step from one point to the next."""
    gap_weighting: bool = BY_MODEL
    """Divide the loss by the length of that step."""
    group_size: Annotated[int, Field(ge=1, le=64)] = 4
    """Samples that --distance mmd compares as a set."""

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if self.grid_size and self.grid_size[0] > self.grid_size[-1]:
            raise ValueError("--grid-size takes the smaller size first.")
        return self

    @property
    def samples_per_group(self) -> int:
        return self.group_size if self.distance == "mmd" else 1

    @property
    def passes_per_sample(self) -> float:
        return 4 + (4 if self.teacher else 0)


class CdSettings(ConsistencySettings):
    """Consistency distillation."""

    method = "cd"
    starts = ("teacher",)


class CtSettings(ConsistencySettings):
    """Consistency training from scratch."""

    method = "ct"
    takes_small_differences = True


class IctSettings(ConsistencySettings):
    """Improved consistency training from scratch."""

    method = "ict"
    takes_small_differences = True


class ImmSettings(ConsistencySettings):
    """Inductive moment matching from scratch."""

    method = "imm"
    takes_small_differences = True
    implementation = "lcm_toolkit.methods.imm:MomentMatching"
    noise_ratios = (0.001, 83.0)  # on the paper's path, t up to 0.994

    @model_validator(mode="after")
    def _check_own_weight(self) -> Self:
        if self.gap_weighting:
            raise ValueError("imm has a weighting of its own; leave out --gap-weighting.")
        return self


class ShortcutSettings(FlowMapSettings):
    """A shortcut model from scratch, which doubles its step by bootstrapping."""

    method = "shortcut"
    implementation = "lcm_toolkit.methods.shortcut:Shortcut"
    learns_guidance = True

    jump_share: Annotated[float, Field(gt=0, lt=1)] = BY_MODEL
    """Share of samples that learn a jump. The others learn the field."""
    finest_steps: Annotated[int, Field(ge=2, le=1024)] = BY_MODEL
    """The field is learned as this many steps: a power of 2."""

    @model_validator(mode="after")
    def _check_own_times(self) -> Self:
        if self.finest_steps and self.finest_steps.bit_count() > 1:
            raise ValueError("--finest-steps must be a power of 2.")
        own = self.end_time in (None, "random") and self.time_sampler in (None, "uniform")
        if not own or self.one_step_share:
            raise ValueError(
                "shortcut's times are halves, quarters and so on; leave out --end-time, "
                "--time-sampler and --one-step-share."
            )
        return self

    @property
    def passes_per_sample(self) -> float:
        return 3 + 2 * self.jump_share


class ContinuousSettings(FlowMapSettings):
    starts: ClassVar[tuple[str, ...]] = ("teacher", "model")
    takes_tangents = True

    grid_size: GridSize | None = None
    """Train in discrete time, on steps of a grid of this size. Default: continuous time."""
    solver: Literal["euler", "ddim", "heun"] = BY_MODEL
    """For those steps."""
    tangent_warmup: Share = BY_MODEL
    """Share of the run over which the derivative's weight rises from 0 to 1."""


class ScmSettings(ContinuousSettings):
    """A continuous-time consistency model: sCT from scratch, or sCD from a teacher."""

    method = "scm"
    implementation = "lcm_toolkit.methods.scm:ContinuousConsistency"
    noise_ratios = (0.0, 80.0)

    @property
    def passes_per_sample(self) -> float:
        return 6 + (2 if self.teacher else 0)


class MeanFlowSettings(ContinuousSettings):
    """MeanFlow, from scratch or from a teacher."""

    method = "meanflow"
    implementation = "lcm_toolkit.methods.meanflow:MeanFlow"
    learns_guidance = True

    jump_share: Annotated[float, Field(gt=0, le=1)] = BY_MODEL
    """Share of samples that learn a jump. The others learn the field."""
    guidance_kappa: Rate = 0.5
    """How much of --guidance a --model takes from its own class-conditional velocity."""
    guided_times: Annotated[list[Share], Field(min_length=2, max_length=2)] = Field([0.0, 1.0])
    """The part of the path, from 0 at data to 1 at noise, where a --model guides itself."""

    @property
    def passes_per_sample(self) -> float:
        return 3 + 3 * self.jump_share + (2 if self.teacher or self.usual_guidance > 1 else 0)


class EscSettings(MeanFlowSettings):
    """An explicit shortcut model from scratch: MeanFlow with less noisy targets."""

    method = "esc"
    implementation = "lcm_toolkit.methods.esc:ExplicitShortcut"
    starts = ("model",)
    shared_defaults = ("flow map", "meanflow")

    plug_in_share: Share = BY_MODEL
    """Share of samples whose velocity is the plug-in one, over the samples of their pass."""
    class_group_size: BatchSize = BY_MODEL
    """Batches consist of groups of one class and this size; 1 turns that off."""

    @property
    def samples_per_group(self) -> int:
        return self.class_group_size if self.classes else 1

    @property
    def groups_by_class(self) -> bool:
        return self.samples_per_group > 1


METHODS = (
    *(CdSettings, CtSettings, IctSettings, ScmSettings, ShortcutSettings, ImmSettings),
    *(MeanFlowSettings, EscSettings, FlowSettings),
)
