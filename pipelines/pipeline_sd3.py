"""Text-to-image for Stable Diffusion 3 and 3.5 students."""

import diffusers

from .few_step import FewStepMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


class FewStepPipeline(FewStepMixin, diffusers.StableDiffusion3Pipeline):
    """`diffusers.StableDiffusion3Pipeline` with the student's scheduler and defaults."""
