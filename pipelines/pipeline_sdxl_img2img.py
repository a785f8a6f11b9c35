"""Image-to-image for SDXL students."""

import diffusers

from .few_step import FewStepImageToImageMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


class FewStepImg2ImgPipeline(FewStepImageToImageMixin, diffusers.StableDiffusionXLImg2ImgPipeline):
    """`diffusers.StableDiffusionXLImg2ImgPipeline` with the student's scheduler and defaults."""
