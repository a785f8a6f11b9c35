"""The flow-map methods and their parts against closed forms for Gaussian data, in float64."""

import math
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gaussians import (
    CPU,
    EMPTY_MEAN,
    TEXT_MEAN,
    denoiser,
    exact_jump,
    exact_split,
    guided_mean,
    ideal_teacher,
    normal,
    rows,
    schedule_for,
    text,
)
from hypothesis import given
from hypothesis import strategies as st
from lcm_toolkit.pipelines.scheduling_flow_map import PATHS, Linear
from scipy import stats
from support import HALF_WAY, build, micro_batch, seeded

from lcm_toolkit.diffusion.distances import grouped_mmd, whole_huber
from lcm_toolkit.diffusion.randomness import SeededStream, Stream
from lcm_toolkit.diffusion.schedule import Estimate, flow_map_schedule
from lcm_toolkit.diffusion.solvers import SOLVERS, jump_coefficients, plug_in
from lcm_toolkit.diffusion.times import end_at_data_probability, grid_size
from lcm_toolkit.methods.meanflow import MeanFlow
from lcm_toolkit.methods.micro_batch import Inputs, MicroBatch, Turn
from lcm_toolkit.models.denoiser import Denoiser

each_path = pytest.mark.parametrize("path_name", PATHS)
NOTHING = Inputs({})


def times(path, *positions):
    return path.time_at(torch.tensor(positions, dtype=torch.float64))


class ExactStudent(Denoiser):
    """Its split, mixed again at the jump's end, is the exact flow map."""

    def __call__(self, x, t, condition, dropout_keys=None, *, end=None):
        path, mean = self.schedule.path, rows(condition.get("mean", t.new_tensor(TEXT_MEAN)))
        if "label" in condition:
            mean = rows(torch.where(condition["label"] == 2, EMPTY_MEAN, TEXT_MEAN)).double()
        r = t if end is None else end
        (a, b), (c, d) = (map(rows, path.coefficients(time)) for time in (t, r))
        landed, area = exact_jump(path, x, t, r, mean), a * d - b * c
        jumping = Estimate((d * x - b * landed) / area, (a * landed - c * x) / area)
        parts = zip(exact_split(path, x, t, mean), jumping, strict=True)
        return Estimate(*(torch.where(rows(t == r), still, far) for still, far in parts))


@pytest.fixture
def exact(quick_for, tmp_path):
    """A real method whose networks are all exact."""

    def method(name, **changes):
        built = build(name, **quick_for(name, tmp_path, "scratch", **changes))[0]
        student = ExactStudent(**vars(built.student))
        built.student = built.target = built.unfused = student
        return built

    return method


def stream(count):
    return SeededStream(0, Stream.TRAINING, range(count), CPU)


def batch_of(method, count, **options):
    return micro_batch(method, normal(count), {}, stream(count), **options)


def test_the_closed_forms_give_the_worked_example():
    path, x = Linear(1.0), torch.ones(1, 1, 1, 1, dtype=torch.float64)
    t, r, zero = times(path, 0.8, 0.2, 0.0)[:, None]
    found = (
        path.velocity(*exact_split(path, x, t), t),
        *(exact_jump(path, x, t, y) for y in (r, zero)),
    )
    assert [value.item() for value in found] == pytest.approx([-0.0769, 1.2438, 1.4961], abs=1e-4)


@each_path
@given(st.floats(0.01, 0.99), st.floats(0, 1), st.floats(0.2, 2))
def test_a_path_agrees_with_itself(path_name, position, fraction, std):
    path = PATHS[path_name](std)
    t, r = times(path, position, position * fraction)[:, None]
    assert path.position(t).item() == pytest.approx(position)
    assert path.time_of(*(3 * x for x in path.coefficients(t))).item() == pytest.approx(t.item())
    rates = torch.autograd.functional.jacobian(lambda t: torch.cat(path.coefficients(t)), t)
    torch.testing.assert_close(rates[:, 0], torch.cat(path.rates(t)))
    x, output = normal(2, 1)
    parts, (p, q) = path.split(output, x, t), jump_coefficients(path, t, r)
    torch.testing.assert_close(path.mix(*parts, t), x)
    torch.testing.assert_close(path.mix(*parts, r), p * x + q * path.velocity(*parts, t))


