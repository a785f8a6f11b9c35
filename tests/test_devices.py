"""Macs, AMD GPUs, Windows and several processes, as far as stand-ins can show them."""

import sys
from importlib.metadata import requires
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState
from packaging.requirements import Requirement
from support import build, flags, in_two_processes, seeded
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lcm_toolkit import load, train
from lcm_toolkit.diffusion.randomness import SeededStream, Stream
from lcm_toolkit.files import read_json_lines
from lcm_toolkit.methods.micro_batch import MicroBatch
from lcm_toolkit.runtime import precision
from lcm_toolkit.runtime.distributed import start_accelerator
from lcm_toolkit.runtime.rewrites.fuser import Fuser
from lcm_toolkit.runtime.tangents import with_tangent
from lcm_toolkit.training.memory import MemoryEstimate

CUDA = torch.device("cuda", 0)


def test_a_mac_trains_where_it_draws(monkeypatch):
    monkeypatch.setattr("accelerate.state.get_torch_accelerator_backend", lambda: ("mps", None))
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        assert start_accelerator([], "").device == precision.default_device() == torch.device("cpu")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_a_flow_maps_scheduler_sends_no_fp64_to_the_device(students):
    scheduler, sent = load(students("meanflow", "classes")).scheduler, set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sent.update(x.dtype for x in tree_leaves(result) if getattr(x, "is_meta", False))
            return result

    with Recorder():
        scheduler.set_timesteps(2, "meta")
        scheduler.timesteps = torch.tensor([9.0, 4.0])  # a meta tensor has no values to look up
        sample, timestep = torch.empty(1, 3, 8, 8, device="meta"), scheduler.timesteps[0]
        scheduler.step(scheduler.scale_model_input(sample, timestep), timestep, sample)
    assert sent == {torch.float32}


@pytest.mark.parametrize(
    ("architecture", "major", "expected"),
    [
        *(("gfx906:sramecc+:xnack-", 9, "fp16"), ("gfx900", 9, "fp16"), ("gfx1030", 10, "fp16")),
        *(("gfx90a:xnack-", 9, "bf16"), ("gfx942", 9, "bf16"), ("gfx1100", 11, "bf16")),
        *(("gfx1201", 12, "bf16"), (None, 7, "fp16"), (None, 8, "bf16")),
    ],
)
def test_only_gpus_with_bf16_instructions_get_bf16(monkeypatch, architecture, major, expected):
    properties = SimpleNamespace(gcnArchName=architecture, major=major)
    monkeypatch.setattr(torch.version, "hip", architecture and "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert precision.training_precision(None, CUDA, small=False) == expected


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [
        ("win32", "AMD64", {"triton-windows", "xformers"}),
        ("linux", "x86_64", {"xformers", "nvidia-cuda-runtime-cu12"}),
        ("darwin", "arm64", set()),
    ],
)
def test_each_system_installs_what_it_can_run(system, machine, expected):
    environment = {"sys_platform": system, "platform_machine": machine, "extra": "xformers"}
    needs = map(Requirement, requires("lcm_toolkit"))
    assert {x.name for x in needs if x.marker and x.marker.evaluate(environment)} == expected


@pytest.mark.parametrize(("system", "expected"), [("win32", 9), ("linux", 12)])
def test_windows_plans_within_free_memory_and_cannot_spill(monkeypatch, system, expected):
    share = [1.0]
    stand_ins = {
        "mem_get_info": lambda device: (8, 12),
        "memory_reserved": lambda device: 1,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=12),
        "get_per_process_memory_fraction": lambda index: share[-1],
        "set_per_process_memory_fraction": lambda value, index: share.append(value),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr("platform.release", lambda: "6.1")
    precision.forbid_spilling(CUDA)
    assert precision.device_memory(CUDA) == expected


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_the_estimate_without_triton_covers_autocasts_fp32_norms(
    quick, tmp_path, family, monkeypatch
):
    class Widened(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (functional.group_norm, functional.layer_norm):
                args = [x.float() if torch.is_tensor(x) else x for x in args]
                kwargs = {k: x.float() if torch.is_tensor(x) else x for k, x in kwargs.items()}
            return function(*args, **(kwargs or {}))

    settings = quick(tmp_path, family, resolution=64, mixed_precision="bf16", lora_rank=1)
    (method, encoder), saved = build("lcm-lora", **settings), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    clean = torch.zeros(1, *encoder.family.latent_shape(64))
    random = SeededStream(0, Stream.TRAINING, [0], clean.device)
    condition = encoder.condition(["a"])
    with Widened(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        method.loss(MicroBatch(clean, condition, random))
    monkeypatch.setattr(Fuser, "can_fuse", lambda device: False)
    estimate = MemoryEstimate.of(method, CUDA, torch.bfloat16, 1)
    assert 1 < estimate.activations / sum(saved.values()) < 1.4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tangents_of_attention_survive_sd21s_large_scores(dtype):
    inputs, directions = torch.randn(2, 3, 1, 2, 16, 64, generator=seeded())
    inputs[:2] = 100 + inputs[:2] / 8  # scores near 80,000
    inputs, directions = inputs.to(dtype), (directions / 100).to(dtype)

    def by_definition(query, key, value):
        return (query @ key.mT / 8).softmax(-1) @ value

    expected = torch.func.jvp(by_definition, tuple(inputs.double()), tuple(directions.double()))
    with torch.autocast("cpu", dtype):
        found = with_tangent(functional.scaled_dot_product_attention, inputs, directions)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


SHARED_VALIDATION = """
import sys
from lcm_toolkit.cli import main
from lcm_toolkit.data import encoding
from lcm_toolkit.models.denoiser import Denoiser
import torch, torch.distributed as dist

encoding.PIXELS_PER_CHUNK, sample = 16**2, Denoiser.sample
Denoiser.sample = lambda *a, **k: print(f"<{dist.get_rank()}>", flush=True) or sample(*a, **k)
main(["train", "lcm-lora", *sys.argv[1:]])
print("waits", dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout)
"""


@pytest.mark.slow
def test_processes_share_validation_and_wait_hours_for_each_other(quick, images, tmp_path):
    settings = quick(tmp_path / "two", data=images, max_steps=1, validate_every=1)
    (tmp_path / "script.py").write_text(SHARED_VALIDATION)
    output = in_two_processes(tmp_path / "script.py", *flags(settings))
    assert output.count("<0>") == output.count("<1>") > 0
    assert "waits 3:00:00" in output
    one = train("lcm-lora", **settings | {"output": tmp_path / "one"})
    scores = [
        read_json_lines(x / "metrics.jsonl")[-1]["patch_distance"] for x in (one, tmp_path / "two")
    ]
    assert scores[1] == pytest.approx(scores[0], rel=1e-2)
