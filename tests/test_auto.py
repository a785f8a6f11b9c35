"""Our own recipe, and the parts that it adds to lcm-lora."""

import json
from functools import partial

import pytest
import torch
from gaussians import TEXT_MEAN, ideal_student, ideal_teacher, normal, schedule_for, text
from hypothesis import given
from hypothesis import strategies as st
from support import (
    PROMPTS,
    assert_same_weights,
    at_step,
    build,
    last_checkpoint,
    seeded,
)

from lcm_toolkit import ToolkitError, train
from lcm_toolkit.diffusion.schedule import PREDICTION_TYPES
from lcm_toolkit.diffusion.solvers import SOLVERS
from lcm_toolkit.methods import training_settings
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.training.muon import MOMENTUM, Muon, orthogonalised
from lcm_toolkit.training.plan import Plan


@pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)
@pytest.mark.parametrize(("solver", "gain"), [("ddim", 4), ("heun", 8)])
def test_halving_a_step_shrinks_its_error_by_the_solvers_order(prediction_type, solver, gain):
    schedule = schedule_for(prediction_type)
    teacher, exact = ideal_teacher(schedule), ideal_student(schedule, TEXT_MEAN)
    x, start, end = (
        normal(1).expand(2, 1, 1, 1),
        schedule.levels[[299, 299]],
        schedule.levels[[291, 295]],
    )
    field = partial(teacher, condition=text(2))
    stepped = SOLVERS[solver](schedule.path, field, field(x, start), x, start, end)
    long, short = (exact(x, start).clean - exact(stepped, end).clean).flatten()
    assert long / short == pytest.approx(gain, rel=0.05)


def losses_at(quick, folder, timesteps, **changes):
    method, encoder = build("lcm-lora", **quick(folder, **changes))
    clean, noise = torch.randn(2, 2, 4, 8, 8, generator=seeded())
    inputs = (clean, encoder.condition(PROMPTS[:2]), noise, torch.tensor(timesteps), None)
    return method.pair_loss(*inputs).players["student"].detach()


def test_the_noise_discount_applies_only_where_noise_exceeds_signal(quick, tmp_path):
    plain, discounted = (losses_at(quick, tmp_path, [19, 999], noise_discount=x) for x in (0, 0.5))
    assert (plain / discounted).tolist() == pytest.approx([1, 14.6146**0.5], rel=1e-4)


def test_a_last_timestep_of_no_signal_is_still_trained(quick, tmp_path):
    shared = {"family": "sd-v", "zero_snr": True, "solver": "heun"}
    plain, discounted = (
        losses_at(quick, tmp_path, [999, 999], noise_discount=x, **shared) for x in (0, 1)
    )
    assert (plain / discounted).tolist() == pytest.approx([20, 20])


def test_the_whole_huber_loss_is_nearly_the_root_of_the_squared_one(quick, tmp_path):
    whole, squared = (losses_at(quick, tmp_path, [499, 999], loss=x) for x in ("whole-huber", "l2"))
    torch.testing.assert_close(whole, squared.sqrt(), atol=6e-4, rtol=0)


@given(st.integers(1, 8), st.integers(32, 64), st.booleans(), st.floats(1e-6, 1e3))
def test_orthogonalising_keeps_directions_and_evens_their_sizes(rank, width, tall, size):
    shape = (3, width, rank) if tall else (3, rank, width)
    matrices = size * torch.randn(shape, generator=seeded(), dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalised(matrices) @ right.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, sizes.diag_embed())
    assert 0.65 < sizes.min() <= sizes.max() < 1.25


