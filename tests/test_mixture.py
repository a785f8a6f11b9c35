"""Every flow-map method learns a mixture of two Gaussians, as pictures of one pixel."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support import build, seeded

from lcm_toolkit import load, train
from lcm_toolkit.diffusion.randomness import Draws

MEANS, WEIGHTS, DEVIATION = (-0.5, 0.5), (0.35, 0.65), 0.15
BATCH, STEPS = 256, 500
# Robust weightings shift the optimum where targets are noisy.
PLAIN = {"adaptive_power": 0}
CONTENDERS = {
    "ct": {},
    "ict": {},
    "scm": {},
    "shortcut": {},
    "imm": {},
    "meanflow": PLAIN,
    "esc": PLAIN,
}


def mixture(count, generator):
    means = generator.choice(MEANS, count, p=WEIGHTS)
    return means + DEVIATION * generator.standard_normal(count)


def error(samples):
    return stats.wasserstein_distance(samples.flatten(), mixture(20_000, np.random.default_rng(1)))


# What the nearest single Gaussian scores. The mean, which is one step of a flow, scores 0.45.
ONE_GAUSSIAN = error(np.random.default_rng(2).normal(0.15, 0.5, 4000))


class OneStream(Draws):
    """Quicker than a generator for each sample."""

    generator = None

    def draw(self, recipe):
        return torch.from_numpy(np.array([recipe(self.generator) for _ in range(BATCH)]))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    levels = (mixture(2000, np.random.default_rng(0)).clip(-1, 1) + 1) * 127.5
    for number, level in enumerate(levels):
        Image.new("L", (1, 1), round(level)).save(folder / f"{number}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lcm_toolkit.models.presets.SIT_SIZES", {"t": (32, 2, 1)})
        yield {"model": "sit-t/1", "resolution": 1, "channels": 1, "data": folder}


@pytest.fixture(scope="module")
def flow(scratch, tmp_path_factory):
    output = tmp_path_factory.mktemp("flow")
    return train(
        "flow", output=output, max_steps=STEPS, batch_size=128, validate_every=0, **scratch
    )


def one_step_error(name, **settings):
    method, random = build(name, output="unused", batch_size=BATCH, **settings)[0], OneStream()
    weights = [weight for some in method.players.values() for weight in some.values()]
    optimiser = torch.optim.Adam(weights, betas=method.settings.adam_betas("student"), fused=True)
    random.generator, method.total_steps = np.random.default_rng(0), STEPS
    turn = method.turns(0)[0]._replace(singled_out=sum(map(method.singles_out, range(BATCH))))
    for method.step in range(STEPS):
        clean = torch.tensor(mixture(BATCH, random.generator)).float().view(-1, 1, 1, 1)
        optimiser.zero_grad()
        sum(x.mean() for x in method.loss(clean, {}, random, turn).players.values()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.param_groups[0]["lr"] = 4e-3 * method.rate_share("student")
        optimiser.step()
        with torch.no_grad():
            method.after_step()
    noise = torch.randn(1, 4000, 1, 1, 1, generator=seeded())
    return error(method.networks.exported.sample(noise, {}, 1))


def test_a_flow_needs_many_steps(flow):
    pipeline = load(flow)
    one, many = (
        pipeline(batch_size=4000, num_inference_steps=n, output_type="latent", generator=seeded())
        for n in (1, 50)
    )
    assert error(one.images) > 0.35
    assert error(many.images) < ONE_GAUSSIAN / 2


@pytest.mark.parametrize("name", CONTENDERS)
def test_one_step_from_scratch(scratch, name):
    assert one_step_error(name, **scratch | CONTENDERS[name]) < ONE_GAUSSIAN / 2


@pytest.mark.parametrize("name", ["cd", "scm", "meanflow"])
def test_one_step_distilled_from_the_flow(flow, name):
    settings = CONTENDERS.get(name, {}) | {"learning_rate_decay": "linear"}
    assert one_step_error(name, teacher=flow, **settings) < ONE_GAUSSIAN / 2
