"""Text-to-image for FLUX.1-dev students."""

import diffusers

from .few_step import FewStepMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


class FewStepPipeline(FewStepMixin, diffusers.FluxPipeline):
    """`diffusers.FluxPipeline` with the student's scheduler and defaults."""
