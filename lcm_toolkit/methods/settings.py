"""The methods by name, with their own settings. Free of torch, like the common settings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import read_json
from lcm_toolkit.methods import flow_settings
from lcm_toolkit.methods.base_settings import MethodSettings, Outcome
from lcm_toolkit.settings import (
    BY_MODEL,
    Count,
    CountOrZero,
    Location,
    NonNegative,
    Positive,
    read_config,
)

# What a consistency pair costs in forward passes, by solver.
PAIR_PASSES = {"ddim": 6, "heun": 8}


class LcmSettings(MethodSettings):
    """Latent consistency distillation of all weights, with a guidance input."""

    method = "lcm"
    implementation = "lcm_toolkit.methods.lcm:LatentConsistency"
    uses_lora = False

    skip_steps: Count = BY_MODEL
    """Timesteps that the teacher crosses in one step: the paper's k."""
    solver: Literal["ddim", "heun"] = BY_MODEL
    """For that step. The paper's is ddim; heun is of second order, and calls the teacher twice."""
    loss: Literal["huber", "whole-huber", "l2"] = BY_MODEL
    """Distance to the target. The paper's is huber; whole-huber takes a sample as one vector."""
    noise_discount: Annotated[float, Field(ge=0, le=2)] = BY_MODEL
    """Where noise exceeds signal, divides the loss by their ratio to this power. The paper's: 0."""
    huber_c: Positive = 0.001
    """Width of the Huber loss's quadratic part."""

    @property
    def passes_per_sample(self) -> float:
        return PAIR_PASSES[self.solver]


class LcmLoraSettings(LcmSettings):
    """Latent consistency distillation into a LoRA, at one fixed guidance."""

    method = "lcm-lora"
    uses_lora = True


class AdversarialSettings(MethodSettings):
    uses_lora = True

    timesteps: Literal["lcm", "paper"] = "lcm"
    """The student's four: those that LCMScheduler visits, or the paper's 999, 749, 499 and 249."""
    one_step_share: Annotated[float, Field(gt=0, le=1)] = BY_MODEL
    """Share of training that starts from pure noise. The other three timesteps split the rest."""
    critic_learning_rate: Positive = BY_MODEL
    """Peak learning rate of the discriminator or critic."""
    adversarial_weight: NonNegative = BY_MODEL
    """Weight of the student's adversarial loss."""

    @model_validator(mode="after")
    def _check_unused(self) -> Self:
        if self.ema_decay:
            raise ValueError(f"{self.method} has no target network; leave out --ema-decay.")
        if self.guidance and len(set(self.guidance)) > 1:
            raise ValueError(f"{self.method} distils one --guidance, not a range.")
        return self

    def peak_rate(self, player: str) -> float:
        return self.learning_rate if player == "student" else self.critic_learning_rate

    @property
    def can_collapse(self) -> bool:
        return True

    @property
    def has_own_timesteps(self) -> bool:
        return self.timesteps == "paper"


class AddSettings(AdversarialSettings):
    """Adversarial diffusion distillation, as made SD-Turbo, with heads on DINOv2."""

    method = "add"
    implementation = "lcm_toolkit.methods.add:AdversarialDiffusion"
    decodes_per_sample = 5

    distillation_weight: NonNegative = 2.5
    """Weight of the score distillation loss."""
    weighting: Literal["exponential", "sds", "nfsd"] = BY_MODEL
    """How that loss counts each noise level: exponential, sds or nfsd."""
    distil_in: Literal["pixels", "latents"] = BY_MODEL
    """Where that loss is taken: pixels or latents."""
    colour_jitter: Annotated[float, Field(ge=0, le=1)] = BY_MODEL
    """Strength of the colour changes in the pictures that the heads see; 1 is DiffAugment's."""
    r1_weight: NonNegative = 1e-5
    """Weight of the penalty on the heads' slopes."""
    discriminator: Location = "facebook/dinov2-small"
    """Hub id or folder of the frozen DINOv2 under the heads."""
    discriminator_size: Annotated[int, Field(ge=1, le=2048)] = BY_MODEL
    """Side of the pictures that it sees: a multiple of 14."""
    clip_model: str | None = None
    """An open_clip model (hf-hub:ID) to read the heads' prompts. Default: the teacher's own."""

    @model_validator(mode="after")
    def _check_some_loss(self) -> Self:
        if self.adversarial_weight == self.distillation_weight == 0:
            raise ValueError("--adversarial-weight and --distillation-weight cannot both be 0.")
        return self

    def adam_betas(self, player: str) -> tuple[float, float]:
        return 0.0, 0.99

    @property
    def extra_text_model(self) -> str | None:
        return self.clip_model


