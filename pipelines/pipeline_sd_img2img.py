"""Image-to-image for SD1.x and SD2.x students."""

import diffusers

from .few_step import FewStepImageToImageMixin
from .scheduling_few_step import FewStepScheduler  # noqa: F401 (diffusers copies direct imports)


class FewStepImg2ImgPipeline(FewStepImageToImageMixin, diffusers.StableDiffusionImg2ImgPipeline):
    """`diffusers.StableDiffusionImg2ImgPipeline` with the student's scheduler and defaults."""
