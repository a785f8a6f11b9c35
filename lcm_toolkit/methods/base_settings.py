"""What the run asks of every method's settings."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from lcm_toolkit.settings import BY_MODEL, TrainSettings


class Outcome(NamedTuple):
    """Where a run did less than its settings suggest."""

    # Values in their place on the model card; None for one that played no part.
    settings: Mapping[str, Any] = {}
    remark: str = ""


class MethodSettings(TrainSettings):
    method: ClassVar[str]
    implementation: ClassVar[str]
    uses_lora: ClassVar[bool]
    # Groups of rows in defaults.py that it takes besides its own.
    shared_defaults: ClassVar[tuple[str, ...]] = ()
    # Whether it trains along a continuous path, and whether it differentiates along it.
    is_flow_map: ClassVar[bool] = False
    takes_tangents: ClassVar[bool] = False
    # Whether its prediction and target differ by less than bf16 resolves.
    takes_small_differences: ClassVar[bool] = False
    sampling_steps: ClassVar[int] = 4
    decodes_per_sample: ClassVar[int] = 0

    ema_decay: Annotated[float, Field(ge=0, lt=1)] = BY_MODEL
    """Decay of the target network's weights; 0 uses the student itself."""
    guidance_boost: Annotated[float, Field(ge=1, le=10**6)] = BY_MODEL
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

    def outcome(self, log: list[dict[str, Any]]) -> Outcome:
        return Outcome()

    def batch_size_for(self, steps: int, processes: int) -> int:
        """For a run with time for this many steps at the usual size."""
        return self.batch_size

    @property
    def has_critic_denoiser(self) -> bool:
        return False

    @property
    def can_collapse(self) -> bool:
        """Whether its student may lose its variety, which validation must then watch."""
        return False

    @property
    def has_own_timesteps(self) -> bool:
        """Whether the student needs other timesteps than a default LCMScheduler's."""
        return False

    @property
    def preset(self) -> str | None:
        """The network that starts from nothing, in place of a teacher."""
        return None

    @property
    def reads_end(self) -> bool:
        """Whether the student is told where its jump ends."""
        return False

    @property
    def exported_average(self) -> float:
        """The decay of the average that stands for the student; 0 for the student itself."""
        return 0.0

    @property
    def extra_text_model(self) -> str | None:
        """An open_clip model whose embeddings the conditions must also hold."""
        return None

    @property
    def groups_by_class(self) -> bool:
        """Such a group may be split over passes. Any other is compared as a whole."""
        return False

    @property
    def smallest_pass(self) -> int:
        return 1 if self.groups_by_class else self.samples_per_group

    @property
    def batches_per_step(self) -> int:
        return 1

    @property
    def samples_per_group(self) -> int:
        """Consecutive samples that belong in one pass."""
        return 1

    @property
    def passes_per_sample(self) -> float:
        """A step's U-Net work per sample of its batch, roughly, in forward passes."""
        return 6
