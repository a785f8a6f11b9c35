"""Gaussian data, for which the ideal teacher and the ideal student are known exactly."""

from types import SimpleNamespace

import torch
from support import seeded

from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule, per_sample
from lcm_toolkit.models.denoiser import Denoiser

SPREAD, TEXT_MEAN, EMPTY_MEAN = 0.5, 1.0, 0.25
CPU = torch.device("cpu")
FAMILY = SimpleNamespace(unet_arguments=dict)


def schedule_for(prediction_type="epsilon", **changes):
    """Stable Diffusion's schedule in float64."""
    plain = NoiseSchedule.from_config({"prediction_type": prediction_type, **changes})
    alphas = plain.alphas.double()
    return NoiseSchedule(plain.config, alphas, (1 - alphas**2).sqrt())


def spread_at(schedule, t):
    alpha, sigma = schedule.coefficients(t)
    return (alpha**2 * SPREAD**2 + sigma**2).sqrt()


def ideal_teacher(schedule):
    def unet(x, t, mean):
        alpha, sigma = schedule.coefficients(t)
        pull = (x - alpha * per_sample(mean)) / spread_at(schedule, t) ** 2
        clean, noise = per_sample(mean) + alpha * SPREAD**2 * pull, sigma * pull
        outputs = {"epsilon": noise, "sample": clean, "v_prediction": alpha * noise - sigma * clean}
        return SimpleNamespace(sample=outputs[schedule.prediction_type])

    empty = {"mean": torch.tensor([EMPTY_MEAN], dtype=torch.float64)}
    return Denoiser(unet, FAMILY, schedule, torch.float32, unconditional=empty)


def ideal_student(schedule, mean):
    def student(x, t, *unused):
        alpha, _ = schedule.coefficients(t)
        return Estimate(mean + SPREAD / spread_at(schedule, t) * (x - alpha * mean), None)

    return student


def normal(*shape):
    return torch.randn(*shape, 1, 1, 1, dtype=torch.float64, generator=seeded())


def text(count):
    return {"mean": torch.full((count,), TEXT_MEAN, dtype=torch.float64)}


def guided_mean(scale):
    return TEXT_MEAN + (scale - 1) * (TEXT_MEAN - EMPTY_MEAN)