def test_the_parametrisations_are_the_papers():
    (x, output), t = normal(2, 1), torch.tensor([0.7], dtype=torch.float64)
    edm, cosine, linear = (PATHS[name](0.5) for name in ("edm", "cosine", "linear"))
    size = math.hypot(0.7, 0.5)
    torch.testing.assert_close(edm.network_input(x, t), x / size)
    skip, out = 0.25 / size**2, 0.5 * 0.7 / size
    torch.testing.assert_close(edm.split(output, x, t)[0], skip * x - out * output)
    torch.testing.assert_close(cosine.split(output, x, t)[0], t.cos() * x - t.sin() * 0.5 * output)
    torch.testing.assert_close(linear.velocity(*linear.split(output, x, t), t), 0.5 * output)


def schedule_along(path_name, taught, needs_flow_map_scheduler=False):
    """MeanFlow's on this path, from a teacher with the schedule `taught` or from scratch."""
    method = object.__new__(MeanFlow)
    method.reads_end = False
    method.settings = SimpleNamespace(
        path=path_name, data_spread=1.0, time_scale=10.0, teacher=taught is not None, lora_rank=0
    )
    method.family = SimpleNamespace(
        image_components=("vae",),
        few_step_schedule=lambda _: taught,
        needs_flow_map_scheduler=needs_flow_map_scheduler,
    )
    return flow_map_schedule(method._scheduler())


@each_path
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("scale", [1.0, 4.0])
def test_a_wrapped_teacher_gives_the_analytic_guided_velocity(path_name, prediction_type, scale):
    taught, x = schedule_for(prediction_type, beta_schedule="scaled_linear"), normal(9)
    schedule = schedule_along(path_name, taught)
    path, t = schedule.path, schedule.scheduler.time_within(torch.linspace(0, 1, 9).double())
    found = replace(ideal_teacher(taught, scale), schedule=schedule).guided(x, t, text(9))
    expected = exact_split(path, x, t, guided_mean(scale))
    torch.testing.assert_close(path.velocity(*found, t), path.velocity(*expected, t))


