"""Gaussian data, for which the ideal teacher and the ideal student are known exactly."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from support import seeded

from lcm_toolkit.diffusion.guidance import Guidance
from lcm_toolkit.diffusion.schedule import Estimate, diffusion_schedule
from lcm_toolkit.families import Family
from lcm_toolkit.models.denoiser import Denoiser

STD, TEXT_MEAN, EMPTY_MEAN = 0.5, 1.0, 0.25
CPU = torch.device("cpu")
FAMILY = SimpleNamespace(
    predict=lambda network, x, t, condition: network(x, t, **condition),
    guided=lambda *arguments: Family.guided(None, *arguments),
    reads_guidance=False,
)


def rows(values):
    return values.reshape(-1, 1, 1, 1)


def schedule_for(prediction_type="epsilon", **changes):
    """Stable Diffusion's, as an LCM student has it."""
    teacher = diffusion_schedule({"prediction_type": prediction_type, **changes})
    return replace(teacher, sampler="lcm", grid_spacing=20)


def coefficients(path, t):
    return tuple(map(rows, path.coefficients(t)))


def std_at(path, t):
    alpha, sigma = coefficients(path, t)
    return (alpha**2 * STD**2 + sigma**2).sqrt()


def exact_split(path, x, t, mean=TEXT_MEAN):
    alpha, sigma = coefficients(path, t)
    pull = (x - alpha * mean) / std_at(path, t) ** 2
    return Estimate(mean + alpha * STD**2 * pull, sigma * pull)


def exact_jump(path, x, t, r, mean=TEXT_MEAN):
    start, end = (coefficients(path, time)[0] * mean for time in (t, r))
    return end + std_at(path, r) / std_at(path, t) * (x - start)


def denoiser(network, schedule, scale=1.0):
    empty = {"mean": torch.tensor([EMPTY_MEAN], dtype=torch.float64)}
    return Denoiser(
        network, FAMILY, schedule, torch.float32, Guidance("classifier-free", scale, scale), empty
    )


def ideal_teacher(schedule, scale=1.0):
    """A diffusion model that is exact at fractional timesteps too."""

    def network(x, timesteps, mean):
        t = torch.tensor(np.interp(timesteps, range(1000), schedule.levels))
        (clean, noise), kind = (
            exact_split(schedule.path, x, t, rows(mean)),
            schedule.config["prediction_type"],
        )
        return {"epsilon": noise, "sample": clean}.get(
            kind, rows(t.cos()) * noise - rows(t.sin()) * clean
        )

    return denoiser(network, schedule, scale)


def ideal_student(schedule, mean):
    def student(x, t, *unused, **options):
        return Estimate(exact_jump(schedule.path, x, t, 0 * t, mean), None)

    student.guided = student
    return student


def on_gaussians(method_class, schedule, scale=1.0, **settings):
    """A method whose teacher is ideal, without a model's files."""
    method = object.__new__(method_class)
    method.settings, method.spec = SimpleNamespace(**settings), SimpleNamespace(schedule=schedule)
    method.teacher = ideal_teacher(schedule, scale)
    method.networks, method.guidance = (
        SimpleNamespace(teacher=method.teacher),
        method.teacher.guidance,
    )
    return method


def normal(*shape):
    return torch.randn(*shape, 1, 1, 1, dtype=torch.float64, generator=seeded())


def text(count):
    return {"mean": torch.full((count,), TEXT_MEAN, dtype=torch.float64)}


def guided_mean(scale):
    return TEXT_MEAN + (scale - 1) * (TEXT_MEAN - EMPTY_MEAN)
