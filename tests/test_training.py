"""Runs repeat, resume and fail without losing work."""

import json
import os
import shutil
import signal
import time
import weakref

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from support import (
    PROMPTS,
    ROOT,
    assert_same_to_rounding,
    assert_same_weights,
    at_step,
    build,
    flags,
    in_two_processes,
    last_checkpoint,
    python,
    seeded,
    snapshot,
    waits_for_device,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import kills
from lcm_toolkit import ToolkitError, train
from lcm_toolkit.errors import Interrupted
from lcm_toolkit.files import read_json_lines
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.methods.lcm import LcmLora
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.training import checkpoints, loop
from lcm_toolkit.training.stepper import Stepper

METHODS = ["lcm-lora", "lcm"]


def losses(run):
    return [row["loss"] for row in read_json_lines(run / "metrics.jsonl") if "loss" in row]


@pytest.mark.parametrize(
    ("method", "precision"), [("lcm-lora", "no"), ("lcm", "no"), ("lcm-lora", "fp16")]
)
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_resuming_is_exact(
    quick, tmp_path, monkeypatch, method, precision, stop
):
    shared = {"max_steps": 6, "mixed_precision": precision}
    whole = train(method, **quick(tmp_path / "whole", **shared))
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="repeat the command"):
        at_step(patch, 1, lambda: os.kill(os.getpid(), stop))
        train(method, **quick(tmp_path / "parts", **shared))
    assert 1 < len(losses(tmp_path / "parts")) < 6
    parts = train(method, **quick(tmp_path / "parts", **shared))
    assert_same_weights(whole, parts)
    assert losses(whole) == losses(parts)


def test_sigkill_inside_a_checkpoint_write_loses_nothing(teachers, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    identical, _ = kills.survives(teachers["sd"], tmp_path, kills=1)
    assert identical
    assert [path.name for path in tmp_path.glob("killed/checkpoints/*")] == ["step-0000012"]


@pytest.mark.parametrize("method", METHODS)
def test_accumulation_and_checkpointing_change_nothing(quick, tmp_path, method):
    plain = train(method, **quick(tmp_path / "plain", batch_size=5))
    thrifty = {"batch_size": 5, "device_batch_size": 2, "gradient_checkpointing": True}
    other = train(method, **quick(tmp_path / "thrifty", **thrifty))
    assert losses(other) == pytest.approx(losses(plain), rel=1e-4)
    moments = [last_checkpoint(run, "optimiser") for run in (plain, other)]
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-5)


SHARDED_RUN = """
import sys
from lcm_toolkit.cli import main
from lcm_toolkit.training.stepper import Stepper

step = Stepper.step

def watched(self, *arguments):
    figures = step(self, *arguments)
    moments = [state["exp_avg"] for state in self.optimisers["student"].inner.state.values()]
    for weights in (x.values() for x in self.method.stored().values()):
        whole = sum(weight.numel() for weight in weights)
        assert sum(weight.to_local().numel() for weight in weights) == whole // 2
        assert sum(moment.numel() for moment in moments) == whole // 2
    print("sharded")
    return figures

Stepper.step = watched
main(["train", "lcm", "--fsdp", *sys.argv[1:]])
"""


@pytest.mark.slow
def test_fsdp_shards_and_trades_checkpoints_with_one_process(quick, tmp_path):
    settings = quick(
        tmp_path / "mixed", batch_size=5, max_samples=4, learning_rate_decay="constant"
    )
    (tmp_path / "sharded.py").write_text(SHARDED_RUN)
    train("lcm", **settings | {"max_steps": 1})
    uneven = {"max_steps": 4, "device_batch_size": 2, "validate_every": 2}  # two passes against one
    assert (
        in_two_processes(tmp_path / "sharded.py", *flags(settings | uneven)).count("sharded") == 6
    )
    mixed = train("lcm", **settings | {"max_steps": 5})
    plain = train("lcm", **settings | {"max_steps": 5, "output": tmp_path / "plain"})
    assert losses(mixed) == pytest.approx(losses(plain), rel=1e-3)
    assert_same_to_rounding(mixed, plain)
    moments = [last_checkpoint(run, "optimiser") for run in (mixed, plain)]
    torch.testing.assert_close(*moments, rtol=1e-2, atol=1e-4)


