"""Our own recipe: latent consistency distillation, then a finish by distribution matching.

Consistency distillation gets near the teacher in a fraction of the time that matching would. With
first-order teacher steps it then levels off, with less variety than the teacher, which the finish
restores. With second-order ones it keeps that variety, and needs no finish.
"""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from lcm_toolkit.methods.base import Outcome, Progress
from lcm_toolkit.methods.defaults import BySize
from lcm_toolkit.methods.dmd2 import CRITIC_DEFAULTS, FULL_RATE, LORA_RATE, Dmd2, Dmd2Settings
from lcm_toolkit.methods.lcm import LcmLora, LcmSettings
from lcm_toolkit.settings import BY_MODEL, CountOrZero, Positive
lazy from lcm_toolkit.families import Family
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch, Turn

# The variant of its first part's turns.
CONSISTENCY = -1
# A critic that has not yet learned the student's samples pushes it the wrong way.
CRITIC_WARMUP_STEPS = 60


class AutoSettings(Dmd2Settings, LcmSettings):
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


class Auto(Dmd2, LcmLora):
    """Experimental: our fastest way to a good LoRA, by consistency and distribution matching."""

    name = "auto"
    Settings = AutoSettings
    defaults = LcmLora.defaults.updated(**CRITIC_DEFAULTS).updated(
        always={
            "max_steps": BySize(300, 500, 500),
            "ema_decay": 0.0,
            "min_batches": BySize(200, 100, 0),
            "earliest_finish": BySize(120, 120, 170),
            "finish_guidance_share": BySize(0.2, 0.2, 1.0),
        },
        lora={
            "optimizer": BySize("muon", "adamw", "adamw"),
            "learning_rate": BySize(4e-3, 1e-3, 1e-4),
            "batch_size": BySize(32, 8, 12),
            "solver": BySize("heun", "ddim", "ddim"),
            "skip_steps": BySize(120, 20, 20),
            "loss": BySize("whole-huber", "huber", "huber"),
            "noise_discount": BySize(0.25, 0.0, 0.0),
            "finish_share": BySize(0.0, 0.5, 0.5),
            "finish_learning_rate": LORA_RATE,
        },
        full={"finish_share": BySize(0.7, 0.5, 0.5), "finish_learning_rate": FULL_RATE},
    )

    def __init__(self, settings: AutoSettings, family: Family) -> None:
        super().__init__(settings, family)
        self.can_collapse = self.has_critic
        # Steps cost about the same in both parts, so a share of the steps is one of the time.
        self.batches_per_step = settings.critic_steps + 1
        self.matching_scale = 1 + (self.guidance.scale - 1) * settings.finish_guidance_share

    @property
    def forwards_per_sample(self) -> float:
        return self.batches_per_step * super(Dmd2, self).forwards_per_sample

    @property
    def has_critic(self) -> bool:
        return self.settings.finish_share > 0

    def batch_size_for(self, affordable_samples: Callable[[], float], processes: int) -> int:
        size, batches = self.settings.batch_size, self.settings.min_batches
        samples = affordable_samples() if batches else 0
        while samples < size * batches and size // 2 >= max(2, processes):
            size //= 2
        return size

    def outcome(self, log: list[dict[str, Any]]) -> Outcome:
        settings = self.settings
        steps, finish = (sum(name in row for row in log) for name in ("loss", "critic_loss"))
        unused = ("timesteps", "critic_learning_rate", "critic_steps", "adversarial_weight")
        shown = {"finish_share": round(finish / max(1, steps), 2)} | dict.fromkeys(
            () if finish else unused
        )
        if not self.has_critic or steps * (1 - settings.finish_share) >= settings.earliest_finish:
            return Outcome(shown)
        return Outcome(
            shown,
            f"{f'Only {finish}' if finish else 'None'} of the {steps} steps went to the finish by "
            f"distribution matching, which never starts before step {settings.earliest_finish} "
            "(--earliest-finish).",
        )

    def finish_start(self, total_steps: int) -> int:
        usual = round(total_steps * (1 - self.settings.finish_share))
        return min(max(usual, self.settings.earliest_finish), total_steps)

    def turns(self, progress: Progress) -> list[Turn]:
        if progress.step < self.finish_start(progress.total):
            return [Turn(variant=CONSISTENCY)] * self.batches_per_step
        return super().turns(progress)

    def lr_multiplier(self, player: str, progress: Progress) -> float:
        """Each part has a schedule of its own. That of the first counts batches."""
        (step, total), start, each = (
            progress,
            self.finish_start(progress.total),
            self.batches_per_step,
        )
        if step < start:
            return super().lr_multiplier(player, Progress(step * each, start * each))
        multiplier = super().lr_multiplier(player, Progress(step - start, total - start))
        if player != "student":
            return multiplier
        trust = min(1, (step - start + 1) / CRITIC_WARMUP_STEPS)
        return multiplier * trust * self.settings.finish_learning_rate / self.settings.learning_rate

    def loss(self, batch: MicroBatch) -> Loss:
        return (LcmLora if batch.turn.variant == CONSISTENCY else Dmd2).loss(self, batch)
