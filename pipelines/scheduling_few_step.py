"""LCMScheduler, plus what the student was trained for."""

from typing import Any, Self

from diffusers import LCMScheduler, SchedulerMixin

# Stock schedulers carry config keys with a leading underscore along without complaint.
STUDENT_KEY = "_student"


class FewStepScheduler(LCMScheduler):
    """Steps exactly as LCMScheduler does, so that stock classes draw the same pictures."""

    @classmethod
    def replacing(cls, scheduler: SchedulerMixin, *, on_latents: bool) -> Self:
        """Take over another scheduler's noise schedule, the values it left at default included."""
        config = {k: v for k, v in scheduler.config.items() if k != "_use_default_values"}
        if on_latents:
            config |= {"clip_sample": False, "thresholding": False}
        return cls.from_config(config)


def training_of(scheduler: SchedulerMixin) -> dict[str, Any]:
    """The student's `steps`, `resolution`, `guidance_scale` and `guidance_range`, where known."""
    return {"steps": 4, "guidance_scale": 8.0} | scheduler.config.get(STUDENT_KEY, {})
