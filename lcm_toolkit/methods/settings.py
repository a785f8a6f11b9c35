"""The methods by name, with their own settings. Free of torch, like the common settings."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.settings import BY_MODEL, TrainSettings, read_config


class MethodSettings(TrainSettings):
    method: ClassVar[str]
    implementation: ClassVar[str]
    uses_lora: ClassVar[bool]

    ema_decay: Annotated[float, Field(ge=0, lt=1)] = BY_MODEL
    """Decay of the target network's weights; 0 uses the student itself."""
    guidance_boost: Annotated[float, Field(ge=1)] = BY_MODEL
    """Above 1, the guidance input learns this much faster, and from its smooth features only."""

    @model_validator(mode="after")
    def _check_guidance_order(self) -> Self:
        if self.guidance and self.guidance[0] > self.guidance[-1]:
            raise ValueError("--guidance takes the lower end of its range first.")
        return self

    def peak_rate(self, player: str) -> float:
        return self.learning_rate

    def adam_betas(self, player: str) -> tuple[float, float]:
        return 0.9, 0.999


class LcmSettings(MethodSettings):
    """Latent consistency distillation of all weights, with a guidance input."""

    method = "lcm"
    implementation = "lcm_toolkit.methods.lcm:LatentConsistency"
    uses_lora = False

    skip_steps: PositiveInt = BY_MODEL
    """Timesteps that the teacher crosses in one step: the paper's k."""
    loss: Literal["huber", "l2"] = "huber"
    """Distance between the student and its target."""
    huber_c: PositiveFloat = 0.001
    """Width of the Huber loss's quadratic part."""


class LcmLoraSettings(LcmSettings):
    """Latent consistency distillation into a LoRA, at one fixed guidance."""

    method = "lcm-lora"
    uses_lora = True


METHODS: dict[str, type[MethodSettings]] = {
    settings.method: settings for settings in (LcmLoraSettings, LcmSettings)
}


def training_settings(
    method: str, config: str | Path | None = None, **given: Any
) -> MethodSettings:
    """Validate a method's settings; `given` overrides the YAML file `config`."""
    if method not in METHODS:
        raise ToolkitError(f"There is no method {method}; choose from {', '.join(METHODS)}.")
    stored = read_config(config) if config else {}
    if (stored_method := stored.pop("method", method)) != method:
        raise ToolkitError(f"{config} is for the method {stored_method}, not {method}.")
    given = {name: value for name, value in given.items() if value is not None}
    if "max_minutes" in given:
        stored.pop("max_steps", None)
    if "lora_rank" in given and stored.get("lora_alpha") == stored.get("lora_rank"):
        stored.pop("lora_alpha", None)
    values = stored | given
    if values.get("dry_run"):
        values.setdefault("output", "student")
    return METHODS[method].parse(values)