@pytest.mark.parametrize(
    ("path_name", "covered"),
    [("edm", (0.0292, 14.615)), ("linear", (0.0283, 0.936)), ("cosine", (0.0292, 1.5025))],
)
def test_times_keep_to_what_stable_diffusion_covers(path_name, covered):
    schedule = schedule_for(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
    flow = schedule_along(path_name, schedule).scheduler
    assert (flow.config.first, flow.config.last) == pytest.approx(covered, rel=2e-3)
    ends = flow.network.timestep(flow.time_within(torch.tensor([0.0, 1.0]).double()))
    assert ends.tolist() == pytest.approx([0, 999], abs=1e-6)


@each_path
@pytest.mark.parametrize("own_name", PATHS)
def test_a_flow_teacher_is_read_along_any_other_path(path_name, own_name):
    taught = schedule_along(own_name, None)
    own = taught.path

    def network(given, timestep, mean):
        t = own.time_at(timestep / 10)
        x = given / own.network_input(torch.ones_like(given), t)
        at_zero, at_one = (own.split(torch.full_like(x, output), x, t)[0] for output in (0, 1))
        return (exact_split(own, x, t).clean - at_zero) / (at_one - at_zero)

    teacher, x = denoiser(network, schedule_along(path_name, taught, True)), normal(3)
    t = times(teacher.schedule.path, 0.1, 0.5, 0.9)
    torch.testing.assert_close(teacher(x, t, text(3)), exact_split(teacher.schedule.path, x, t))


@each_path
@pytest.mark.parametrize(("solver", "gain"), [("euler", 4), ("ddim", 4), ("heun", 8)])
def test_halving_the_gap_cuts_the_consistency_residual_by_the_solvers_order(
    path_name, solver, gain
):
    path, x = PATHS[path_name](1.0), normal(1).expand(2, 1, 1, 1)
    t, end = times(path, 0.6, 0.6), times(path, 0.0, 0.0)
    s = t - torch.tensor([2e-3, 1e-3])
    field = partial(exact_split, path)
    stepped = SOLVERS[solver](path, field, field(x, t), x, t, s)
    wide, narrow = (exact_jump(path, x, t, end) - exact_jump(path, stepped, s, end)).flatten()
    assert wide / narrow == pytest.approx(gain, rel=0.02)


@each_path
@pytest.mark.parametrize("name", ["meanflow", "scm"])
def test_the_exact_flow_map_does_not_drift(exact, name, path_name):
    """This is MeanFlow's identity, and sCM's G = 0."""
    method, x = exact(name, path=path_name), normal(64)
    (t, r), path = method.times(batch_of(method, 64)), method.path

    def drift(mean, weight):
        field = partial(exact_split, path, mean=mean)
        return (
            method.drift(field, field(x, t), x, t, r, NOTHING, torch.full_like(t, weight))[1]
            .abs()
            .max()
        )

    assert drift(TEXT_MEAN, 1) < 1e-9
    assert min(drift(EMPTY_MEAN, 1), drift(TEXT_MEAN, 0.5)) > 0.01


@each_path
@pytest.mark.parametrize("weight", [1, 0.3])
def test_discrete_time_tends_to_continuous_time(exact, path_name, weight):
    methods = [exact("meanflow", path=path_name, grid_size=size) for size in (None, 5000)]
    path, x = methods[0].path, normal(2)
    t, r = times(path, 0.7, 0.4), times(path, 0.3, 0.0)
    wrong, weight = partial(exact_split, path, mean=EMPTY_MEAN), torch.full_like(t, weight)
    drifts = [method.drift(wrong, wrong(x, t), x, t, r, NOTHING, weight) for method in methods]
    torch.testing.assert_close(*drifts, rtol=5e-3, atol=1e-3)


def test_a_second_order_step_leaves_discrete_meanflow_less_to_learn(exact):
    """The student is exact, so all of its loss is the solver's error."""

    def error(solver):
        method = exact("meanflow", grid_size=50, solver=solver, adaptive_power=0)
        method.field = lambda own, condition: partial(exact_split, method.path)
        return (
            method.loss(batch_of(method, 64, turn=Turn(singled_out=64))).players["student"].mean()
        )

    assert error("heun") < error("euler") / 100


def test_meanflows_guidance_has_the_scale_omega_over_one_minus_kappa(exact, class_folders):
    method = exact(
        "meanflow", data=class_folders, guidance=2.5, guidance_kappa=0.6, guided_times=[0, 0.75]
    )
    path, x, t = method.path, normal(3), times(method.path, 0.5, 0.9, 0.5)
    own, label = exact_split(path, x, t), {"label": torch.tensor([0, 0, 2])}
    method.student.__class__ = type(
        "Converged",
        (ExactStudent,),
        {
            "__call__": lambda self, x, t, given, keys, end: exact_split(
                path,
                x,
                t,
                rows(torch.where(given["label"] == 2, EMPTY_MEAN, guided_mean(2.5))),
            )
        },
    )
    # The guided field is a fixed point; a time outside the interval and a dropped label are plain.
    means = rows(torch.tensor([guided_mean(2.5), TEXT_MEAN, TEXT_MEAN]))
    torch.testing.assert_close(
        method.guided_field(own, Inputs(label))(x, t), exact_split(path, x, t, means)
    )


@each_path
def test_the_exact_shortcut_equals_its_two_halves(exact, path_name):
    method, x = exact("shortcut", path=path_name), normal(3) / 2
    t, s, r = (times(method.path, 0.8 - d, 0.5 - d / 2, 0.4 - d) for d in (0, 0.2, 0.4))
    target = method.two_halves(x, t, s, r, NOTHING, torch.ones(3))
    torch.testing.assert_close(target, method.velocity(x, t, NOTHING, r))


@each_path
def test_the_plug_in_is_the_mixtures_velocity(path_name):
    path, clean = PATHS[path_name](1.0), torch.tensor([1.0, -1.0] * 500).double().view(-1, 1, 1, 1)
    own, t = Estimate(clean, normal(1000)), times(path, 0.6).expand(1000)
    (a, b), x = map(rows, path.coefficients(t)), path.mix(*own, t)
    found = plug_in(path, own, t, torch.ones(1000, 1000, dtype=torch.bool))
    torch.testing.assert_close(found.clean, torch.tanh(a * x / b**2))
    torch.testing.assert_close(path.mix(*found, t), x)
    plain, plugged = (path.velocity(*parts, t) for parts in (own, found))
    assert (plain - plugged).mean().abs() < 3 * (plain - plugged).std() / 1000**0.5
    assert plugged.var() < 0.8 * plain.var()


def test_the_plug_in_never_leaks_another_class(exact, class_folders):
    method = exact("esc", data=class_folders, plug_in_share=1, batch_size=8)
    labels, seen = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 2, 1, 1])
    own = Estimate(rows(labels).double(), normal(4))
    t = times(method.path, 1.0).expand(4)
    found = method.data_estimate(
        own, t, MicroBatch(None, {"label": labels}, stream(4)), Inputs({"label": seen})
    )
    assert found.clean.flatten().tolist() == pytest.approx([0, 0.5, 1, 1])