def test_8bit_adam_follows_adamw_with_less_state_and_resumes_exactly(quick, tmp_path):
    pytest.importorskip("bitsandbytes", reason="needs the 8bit extra")
    settings = quick(tmp_path / "whole", max_steps=4, max_samples=2, learning_rate_decay="constant")
    plain = train("lcm", **settings | {"output": tmp_path / "plain"})
    settings["optimizer"] = "adamw-8bit"
    whole = train("lcm", **settings)
    train("lcm", **settings | {"output": tmp_path / "parts", "max_steps": 2})
    assert_same_weights(whole, train("lcm", **settings | {"output": tmp_path / "parts"}))
    assert losses(whole) == pytest.approx(losses(plain), rel=0.05)
    small, large = (
        sum(x.nbytes for x in last_checkpoint(run, "optimiser").values()) for run in (whole, plain)
    )
    assert small < 0.6 * large  # small tensors keep 32-bit state


def test_two_processes_match_one_and_resume_in_one(quick, images, tmp_path):
    settings = quick(tmp_path / "two", data=images, batch_size=5, learning_rate_decay="constant")
    in_two_processes(ROOT / "train" / "lcm_lora.py", *flags(settings | {"validate_every": 2}))
    two = train("lcm-lora", **settings | {"max_steps": 5})
    one = train("lcm-lora", **settings | {"max_steps": 5, "output": tmp_path / "one"})
    assert losses(two) == pytest.approx(losses(one), rel=1e-4)
    assert_same_to_rounding(one, two)