def test_muon_moves_weights_as_torchs_does_and_passes_over_a_bad_step():
    generator = seeded()
    starts = [torch.randn(s, generator=generator) for s in [(4, 8, 3, 3)] * 2 + [(24, 4)]]
    ours = [x.clone().requires_grad_() for x in starts]
    ours[0].data = ours[0].data.contiguous(memory_format=torch.channels_last)
    theirs = [x.flatten(1).clone().requires_grad_() for x in starts]
    muon = Muon([{"params": ours, "lr": 0.1}], weight_decay=0.2)
    stock = torch.optim.Muon(theirs, 0.1, 0.2, MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for scale in (1.0, torch.nan, 8.0, 2.0):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn(other.shape, generator=generator)
            own.grad = scale * other.grad.view(own.shape)
        muon.grad_scale = torch.tensor(scale)
        muon.found_inf = muon.grad_scale.isnan().float()
        muon.step()
        if not muon.found_inf:
            stock.step()
    for start, own, other in zip(starts, ours, theirs, strict=True):
        moved = other - start.flatten(1)
        assert (own.flatten(1) - other).norm() < 0.03 * moved.norm()  # torch's works in bf16


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_a_muon_run_resumes_exactly(quick, tmp_path, precision):
    settings = quick(tmp_path / "parts", max_samples=2, learning_rate_decay="constant")
    settings |= {"optimizer": "muon", "mixed_precision": precision, "max_steps": 6}
    whole = train("lcm-lora", **settings | {"output": tmp_path / "whole"})
    train("lcm-lora", **settings | {"max_steps": 4})
    assert_same_weights(whole, train("lcm-lora", **settings))
    assert all(x.any() for x in last_checkpoint(whole).values())


def test_muon_is_refused_without_a_lora(quick, tmp_path):
    with pytest.raises(ToolkitError, match="muon needs a LoRA"):
        Plan(training_settings("lcm", **quick(tmp_path, optimizer="muon")))


@pytest.mark.parametrize("finish_share", [0, 0.5])
def test_auto_is_lcm_lora_until_its_finish_and_keeps_no_critic_without_one(
    quick, tmp_path, finish_share
):
    shared = {"max_grad_norm": 0.01, "warmup_steps": 0, "learning_rate_decay": "constant"}
    shared |= {
        "solver": "heun",
        "loss": "l2",
        "noise_discount": 1,
        "optimizer": "muon",
        "skip_steps": 100,
    }
    plain = train("lcm-lora", **quick(tmp_path / "plain", max_steps=6, **shared))
    settings = quick(tmp_path / "auto", max_steps=2, finish_share=finish_share, **shared)
    auto = train("auto", **settings)
    assert_same_weights(plain, auto)
    assert any(auto.glob("checkpoints/*/critic.safetensors")) == bool(finish_share)


def test_autos_finish_has_its_own_schedule_and_guidance(quick, tmp_path):
    settings = quick(tmp_path, guidance=5, finish_guidance_share=0.25, finish_learning_rate=1e-5)
    method = build("auto", **settings | {"finish_share": 0.5, "earliest_finish": 100})[0]

    def at(step, total_steps):
        progress = Progress(step, total_steps)
        rate = method.lr_multiplier("student", progress) * method.settings.learning_rate
        return "critic" in method.turns(progress)[0].players, pytest.approx(rate)

    assert [at(step, 400) for step in (0, 100, 300)] == [(False, 2e-4), (False, 1e-4), (True, 5e-6)]
    assert at(200, 400) == (True, 1e-5 / 60)
    assert at(75, 100) == (False, 5e-5)
    assert method.teacher.guidance.scale == 2


def test_auto_resumes_exactly_across_its_finish(quick, tmp_path, monkeypatch):
    settings = quick(
        tmp_path / "broken", max_steps=6, earliest_finish=0, checkpoint_every=1, finish_share=0.7
    )
    whole = train("auto", **settings | {"output": tmp_path / "whole"})
    for stop in (1, 4):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            at_step(patch, stop, lambda: 1 / 0)
            train("auto", **settings)
    assert_same_weights(whole, train("auto", **settings))
    log = [json.loads(line) for line in (whole / "metrics.jsonl").read_text().splitlines()]
    assert ["critic_loss" in row for row in log] == [False] * 2 + [True] * 4


@pytest.mark.parametrize(
    ("steps", "processes", "size"), [(67, 1, 32), (66, 1, 16), (10, 1, 4), (1, 1, 2), (1, 5, 8)]
)
def test_the_batch_is_halved_until_enough_fit(quick, tmp_path, steps, processes, size):
    method = Plan(training_settings("auto", **quick(tmp_path, batch_size=None))).method
    assert method.batch_size_for(lambda: steps * 3 * 32, processes) == size


@pytest.fixture
def time_for_ten_steps(monkeypatch):
    """Estimated at the default batch size; the run then ends after three."""
    monkeypatch.setattr("lcm_toolkit.training.run._seconds_per_step", lambda *_: 9 * 60 / 10)
    monkeypatch.setattr("lcm_toolkit.training.budget.Budget.total_steps", lambda *_: 3)
    return {"max_minutes": 9, "max_steps": None, "batch_size": None}


@pytest.mark.parametrize(
    ("changes", "size"), [({}, 4), ({"batch_size": 6}, 6), ({"max_steps": 3}, 32)]
)
def test_only_a_time_limit_shrinks_a_batch_and_only_a_default_one(
    quick, tmp_path, time_for_ten_steps, changes, size
):
    run = train("auto", **quick(tmp_path, max_samples=2, **time_for_ten_steps | changes))
    assert f"\nbatch_size: {size}\n" in (run / "config.yaml").read_text()


def test_a_shrunk_batch_is_resumed_and_repeated(quick, tmp_path, monkeypatch, time_for_ten_steps):
    shared = {"checkpoint_every": 1, "max_samples": 2, "learning_rate_decay": "constant"}
    settings = quick(tmp_path / "broken", **shared | time_for_ten_steps)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 2, lambda: 1 / 0)
        train("auto", **settings)
    resumed = train("auto", **settings | {"max_minutes": 20})
    plain = quick(tmp_path / "plain", batch_size=4, **shared)
    assert_same_weights(resumed, train("auto", **plain))
    assert_same_weights(resumed, train("auto", resumed / "config.yaml", output=tmp_path / "again"))
