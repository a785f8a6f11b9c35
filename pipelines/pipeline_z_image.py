"""Text-to-image for Z-Image students."""

import diffusers

from .few_step import FewStepMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


class FewStepPipeline(FewStepMixin, diffusers.ZImagePipeline):
    """`diffusers.ZImagePipeline` with the student's scheduler and defaults."""

    unguided_scale = 0.0
