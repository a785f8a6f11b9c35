"""The scheduler that samples a student as its manifest says."""

from typing import Any

import diffusers

from lcm_toolkit.diffusion.schedule import LCM_GRID_SIZE
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import Family
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY

TRAILING = {"timestep_spacing": "trailing", "steps_offset": 1}
# By `sampler`, a class and its options. A manifest that names none means the family's own.
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", TRAILING),
    "euler-ancestral": ("EulerAncestralDiscreteScheduler", TRAILING),
    "ddim": ("DDIMScheduler", TRAILING | {"set_alpha_to_one": False}),
    "tcd": ("TCDScheduler", {"steps_offset": 1}),
}


def scheduler_for(family: Family, manifest: dict[str, Any]) -> Any:
    sampling = manifest.get("sampling", {})
    config = family.schedule.config | manifest.get("schedule", {})
    scheduler = family.few_step_schedule(True, False, config).scheduler
    changes = {
        k: sampling[k] for k in ("prediction_type", "original_inference_steps") if k in sampling
    }
    if "first_timestep" in sampling:  # the schedule ends there
        length = sampling["first_timestep"] + 1
        levels = next(n for n in range(LCM_GRID_SIZE, length + 1) if length % n == 0)
        changes |= {"num_train_timesteps": length, "original_inference_steps": levels}
        changes["trained_betas"] = scheduler.betas[:length].tolist()
    if name := sampling.get("sampler"):
        if name not in SAMPLERS:
            raise ToolkitError(f"This student needs the sampler {name}; upgrade lcm_toolkit.")
        class_name, options = SAMPLERS[name]
        scheduler = getattr(diffusers, class_name).from_config(config, **options | changes)
    elif changes:
        scheduler = scheduler.from_config(scheduler.config, **changes)
    scheduler.register_to_config(**{STUDENT_KEY: sampling})
    return scheduler
