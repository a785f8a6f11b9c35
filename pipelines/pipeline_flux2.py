"""Text-to-image for FLUX.2 klein students."""

import diffusers

from .few_step import FewStepMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


class FewStepPipeline(FewStepMixin, diffusers.Flux2KleinPipeline):
    """`diffusers.Flux2KleinPipeline` with the student's scheduler and defaults."""
