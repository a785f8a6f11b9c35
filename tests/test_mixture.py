"""Every flow-map method teaches a small MLP a mixture of two Gaussians, as one-pixel pictures."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lcm_toolkit.pipelines.scheduling_flow_map import JUMP_FEATURES
from scipy import stats
from support import build, micro_batch, seeded
from torch import nn

from lcm_toolkit import train
from lcm_toolkit.diffusion.randomness import RandomStream
from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.models.denoiser import Denoiser

MEANS, WEIGHTS, DEVIATION = (-0.5, 0.5), (0.35, 0.65), 0.15
BATCH, STEPS, WIDTH = 256, 1000, 48
# Robust weightings shift the optimum where targets are noisy, and coarse grids blur it.
AVERAGE_VELOCITY = {"adaptive_power": 0, "learned_weighting": False, "adam_beta1": 0}
AVERAGE_VELOCITY |= {"time_sampler": "uniform", "jump_share": 0.5}
CHANGES = {
    "cd": {"grid_size": 30},
    "ct": {"grid_size": [10, 100], "gap_weighting": True, "ema_decay": 0},
    "ict": {"grid_size": [11, 81], "distance": "l2"},
    "scm": {"time_mean": 0.0, "learned_weighting": False},
    "imm": {"grid_size": 200, "group_size": 64},
    "meanflow": AVERAGE_VELOCITY,
    "esc": AVERAGE_VELOCITY,
}


def mixture(count, generator):
    return generator.choice(MEANS, count, p=WEIGHTS) + generator.normal(0, DEVIATION, count)


def error(samples):
    return stats.wasserstein_distance(samples.flatten(), mixture(20_000, np.random.default_rng(1)))


# Well below what a single Gaussian of the right mean and spread scores.
GOOD = 0.65 * error(np.random.default_rng(2).normal(0.15, 0.5, 4000))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.jump = nn.Linear(2, WIDTH), nn.Linear(JUMP_FEATURES, WIDTH)
        hidden = (layer for _ in range(2) for layer in (nn.SiLU(), nn.Linear(WIDTH, WIDTH)))
        self.rest = nn.Sequential(*hidden, nn.SiLU(), nn.Linear(WIDTH, 1))

    def forward(self, x, timestep, text, label, timestep_cond=None):
        hidden = self.start(torch.stack([x.flatten(), timestep / 3 - 1.5], dim=1))
        hidden = hidden if timestep_cond is None else hidden + self.jump(timestep_cond) / 4
        return SimpleNamespace(sample=self.rest(hidden).view_as(x))


class ExactTeacher(Denoiser):
    def __call__(self, x, t, *inputs, **options):
        (a, b), means = self.schedule.path.coefficients_for(x, t), torch.tensor(MEANS)
        variance, offsets = (a * DEVIATION) ** 2 + b**2, x - a * means
        shares = (torch.tensor(WEIGHTS).log() - offsets**2 / variance / 2).softmax(-1)
        parts = (means + a * DEVIATION**2 * offsets / variance, b * offsets / variance)
        return Estimate(*((shares * part).sum(-1, keepdim=True) for part in parts))


class OneStream(RandomStream):
    """Quicker than a generator for each sample."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def sample(self, recipe):
        return torch.from_numpy(np.array([recipe(self.generator) for _ in range(BATCH)]))

    def normal(self, shape):
        return torch.from_numpy(self.generator.standard_normal((BATCH, *shape), np.float32))


@pytest.fixture
def trained(quick, tmp_path, monkeypatch):
    """The one-step and many-step errors of a method's real loss, in a plain loop."""
    scratch = quick(tmp_path, "scratch", model="sit-t/1", resolution=1, channels=1)

    def errors(name, distilled=False):
        start = {"teacher": train("flow", **scratch), "output": tmp_path} if distilled else scratch
        torch.manual_seed(0)
        monkeypatch.setattr("lcm_toolkit.models.networks._learners", lambda *_: {"student": Mlp()})
        method = build(name, **start | CHANGES.get(name, {}) | {"batch_size": BATCH})[0]
        method.teacher = ExactTeacher(**vars(method.teacher))
        weights = [weight for some in method.players.values() for weight in some.values()]
        adam = torch.optim.Adam(weights, betas=method.adam_betas("student"), fused=True)
        turn = method.turns(Progress(0, STEPS))[0]._replace(
            singled_out=sum(map(method.singles_out, range(BATCH)))
        )
        random = OneStream()
        for progress in (Progress(step, STEPS) for step in range(STEPS)):
            clean = torch.tensor(mixture(BATCH, random.generator)).float().view(-1, 1, 1, 1)
            adam.zero_grad()
            sum(
                x.mean()
                for x in method.loss(
                    micro_batch(method, clean, {}, random, progress, turn)
                ).players.values()
            ).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            adam.param_groups[0]["lr"] = 1e-2 * method.lr_multiplier("student", progress)
            adam.step()
            method.after_step(progress)
        noises = torch.randn(50, 4000, 1, 1, 1, generator=seeded())
        student = method.networks.exported
        return [error(student.sample(noises, {}, student.schedule.grid(n))) for n in (1, 50)]

    return errors


def test_a_flow_needs_many_steps(trained):
    one, many = trained("flow")
    assert many < GOOD / 3 < one / 10


@pytest.mark.parametrize("name", ["ct", "ict", "scm", "shortcut", "imm", "meanflow", "esc"])
@pytest.mark.slow
def test_one_step_from_scratch(trained, name):
    assert trained(name)[0] < GOOD


@pytest.mark.parametrize("name", ["cd", "scm", "meanflow"])
def test_one_step_from_the_exact_teacher(trained, name):
    assert trained(name, distilled=True)[0] < GOOD
