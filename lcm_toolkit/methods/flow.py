"""Flow matching (arXiv 2210.02747): the network learns the velocity of x_t. It makes teachers."""

from typing import Any

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.flow_map import FlowMap
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch


class Flow(FlowMap):
    """Plain flow matching from scratch: the many-step baseline, and a teacher for the others."""

    name = "flow"
    sampling_steps = 50
    forwards_per_sample = 3
    restarts = False

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        super().check_settings(settings)
        if settings.end_time not in (None, "fixed"):
            raise ToolkitError("flow learns no jumps; leave out --end-time.")

    def loss(self, batch: MicroBatch) -> Loss:
        clean, random = batch.clean, batch.random
        t, noise = self.start(self.time(random), random), random.normal(clean.shape[1:])
        prediction = self.velocity(self.path.mix(clean, noise, t), t, self.with_dropout(batch), t)
        return self.scored(prediction, self.path.velocity(clean, noise, t), t, t)
