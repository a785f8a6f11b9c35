"""What only a GPU can show. Run with TEST_CUDA=1."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from support import PROMPTS, assert_same_to_rounding, build, generated, seeded, start_for
from torch.nn import functional
lazy import xformers.ops

from lcm_toolkit import evaluate, load, optimize, train
from lcm_toolkit.evaluation.metrics import Clip
from lcm_toolkit.methods import METHODS
from lcm_toolkit.runtime import attention
from lcm_toolkit.settings import EvaluateSettings
from lcm_toolkit.training.stepper import Stepper


def loss_and_gradients(quick, tmp_path, backend, **settings):
    method, encoder = build("lcm", **quick(tmp_path, attention=backend, **settings))
    latents, noise = torch.randn(2, 2, 4, 8, 8, generator=seeded()).to(encoder.device)
    start, guidance = (torch.tensor(x, device=encoder.device) for x in ([499, 259], [2.0, 3.0]))
    loss = method.pair_loss(
        latents, encoder.condition(PROMPTS[:2]), noise, start, guidance
    ).players["student"]
    loss.sum().backward()
    return loss, torch.cat([p.grad.flatten() for p in method.networks.trainable.values()])


def count_calls(monkeypatch, module):
    kernel, calls = module.memory_efficient_attention, []
    monkeypatch.setattr(
        module, "memory_efficient_attention", lambda *x: calls.append(1) or kernel(*x)
    )
    return calls


@pytest.mark.skipif(not find_spec("xformers"), reason="xformers has no build for this machine")
def test_the_xformers_extra_loads_its_operators():
    assert xformers._cpp_lib._cpp_library_load_exception is None
    fmha = xformers.ops.fmha
    assert all(op.is_available() for op in (fmha.flash.FwOp, fmha.flash.BwOp, fmha.cutlass.FwOp))


def test_the_xformers_route_with_a_stand_in_kernel(quick, students, tmp_path, monkeypatch):
    def by_definition(query, key, value):
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pipe = load(students("lcm", "sd"), device="cpu")
    stand_in = SimpleNamespace(memory_efficient_attention=by_definition)
    monkeypatch.setitem(vars(attention), "xformers", SimpleNamespace(ops=stand_in))
    monkeypatch.setattr(attention, "choose_backend", lambda requested, *_: requested)
    calls = count_calls(monkeypatch, stand_in)
    expected = loss_and_gradients(quick, tmp_path, "sdpa", mixed_precision="no")
    assert not calls
    found = loss_and_gradients(quick, tmp_path, "xformers", mixed_precision="no")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert len(calls) == 3 * 8  # teacher, target and student, through eight layers
    fast = optimize(pipe, compile=False, attention="xformers")
    torch.testing.assert_close(generated(fast, "a"), generated(pipe, "a"), atol=3e-4, rtol=0)
    assert len(calls) == (3 + 4) * 8


@pytest.mark.cuda
def test_the_xformers_kernel_is_called_and_matches_sdpa(quick, tmp_path, monkeypatch):
    calls = count_calls(monkeypatch, xformers.ops)
    inputs = torch.randn(3, 2, 8, 1024, 40, device="cuda", dtype=torch.float16, requires_grad=True)
    kernels = (attention.xformers_attention, functional.scaled_dot_product_attention)
    outputs = [kernel(*inputs) for kernel in kernels]
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=0)
    gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in outputs]
    torch.testing.assert_close(*gradients, atol=5e-3, rtol=1e-2)
    loss_and_gradients(quick, tmp_path, "xformers", mixed_precision="fp16")  # chooses the back end
    calls.clear()
    found = loss_and_gradients(quick, tmp_path, "xformers", mixed_precision="fp16")
    assert len(calls) == 3 * 8
    expected = loss_and_gradients(quick, tmp_path, "sdpa", mixed_precision="fp16")
    assert functional.cosine_similarity(found[1], expected[1], dim=0) > 0.98


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_warm_training_steps_never_synchronise(quick_for, tmp_path, monkeypatch, method, precision):
    step, checked = Stepper.step, []

    def strict(self, progress):
        torch.cuda.set_sync_debug_mode("error" if progress.step > 17 else "default")
        try:
            return step(self, progress)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            checked.append(progress.step)

    monkeypatch.setattr(Stepper, "step", strict)
    train(
        method,
        **quick_for(method, tmp_path, start_for(method), max_steps=22, mixed_precision=precision),
    )
    assert checked == list(range(22))


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_replayed_micro_batches_train_as_plain_ones_do(
    quick_for, images, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(1) or replay(x))
    layout = {"data": images, "batch_size": 5, "device_batch_size": 2}
    if start_for(method) != "sdxl":
        layout = {"batch_size": 24, "device_batch_size": 8}
    settings = quick_for(method, None, start_for(method), max_steps=8, **layout)
    settings |= {"mixed_precision": "no", "gradient_checkpointing": True, "validate_every": 4}
    replayed = train(method, **settings | {"output": tmp_path / "replayed"})
    assert len(replays) >= 16
    replays.clear()
    monkeypatch.setattr("lcm_toolkit.training.stepper.MAX_GRAPHS", 0)
    assert_same_to_rounding(replayed, train(method, **settings | {"output": tmp_path / "plain"}))
    assert not replays


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_warm_call_is_one_graph_after_the_text(students, monkeypatch, family):
    pipe = load(students("lcm-lora", family))
    fast = optimize(pipe)
    fast("warm up")
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph)
    )
    fast("a cake")
    assert len(replays) == 1 + (2 if family == "sdxl" else 1)
    assert (generated(fast, "a cake") - generated(pipe, "a cake")).abs().mean() < 0.02


@pytest.mark.cuda
@pytest.mark.real_weights
def test_a_short_sd15_run_beats_its_undistilled_teacher(prompts_file, tmp_path):
    teacher = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    student = train(
        "lcm-lora", teacher=teacher, data=prompts_file, output=tmp_path / "run", max_steps=300
    )
    published = ["latent-consistency/lcm-lora-sdv1-5"]
    result = evaluate(
        student, prompts=prompts_file, samples=64, compare=published, output=tmp_path / "report"
    )
    undistilled, *distilled = (r.scores for r in result.rows if r.steps == 4 and r.role != "solver")
    for scores in distilled:
        assert scores["dino_frechet"] < undistilled["dino_frechet"]
        assert scores["clip_score"] > undistilled["clip_score"]


@pytest.mark.real_weights
@pytest.mark.parametrize(
    "model",
    ["SimianLuo/LCM_Dreamshaper_v7", "latent-consistency/lcm-lora-sdv1-5", "stabilityai/sd-turbo"],
)
def test_published_students_draw_their_prompt(model):
    metric = Clip(torch.device("cpu"), EvaluateSettings.model_fields["clip_model"].default)
    drawn = generated(load(model), "a photo of a red fox").float().cpu().expand(2, -1, -1, -1)
    right, wrong = metric.features(drawn, ["a photo of a red fox", "a photo of a steam engine"])[
        "match"
    ]
    assert right > wrong + 0.1