@pytest.mark.slow
def test_accelerate_launch_passes_its_precision_and_trackers_get_the_loss(quick, tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--num_processes", 1, "--mixed_precision", "bf16"]
    python(*launch, ROOT / "train" / "lcm.py", *flags(quick(tmp_path, report_to="tensorboard")))
    assert "mixed_precision: bf16" in (tmp_path / "config.yaml").read_text()
    events = EventAccumulator(str(tmp_path / "logs" / "lcm_toolkit")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(tmp_path))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_half_precision_keeps_fp32_weights_and_the_same_loss(quick, tmp_path, method, precision):
    exact = train(method, **quick(tmp_path / "exact", max_steps=6))
    half = train(method, **quick(tmp_path / "half", max_steps=6, mixed_precision=precision))
    assert {weight.dtype for weight in last_checkpoint(half).values()} == {torch.float32}
    assert losses(half)[0] == pytest.approx(losses(exact)[0], rel=0.1)
    assert losses(half)[0] != losses(exact)[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_convolutions_as_products_give_the_same_gradients(
    quick, tmp_path, monkeypatch, precision
):
    def gradients(**changes):
        method, encoder = build("lcm-lora", **quick(tmp_path, loss="l2", **changes))
        clean, noise = torch.randn(2, 4, 4, 8, 8, generator=seeded())
        inputs = (clean, encoder.condition(PROMPTS[:4]), noise, torch.full((4,), 499), None)
        method.pair_loss(*inputs).players["student"].mean().backward()
        return torch.cat([x.grad.flatten() for x in method.networks.trainable.values()])

    exact = gradients()
    monkeypatch.setattr("lcm_toolkit.runtime.cpu.kernels.MIN_WEIGHTS", 0)
    monkeypatch.setattr("lcm_toolkit.runtime.cpu.kernels.MIN_WORK", 0)
    assert 0 < (gradients(mixed_precision=precision) - exact).norm() < 0.1 * exact.norm()


def test_validation_leaves_training_alone_and_keeps_the_best(quick, tmp_path):
    shared = {"max_steps": 6, "learning_rate": 0.05, "keep_checkpoints": 1}
    plain = train("lcm-lora", **quick(tmp_path / "plain", **shared))
    watched = train("lcm-lora", **quick(tmp_path / "watched", **shared, validate_every=2))
    assert_same_weights(plain, watched)
    log = read_json_lines(watched / "metrics.jsonl")
    scores = {row["step"]: row["patch_distance"] for row in log if "patch_distance" in row}
    assert (
        list(scores)
        == [int(path.stem[5:]) for path in sorted(watched.glob("sheets/*"))]
        == [2, 4, 6]
    )
    kept = {int(path.name[5:]) for path in watched.glob("checkpoints/*")}
    assert kept == {6, min(scores, key=scores.get)}
    assert (watched / "samples.png").exists()
    train("lcm-lora", **quick(watched, **shared | {"max_steps": 7}))
    assert not (watched / "samples.png").exists()  # it showed an earlier student


def test_the_recorded_config_repeats_the_run(quick, tmp_path):
    first = train("lcm-lora", **quick(tmp_path / "first", seed=7))
    assert_same_weights(first, train("lcm-lora", first / "config.yaml", output=tmp_path / "again"))
    other_seed = train("lcm-lora", first / "config.yaml", output=tmp_path / "other", seed=8)
    assert losses(other_seed) != losses(first)


def test_a_time_limit_becomes_steps(quick, tmp_path, monkeypatch):
    clock = [0.0]
    step = Stepper.step

    def one_second_step(self, *arguments):
        clock[0] += 1
        return step(self, *arguments)

    monkeypatch.setattr(Stepper, "step", one_second_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr("lcm_toolkit.training.run.seconds_per_forward", lambda *_: 0.01)
    run = train("lcm-lora", **quick(tmp_path, max_steps=None, max_minutes=0.125))
    assert len(losses(run)) == 7
    assert "max_steps: 7\n" in (run / "config.yaml").read_text()


def test_a_finished_run_is_left_alone_and_changed_settings_are_named(quick, teachers, tmp_path):
    run = train("lcm-lora", **quick(tmp_path / "run"))
    before = snapshot(run)
    train("lcm-lora", **quick(run))
    changes = {"lora_rank": 2, "seed": 1, "guidance": 2, "teacher": teachers["sdxl"]}
    for name, value in changes.items():
        with pytest.raises(ToolkitError, match=name.replace("_", "-")):
            train("lcm-lora", **quick(run, **{name: value}))
    with pytest.raises(ToolkitError, match="the method was lcm-lora"):
        train("lcm", **quick(run))
    assert snapshot(run) == before


def test_a_changed_noise_schedule_is_another_teacher(quick, teachers, tmp_path):
    train("lcm-lora", **quick(tmp_path))
    with pytest.raises(ToolkitError, match="--teacher"):
        train("lcm-lora", **quick(tmp_path, teacher=teachers["sd-v"], max_steps=4))


def test_other_work_is_never_overwritten(quick, teachers, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "run.json").write_text('{"format_version": 1, "from": "another tool"}')
    for folder in (tmp_path, tmp_path / "README.md", tmp_path / "tool", teachers["sd"]):
        before = snapshot(folder.parent)
        with pytest.raises(ToolkitError, match="other work"):
            train("lcm", **quick(folder))
        assert snapshot(folder.parent) == before


def test_two_runs_cannot_share_a_folder(quick, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ToolkitError, match="Another run"):
        train("lcm-lora", **quick(tmp_path))


def test_a_full_disk_leaves_the_last_checkpoint_good(quick, tmp_path, monkeypatch):
    settings = quick(tmp_path / "full", checkpoint_every=1, keep_checkpoints=1)

    def no_space(tensors, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ToolkitError, match="No space left"):
        at_step(patch, 1, lambda: patch.setattr(checkpoints, "save_file", no_space))
        train("lcm-lora", **settings)
    assert [path.name for path in tmp_path.glob("full/checkpoints/*")] == ["step-0000001"]
    whole = train("lcm-lora", **settings | {"output": tmp_path / "whole"})
    assert_same_weights(whole, train("lcm-lora", **settings))


def poison(monkeypatch, role, steps):
    """Make the teacher or the student return NaN during these steps."""
    call, step, now = Denoiser.__call__, Stepper.step, {}

    def tracked(self, progress):
        now["victim"] = getattr(self.networks, role) if progress.step in steps else None
        return step(self, progress)

    def poisoned(self, x, *arguments, **options):
        return call(self, x * torch.nan if self is now.get("victim") else x, *arguments, **options)

    monkeypatch.setattr(Stepper, "step", tracked)
    monkeypatch.setattr(Denoiser, "__call__", poisoned)


def test_a_non_finite_step_is_skipped_and_counted(quick, tmp_path, monkeypatch):
    poison(monkeypatch, "student", {1})
    run = train("lcm-lora", **quick(tmp_path))
    assert [loss is None for loss in losses(run)] == [False, True, False]
    assert json.loads(max(run.glob("checkpoints/*/state.json")).read_text())["skipped_steps"] == 1
    assert all(
        x.isfinite().all() for x in load_file(run / "pytorch_lora_weights.safetensors").values()
    )


@pytest.mark.parametrize("role", ["teacher", "student"])
@pytest.mark.parametrize("first", [0, 2])
def test_a_run_of_non_finite_steps_names_the_stage(quick, tmp_path, monkeypatch, role, first):
    monkeypatch.setattr(loop, "MAX_BAD_STEPS", 4)
    poison(monkeypatch, role, range(first, 99))
    with pytest.raises(ToolkitError, match=f"The {role} gave non-finite"):
        train("lcm-lora", **quick(tmp_path, max_steps=30 if first else 2))
    assert not list(tmp_path.glob("*.safetensors"))
    assert bool(list(tmp_path.glob("checkpoints/*"))) == bool(first)


def test_running_out_of_memory_shrinks_the_micro_batch_and_not_the_batch(
    quick, tmp_path, monkeypatch
):
    roomy = train("lcm-lora", **quick(tmp_path / "roomy"))
    loss = LcmLora.loss

    def cramped(self, batch):
        if len(batch.clean) > 1 or not self.networks.student.network.is_gradient_checkpointing:
            raise torch.OutOfMemoryError
        return loss(self, batch)

    monkeypatch.setattr(LcmLora, "loss", cramped)
    assert losses(train("lcm-lora", **quick(tmp_path / "tight"))) == pytest.approx(
        losses(roomy), rel=1e-4
    )
    with pytest.raises(ToolkitError, match="--device-batch-size"):
        train("lcm-lora", **quick(tmp_path / "fixed", device_batch_size=4))


def test_encoders_are_gone_before_training_and_a_warm_cache_loads_none(
    quick, images, tmp_path, monkeypatch
):
    load, loaded = ModelSource.load, {}

    def tracked(self, component, *arguments):
        model = load(self, component, *arguments)
        if isinstance(model, torch.nn.Module):
            loaded[component] = weakref.ref(next(model.parameters()).untyped_storage())
        return model

    alive = []
    monkeypatch.setattr(ModelSource, "load", tracked)
    at_step(monkeypatch, 0, lambda: alive.append([name for name in loaded if loaded[name]()]))
    settings = quick(tmp_path / "cold", "sdxl", data=images, cache_dir=tmp_path / "cache")
    cold = train("lcm-lora", **settings)
    assert set(loaded) == {"unet", "vae", "text_encoder", "text_encoder_2"}
    assert set(alive[0]) <= {"unet"}
    loaded.clear()
    assert_same_weights(cold, train("lcm-lora", **settings | {"output": tmp_path / "warm"}))
    assert set(loaded) == {"unet"}


@pytest.mark.parametrize("method", [*METHODS, "add", "dmd2"])
def test_a_step_never_reads_a_value_back(quick_for, tmp_path, monkeypatch, method):
    found, step = [], Stepper.step

    def recorded(self, *arguments):
        with waits_for_device() as waits:
            figures = step(self, *arguments)
        with waits_for_device() as control:
            figures["loss"].item()
        found.append((bool(waits), bool(control)))
        return figures

    monkeypatch.setattr(Stepper, "step", recorded)
    train(method, **quick_for(method, tmp_path, "sdxl", max_steps=2, device_batch_size=2))
    assert found == [(False, True)] * 2


def test_a_newer_format_is_refused_by_name(students, quick, tmp_path):
    run = shutil.copytree(students("lcm-lora", "sd"), tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(ToolkitError, match="newer lcm_toolkit"):
        train("lcm-lora", **quick(run))
