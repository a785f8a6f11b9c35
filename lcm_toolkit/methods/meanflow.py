"""MeanFlow (arXiv 2505.13447): the average velocity u of a jump obeys u = v - (t - r) du/dt.

Most samples have jumps of no length and learn v itself. Only the others pay for a derivative.
"""

from typing import Annotated, ClassVar

from pydantic import Field
lazy import torch
lazy from torch import Tensor

from lcm_toolkit.methods.base import comes_up
from lcm_toolkit.methods.continuous import Continuous, ContinuousSettings
from lcm_toolkit.methods.defaults import BySize
from lcm_toolkit.methods.flow_map_settings import Rate, Share
from lcm_toolkit.settings import BY_MODEL
lazy from lcm_toolkit.diffusion import solvers
lazy from lcm_toolkit.diffusion.schedule import Estimate
lazy from lcm_toolkit.methods.micro_batch import Inputs, Loss, MicroBatch


class MeanFlowSettings(ContinuousSettings):
    jump_share: Annotated[float, Field(gt=0, le=1)] = BY_MODEL
    """Share of samples that learn a jump. The others learn the field."""
    guidance_kappa: Rate = 0.5
    """How much of --guidance a --model takes from its own class-conditional velocity."""
    guided_times: Annotated[list[Share], Field(min_length=2, max_length=2)] = Field([0.0, 1.0])
    """The part of the path, from 0 at data to 1 at noise, where a --model guides itself."""


class MeanFlow(Continuous):
    """MeanFlow, from scratch or from a teacher."""

    name = "meanflow"
    Settings: ClassVar[type[MeanFlowSettings]] = MeanFlowSettings
    learns_guidance = True
    defaults = Continuous.defaults.updated(
        always={
            "adam_beta2": 0.95,
            "time_sampler": "lognormal",
            "end_time": "random",
            "jump_share": 0.25,
            "adaptive_power": 1.0,
        },
        # The paper's times all but miss the jump from a teacher's last timestep to the data.
        distilled={
            "time_sampler": "uniform",
            "end_time": "gradual",
            "gradual_share": 1.0,
            "jump_share": BySize(0.75, 0.25, 0.25),
            "adaptive_power": BySize(0.5, 1.0, 1.0),
            "adam_beta1": BySize(0.0, 0.9, 0.9),
        },
        lora={"learning_rate": BySize(2e-3, 3e-4, 1e-4)},
    )

    @property
    def forwards_per_sample(self) -> float:
        is_guided = self.settings.teacher or self.guidance.high > 1
        return 3 + 3 * self.settings.jump_share + (2 if is_guided else 0)

    def singles_out(self, number: int) -> bool:
        """Those that jump. With no input for its end, a network learns one kind of jump only."""
        return comes_up(number, self.settings.jump_share) or not self.reads_end

    def loss(self, batch: MicroBatch) -> Loss:
        count, (t, r) = batch.turn.singled_out, self.times(batch)
        r = torch.cat([r[:count], t[count:]])
        own = Estimate(batch.clean, batch.random.normal(batch.clean.shape[1:]))
        x, inputs = self.path.mix(*own, t), self.with_dropout(batch)
        with torch.no_grad():
            own = self.data_estimate(own, t, batch, inputs)
            here = self.guided_field(own, inputs)(x, t)
            target = self.path.velocity(*here, t)
            if count:
                some, weight = inputs.first(count), batch.annealed["tangent_weight"]
                field = self.guided_field(own.first(count), some)
                velocity, drift = self.drift(
                    field, here.first(count), x[:count], t[:count], r[:count], some, weight
                )
                target[:count] = velocity + drift
        return self.scored(self.velocity(x, t, inputs, r), target, t, r)

    def data_estimate(
        self, own: Estimate, t: Tensor, batch: MicroBatch, inputs: Inputs
    ) -> Estimate:
        """The split whose velocity is the unguided v. Here that is the sample's own."""
        return own

    def guided_field(self, own: Estimate, inputs: Inputs) -> solvers.Field:
        """With no teacher, it is omega v + kappa u(class) + (1 - omega - kappa) u(no class)."""
        if self.settings.teacher or self.guidance.high == 1:
            return self.field(own, inputs)
        kappa, (low, high) = self.settings.guidance_kappa, self.settings.guided_times
        omega, condition = self.guidance.scale * (1 - kappa), inputs.condition

        def guided(x: Tensor, t: Tensor) -> Estimate:
            without, given = self.student.branches(
                (self.student.unconditional, {}), x, t, condition
            )
            parts = zip(own, given, without, strict=True)
            mixed = Estimate(
                *(omega * v + kappa * c + (1 - omega - kappa) * u for v, c, u in parts)
            )
            position, labelled = (
                self.path.position(t),
                condition["label"] < len(self.family.classes),
            )
            return mixed.where(labelled & (low <= position) & (position <= high), own)

        return guided