@given(st.integers(1, 4), st.integers(1, 9))
def test_grouped_mmd_is_the_mean_over_all_pairs(size, count):
    (ours, theirs), width = torch.randn(2, count, 3, generator=seeded()).double(), 0.7
    widths = torch.full((count,), width, dtype=torch.float64)

    def kernel(first, second):
        return (-torch.cdist(first, second) / (3 * width)).exp().mean()

    groups = zip(ours.split(size), theirs.split(size), strict=True)
    expected = [kernel(x, x) + kernel(y, y) - 2 * kernel(x, y) for x, y in groups]
    found = [group.mean() for group in grouped_mmd(ours, theirs, widths, size).split(size)]
    torch.testing.assert_close(found, expected)  # for groups of one, that is 2 - 2K
    assert not grouped_mmd(ours.requires_grad_(), ours.detach(), widths, size).any()
    grouped_mmd(ours, theirs, widths, size).sum().backward()
    assert ours.grad.isfinite().all()


def test_imms_times_and_weight_are_the_papers(exact):
    method = exact("imm", grid_size=4097)
    t, s, r = method.times(batch_of(method, 400))
    assert method.range.last == pytest.approx(0.994, abs=1e-4)
    assert all((x.view(-1, 4) == x[::4, None]).all() for x in (t, s, r))
    assert ((r <= s) & (s < t)).all()
    gaps = (t / (1 - t) - s / (1 - s))[s > r]
    assert gaps.tolist() == pytest.approx([166 / 2**12] * len(gaps), rel=1e-3)
    gate = torch.sigmoid(4 - 2 * torch.log((1 - t) / t))
    expected = gate / (t * (1 - t)) * (1 - t) ** 2 / ((1 - t) ** 2 + t**2)
    torch.testing.assert_close(method.weight(t, s), expected)


def test_icts_pairs_and_loss_are_the_papers(exact):
    method = exact("ict", grid_size=11)
    t, s, r = method.times(batch_of(method, 4000))
    grid = torch.linspace(0.002 ** (1 / 7), 80 ** (1 / 7), 11, dtype=torch.float64) ** 7
    index = (t[:, None] - grid).abs().argmin(1)
    torch.testing.assert_close((t, s, r), (grid[index], grid[index - 1], grid[0].expand(4000)))
    mass = torch.erf((grid.log() + 1.1) / (2 * 2**0.5)).diff()
    assert stats.chisquare(index.bincount()[1:], 4000 * mass / mass.sum()).pvalue > 0.01
    difference, width = normal(2, 12).flatten(1), 0.00054 * 12**0.5
    expected = (difference.norm(dim=1) ** 2 + width**2).sqrt() - width
    torch.testing.assert_close(whole_huber(difference, 0 * difference), expected)


def test_curricula_are_the_papers(exact):
    for step in range(0, 800, 7):
        assert (
            grid_size("doubling", [11, 1281], step / 800) == min(10 * 2 ** (step // 100), 1280) + 1
        )
        root = math.ceil(math.sqrt(step / 800 * (151**2 - 4) + 4) - 1) + 1
        assert grid_size("root", [2, 151], step / 800) == root
    method = exact("ct", grid_size=[2, 151], ema_decay=0.95)
    assert method.target_decay(HALF_WAY) == pytest.approx(
        math.exp(2 * math.log(0.95) / (grid_size("root", [2, 151], 0.5) - 1))
    )
    assert [end_at_data_probability(x, 0.5) for x in (0, 0.25, 0.5, 1)] == pytest.approx(
        [1, 2 / 3, 0, 0]
    )


@each_path
def test_log_normal_times_mean_the_same_noise_on_every_path(exact, path_name):
    method = exact("meanflow", path=path_name, time_mean=-0.4, time_deviation=1.0)
    signal, noise = method.path.coefficients(method.time(stream(2000)))
    cdf = np.vectorize(NormalDist(-0.4, 1).cdf)
    assert stats.kstest((noise / signal).log(), cdf).pvalue > 0.01


def test_weightings_act_on_each_sample(exact):
    method = exact("esc", adaptive_power=0.5)
    torch.nn.init.normal_(method.log_variance.weight, std=0.1, generator=seeded())
    prediction, t = torch.randn(3, 1, 2, 2, generator=seeded()), times(method.path, 0.2, 0.5, 0.9)
    losses = method.scored(prediction, 0 * prediction, t, t).players
    error, level = prediction.square().sum((1, 2, 3)), method.log_variance(t)
    expected = error / (error + 0.001).sqrt() * (-level).exp()
    torch.testing.assert_close(losses, {"student": expected, "weighting": expected + level})


def test_only_the_samples_singled_out_jump(exact, monkeypatch):
    method, seen = exact("meanflow", jump_share=0.25), []
    monkeypatch.setattr(method, "scored", lambda prediction, target, t, r: seen.append(t > r))
    method.loss(batch_of(method, 8, turn=Turn(singled_out=2)))
    assert seen[0].tolist() == [True] * 2 + [False] * 6
    assert sum(map(method.singles_out, range(100))) == 25
