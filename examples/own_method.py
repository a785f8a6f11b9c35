"""A method of your own: consistency training with a step that shrinks smoothly.

python examples/own_method.py IMAGES OUTPUT [STEPS]
"""

import sys
from typing import Annotated

from pydantic import Field
from torch import Tensor

import lcm_toolkit
from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.methods.consistency import Consistency
from lcm_toolkit.methods.flow_settings import ConsistencySettings
from lcm_toolkit.methods.settings import METHODS


class ShrinkingSettings(ConsistencySettings):
    """Consistency training whose step starts as the whole way to the data, and then shrinks."""

    method = "shrinking"
    implementation = f"{__name__}:Shrinking"
    shared_defaults = ("flow map", "ict")

    halvings: Annotated[float, Field(gt=0)] = 4
    """How often the step halves over the run."""


class Shrinking(Consistency):
    def times(self, random: Draws) -> tuple[Tensor, Tensor, Tensor]:
        t, first = self.time(random), self.range.first
        # What changes over the run is drawn, so that a CUDA graph sees it change.
        share = random.draw(lambda _: 0.5 ** (self.settings.halvings * self.progress))
        s = t - share * (t - first)
        return t, s, self.end_before(s, random)


METHODS["shrinking"] = ShrinkingSettings

if __name__ == "__main__":
    images, output, *steps = sys.argv[1:]
    lcm_toolkit.train(
        "shrinking",
        model="unet-tiny",
        data=images,
        output=output,
        max_steps=next(iter(steps), None),
    )
