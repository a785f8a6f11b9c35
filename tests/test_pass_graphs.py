"""Training by replay, with a stand-in for CUDA graphs. test_cuda.py has the real ones."""

import random
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from support import assert_same_weights, start_for, waits_for_device

from lcm_toolkit import train
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.methods.settings import METHODS
from lcm_toolkit.training.pass_graphs import PassGraphs
from lcm_toolkit.training.stepper import Stepper


@pytest.fixture
def two_shapes(images):
    for number in range(2):
        Image.open(images / f"{number}.png").resize((24, 48)).save(images / f"{number}.png")
    for number in range(2, 6):
        Image.open(images / f"{number}.png").resize((32, 32)).save(images / f"{number}.png")
    return {"data": images, "resolution": 32, "batch_size": 3, "device_batch_size": 2}


@pytest.mark.parametrize("method", METHODS)
def test_replays_give_the_same_bits_and_never_touch_the_host(
    quick_for, two_shapes, tmp_path, monkeypatch, method
):
    start, replays = start_for(method), []
    changes = two_shapes if start == "sdxl" else {"dropout": 0.1, "guidance": 2}
    settings = quick_for(method, None, start, max_steps=4, **changes)
    # Being watched changes how torch rounds tangents, so every pass is.
    monkeypatch.setattr(Stepper, "_pass", waits_for_device()(Stepper._pass))
    plain = train(method, **settings | {"output": tmp_path / "plain"})

    def record(self, run):
        """As a graph does: nothing runs now, and a replay reads the same input tensors again."""
        figures = {}

        def replay():
            with waits_for_device(also={"lift_fresh"}) as waits:  # a tensor made on the host
                figures.update(run())
            replays.append(waits)

        return SimpleNamespace(replay=replay), figures

    read, shuffler = Batches._read, random.Random(0)

    def in_any_order(self, numbers):
        entries = list(read(self, numbers).items())
        return dict(shuffler.sample(entries, len(entries)))

    monkeypatch.setattr(Batches, "_read", in_any_order)
    monkeypatch.setattr(PassGraphs, "_record", record)
    monkeypatch.setattr("lcm_toolkit.training.stepper.GRAPHED_DEVICES", ("cpu",))
    assert_same_weights(plain, train(method, **settings | {"output": tmp_path / "replayed"}))
    assert len(replays) >= 2 and not any(replays)


@pytest.mark.parametrize("error", [RuntimeError("not while capturing"), torch.OutOfMemoryError()])
def test_a_failed_recording_costs_only_speed(quick, tmp_path, monkeypatch, error):
    plain = train("lcm-lora", **quick(tmp_path / "plain"))

    def record(self, run):
        raise error

    monkeypatch.setattr(PassGraphs, "_record", record)
    monkeypatch.setattr("lcm_toolkit.training.stepper.GRAPHED_DEVICES", ("cpu",))
    assert_same_weights(plain, train("lcm-lora", **quick(tmp_path / "failed")))


def test_a_new_kind_of_pass_takes_the_graphs_memory_without_ending_replays(
    quick, tmp_path, monkeypatch
):
    settings = quick(None, max_steps=8, critic_steps=1, batch_size=5, device_batch_size=2)
    recorded, refusals = [], []
    plain, call = train("dmd2", **settings | {"output": tmp_path / "plain"}), PassGraphs.__call__

    def cramped(self, clean, condition, random, turn):
        if self._recordings and (clean.shape, turn) not in self._recipes:
            refusals.append(turn)
            assert len(refusals) < 20
            raise torch.OutOfMemoryError
        return call(self, clean, condition, random, turn)

    def record(self, run):
        recorded.append(figures := {})
        return SimpleNamespace(replay=lambda: figures.update(run())), figures

    monkeypatch.setattr(PassGraphs, "__call__", cramped)
    monkeypatch.setattr(PassGraphs, "_record", record)
    monkeypatch.setattr("lcm_toolkit.training.stepper.GRAPHED_DEVICES", ("cpu",))
    monkeypatch.setattr("lcm_toolkit.training.stepper.MAX_GRAPHS", 8)
    replayed = train("dmd2", **settings | {"output": tmp_path / "replayed"})
    assert_same_weights(plain, replayed)
    assert len(refusals) == 4  # one for each sampling step
    assert len(recorded) > len(refusals)