class Dmd2Settings(AdversarialSettings):
    """Distribution matching with a GAN term, as in DMD2."""

    method = "dmd2"
    implementation = "lcm_toolkit.methods.dmd2:DistributionMatching"

    max_grad_norm: Positive = 10.0
    """Gradients are clipped to this norm."""
    critic_steps: Annotated[int, Field(ge=1, le=100)] = BY_MODEL
    """Batches that the critic learns from for each of the student's."""

    @property
    def has_critic_denoiser(self) -> bool:
        return True

    @property
    def batches_per_step(self) -> int:
        return self.critic_steps

    @property
    def passes_per_sample(self) -> float:
        return 6 + 7 * self.critic_steps


class AutoSettings(Dmd2Settings, LcmSettings):
    """Experimental: our fastest way to a good LoRA, by consistency and distribution matching."""

    method = "auto"

    max_grad_norm: Positive = 0.01
    """Gradients are clipped to this norm. Both losses' exceed it, so Adam sees them at one size."""
    min_batches: CountOrZero = BY_MODEL
    """A default --batch-size is halved, down to 2, until --max-minutes buys this many batches."""
    finish_share: Annotated[float, Field(ge=0, le=1)] = BY_MODEL
    """Share of the run that goes to the finish by distribution matching; 0 for none."""
    earliest_finish: CountOrZero = BY_MODEL
    """The finish never starts before this step, so a short run has none."""
    finish_learning_rate: Positive = BY_MODEL
    """The student's peak learning rate in the finish."""
    finish_guidance_share: Annotated[float, Field(ge=0, le=1)] = BY_MODEL
    """How much of the guidance above 1 the finish keeps: matching amplifies it."""

    def batch_size_for(self, steps: int, processes: int) -> int:
        size, samples = self.batch_size, steps * self.batches_per_step * self.batch_size
        while samples < size * self.min_batches and size // 2 >= max(2, processes):
            size //= 2
        return size

    def outcome(self, log: list[dict[str, Any]]) -> Outcome:
        steps, finish = (sum(name in row for row in log) for name in ("loss", "critic_loss"))
        unused = ("timesteps", "critic_learning_rate", "critic_steps", "adversarial_weight")
        shown = {"finish_share": round(finish / max(1, steps), 2)} | dict.fromkeys(
            () if finish else unused
        )
        is_cut = self.finish_share and steps * (1 - self.finish_share) < self.earliest_finish
        return Outcome(
            shown,
            f"{f'Only {finish}' if finish else 'None'} of the {steps} steps went to the finish by "
            f"distribution matching, which never starts before step {self.earliest_finish} "
            "(--earliest-finish)." * bool(is_cut),
        )

    @property
    def implementation(self) -> str:  # type: ignore[override]
        name = "ConsistencyThenMatching" if self.finish_share else "ConsistencyAlone"
        return f"lcm_toolkit.methods.auto:{name}"

    @property
    def has_critic_denoiser(self) -> bool:
        return bool(self.finish_share)

    @property
    def can_collapse(self) -> bool:
        return bool(self.finish_share)

    @property
    def batches_per_step(self) -> int:
        return self.critic_steps + 1

    @property
    def passes_per_sample(self) -> float:
        return self.batches_per_step * PAIR_PASSES[self.solver]


METHODS: dict[str, type[MethodSettings]] = {
    settings.method: settings
    for settings in (
        *(LcmLoraSettings, LcmSettings, AddSettings, Dmd2Settings, AutoSettings),
        *flow_settings.METHODS,
    )
}


def brought_up_to_date(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that an auto run's record predates, as that run had them in effect.

    A record names every setting, which tells it from a config that leaves some to the defaults.
    """
    is_auto_record = stored.keys() >= {"finish_share", "huber_c", "keep_checkpoints"}
    return ({"solver": "ddim", "noise_discount": 0.0} if is_auto_record else {}) | stored


def _is_bought(stored: dict[str, Any], config: Path) -> bool:
    """Whether a run wrote this --max-samples, as what its own limits came to."""
    record = config.expanduser().with_name("run.json")
    is_recorded = config.name == "config.yaml" and "max_samples" in stored and record.is_file()
    return is_recorded and read_json(record).get("settings", {}).get("max_samples", 0) is None


def training_settings(
    method: str, config: str | Path | None = None, **given: Any
) -> MethodSettings:
    """Validate a method's settings; `given` overrides the YAML file `config`."""
    if method not in METHODS:
        raise ToolkitError(f"There is no method {method}; choose from {', '.join(METHODS)}.")
    stored = brought_up_to_date(read_config(config)) if config else {}
    if (stored_method := stored.pop("method", method)) != method:
        raise ToolkitError(f"{config} is for the method {stored_method}, not {method}.")
    given = {name: value for name, value in given.items() if value is not None}
    if config and given.keys() & {"max_steps", "max_minutes"} and _is_bought(stored, Path(config)):
        del stored["max_samples"]
    if "max_minutes" in given:
        stored.pop("max_steps", None)
    if "lora_rank" in given and stored.get("lora_alpha") == stored.get("lora_rank"):
        stored.pop("lora_alpha", None)
    values = stored | given
    if values.get("dry_run"):
        values.setdefault("output", "student")
    return METHODS[method].parse(values)
