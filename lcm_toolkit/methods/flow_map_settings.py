"""The settings and defaults that all flow-map methods start from."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.defaults import COMMON, BySize
from lcm_toolkit.settings import BY_MODEL, Location, Positive, TrainSettings, flag

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
GridSize = Annotated[int, Field(ge=2, le=100_000)]
ONLY_FROM_SCRATCH = ("channels", "classes", "dropout", "latent_shift")
ONLY_WITH_TEACHER = (
    *("teacher_config", "style_lora", "negative_prompt", "clip_skip"),
    *("init", "lora_rank"),
)

DEFAULTS = COMMON.updated(
    always={
        "guidance_boost": 1.0,
        "adam_beta1": 0.9,
        "adam_beta2": BySize(0.99, 0.999, 0.999),
        "time_scale": BySize(10.0, 1.0, 1.0),
        "path": "linear",
        "data_spread": 1.0,
        "time_sampler": "uniform",
        "time_mean": -0.4,
        "time_deviation": 1.0,
        "one_step_share": 0.0,
        "end_time": "fixed",
        "gradual_share": BySize(0.033, 0.033, 0.017),
        "distance": "l2",
        "adaptive_power": 0.0,
        "adaptive_constant": 0.01,
        "learned_weighting": False,
        "export_decay": 0.0,
    },
    scratch={
        "max_steps": BySize(3000, 100_000, 400_000),
        "batch_size": BySize(32, 256, 256),
        "learning_rate": BySize(4e-3, 1e-4, 1e-4),
        "learning_rate_decay": BySize("linear", "constant", "constant"),
        "warmup_steps": BySize(50, 0, 0),
        "export_decay": BySize(0.0, 0.9999, 0.9999),
    },
    latent={"data_spread": 1.0},  # as latents are scaled
)


class FlowMapSettings(TrainSettings):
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
    """How start times are sampled."""
    time_mean: Annotated[float, Field(ge=-10, le=10)] = BY_MODEL
    """Mean of log(noise / signal), for the lognormal sampler."""
    time_deviation: Annotated[float, Field(ge=0.1, le=10)] = BY_MODEL
    """Its standard deviation."""
    one_step_share: Share = BY_MODEL
    """Share of samples that start where sampling does, whatever time was sampled."""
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

    def check_start(self) -> None:
        """Refuse what does not go with a teacher, or with a model from scratch."""
        for name in ONLY_FROM_SCRATCH if self.teacher else ONLY_WITH_TEACHER:
            if getattr(self, name):
                start = "--teacher" if self.teacher else "--model"
                raise ToolkitError(f"{flag(name)} does not go with {start}.")
        if self.model and not self.data:
            raise ToolkitError("--model needs images to learn from; give --data.")
        if self.vae and self.channels:
            raise ToolkitError("--channels is for pixels; leave it out with --vae.")
        if self.guidance and self.guidance[-1] > 1 and self.model and not self.label_dropout:
            raise ToolkitError("--guidance needs some --label-dropout.")
