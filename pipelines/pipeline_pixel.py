"""Sampling for unconditional pixel students."""

import diffusers

from .few_step import FewStepMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


# Every family's has this name: diffusers loads all local custom pipelines into one module, and
# refuses a module with two.
class FewStepPipeline(FewStepMixin, diffusers.DDPMPipeline):
    """`diffusers.DDPMPipeline` with the student's scheduler and defaults."""
