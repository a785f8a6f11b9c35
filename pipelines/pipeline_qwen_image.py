"""Text-to-image for Qwen-Image students."""

import diffusers

from .few_step import FewStepMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


class FewStepPipeline(FewStepMixin, diffusers.QwenImagePipeline):
    """`diffusers.QwenImagePipeline` with the student's scheduler and defaults."""
