"""A method of your own: consistency training with a step that shrinks smoothly.

python examples/own_method.py IMAGES OUTPUT [STEPS]
"""

import sys
from typing import Annotated

from pydantic import Field
from torch import Tensor

import lcm_toolkit
from lcm_toolkit.methods import register
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.methods.consistency import ConsistencySettings, Ict
from lcm_toolkit.methods.micro_batch import MicroBatch


class ShrinkingSettings(ConsistencySettings):
    halvings: Annotated[float, Field(gt=0)] = 4
    """How often the step halves over the run."""


@register
class Shrinking(Ict):
    """Consistency training whose step starts as the whole way to the data, and then shrinks."""

    name = "shrinking"
    Settings = ShrinkingSettings

    def annealed(self, progress: Progress) -> dict[str, float]:
        step = 0.5 ** (self.settings.halvings * progress.fraction)
        return super().annealed(progress) | {"step": step}

    def times(self, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor]:
        t = self.time(batch.random)
        s = t - batch.annealed["step"] * (t - self.range.first)
        return t, s, self.end_before(s, batch)


if __name__ == "__main__":
    images, output, *steps = sys.argv[1:]
    lcm_toolkit.train(
        "shrinking",
        model="unet-tiny",
        data=images,
        output=output,
        max_steps=next(iter(steps), None),
    )
