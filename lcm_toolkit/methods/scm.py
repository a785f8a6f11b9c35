"""Continuous-time consistency models (arXiv 2410.11081): sCT, or sCD when there is a teacher.

The network's output is pushed along the tangent g = cos(t) df/dt, scaled to g / (|g| + c).
"""

lazy import torch

from lcm_toolkit.methods.continuous import Continuous
from lcm_toolkit.methods.defaults import BySize
lazy from lcm_toolkit.diffusion.schedule import Estimate
lazy from lcm_toolkit.diffusion.solvers import jump_coefficients
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch
lazy from lcm_toolkit.pipelines.scheduling_flow_map import per_sample

NORM_OFFSET = 0.1


class Scm(Continuous):
    """A continuous-time consistency model: sCT from scratch, or sCD from a teacher."""

    name = "scm"
    noise_ratios = (0.0, 80.0)
    defaults = Continuous.defaults.updated(
        always={
            "path": "cosine",
            "data_spread": 0.5,
            "time_sampler": "lognormal",
            "time_mean": -1.0,
            "time_deviation": 1.4,
            "learned_weighting": True,
            "tangent_warmup": 0.025,
            "adam_beta1": BySize(0.0, 0.9, 0.9),
        },
        distilled={"time_mean": BySize(-0.3, -1.0, -1.0)},
        lora={"learning_rate": BySize(2e-3, 3e-4, 1e-4)},
    )

    @property
    def forwards_per_sample(self) -> float:
        return 8 if self.settings.teacher else 6

    def loss(self, batch: MicroBatch) -> Loss:
        t, r = self.times(batch)
        own = Estimate(batch.clean, batch.random.normal(batch.clean.shape[1:]))
        x, inputs = self.path.mix(*own, t), self.with_dropout(batch)
        with torch.no_grad():
            field, weight = self.field(own, inputs), batch.annealed["tangent_weight"]
            _, drift = self.drift(field, field(x, t), x, t, r, inputs, weight)
        tangent = per_sample(jump_coefficients(self.path, t, r)[0], x) * drift
        norm = tangent.flatten(1).norm(dim=1)
        output = self.velocity(x, t, inputs, r) / self.path.std
        target = output.detach() + tangent / per_sample(norm + NORM_OFFSET, x)
        # The loss itself says little, since every tangent is scaled to about one size.
        return self.scored(output, target, t, r)._replace(metrics={"tangent_norm": norm})
