"""Training by replay, with a stand-in for CUDA graphs. test_cuda.py has the real ones."""

import random
from types import SimpleNamespace

import graph_stand_in
import pytest
import torch
from PIL import Image
from support import assert_same_weights, start_for, waits_for_device

from lcm_toolkit import train
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.methods import METHODS
from lcm_toolkit.training.graphs import MicroBatchGraphs
from lcm_toolkit.training.stepper import Stepper


@pytest.fixture
def two_shapes(images):
    for number in range(2):
        Image.open(images / f"{number}.png").resize((24, 48)).save(images / f"{number}.png")
    for number in range(2, 6):
        Image.open(images / f"{number}.png").resize((32, 32)).save(images / f"{number}.png")
    return {"data": images, "resolution": 32, "batch_size": 3, "device_batch_size": 2}


def assert_replays_change_nothing(monkeypatch, method, settings, folder):
    # Being watched changes how torch rounds tangents, so every micro-batch is.
    monkeypatch.setattr(Stepper, "_backward", waits_for_device()(Stepper._backward))
    plain, graphs = train(method, **settings | {"output": folder / "plain"}), []
    read, shuffler = Batches._read, random.Random(0)

    def record(self, run):
        graphs.append(graph_stand_in.record(run))
        return graphs[-1]

    def in_any_order(self, numbers):
        entries = list(read(self, numbers).items())
        return dict(shuffler.sample(entries, len(entries)))

    monkeypatch.setattr(Batches, "_read", in_any_order)
    monkeypatch.setattr(MicroBatchGraphs, "_record", record)
    monkeypatch.setattr("lcm_toolkit.training.stepper.GRAPHED_DEVICES", ("cpu",))
    assert_same_weights(plain, train(method, **settings | {"output": folder / "replayed"}))
    assert max(graph.replays for graph, _ in graphs) >= 2


@pytest.mark.parametrize("method", METHODS)
def test_replays_give_the_same_bits_and_never_touch_the_host(
    quick_for, two_shapes, tmp_path, monkeypatch, method
):
    start, changes = start_for(method), {"dropout": 0.1, "guidance": 2, "max_steps": 4}
    if method == "lcm-lora":
        changes = two_shapes | {"max_steps": 4}
    elif start == "sdxl":
        start, changes = "sd", {"max_steps": {"add": 4, "dmd2": 6}.get(method, 3)}
    changes |= {"tangent_warmup": 1} if method in ("scm", "esc") else {}
    settings = quick_for(method, None, start, **changes)
    assert_replays_change_nothing(monkeypatch, method, settings, tmp_path)


def test_the_stand_in_catches_a_python_number_frozen_into_a_recording(quick, tmp_path, monkeypatch):
    def remembering(self, progress):
        self.fraction = progress.fraction
        return {}

    def leaning(self, prediction, target):
        return (prediction - self.fraction * target).square().mean((1, 2, 3))

    monkeypatch.setattr(METHODS["lcm-lora"], "annealed", remembering)
    monkeypatch.setattr(METHODS["lcm-lora"], "_distance", leaning)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_replays_change_nothing(monkeypatch, "lcm-lora", quick(None), tmp_path)


@pytest.mark.parametrize("error", [RuntimeError("not while capturing"), torch.OutOfMemoryError()])
def test_a_failed_recording_costs_only_speed(quick, tmp_path, monkeypatch, error):
    plain = train("lcm-lora", **quick(tmp_path / "plain"))

    def record(self, run):
        raise error

    monkeypatch.setattr(MicroBatchGraphs, "_record", record)
    monkeypatch.setattr("lcm_toolkit.training.stepper.GRAPHED_DEVICES", ("cpu",))
    assert_same_weights(plain, train("lcm-lora", **quick(tmp_path / "failed")))


@pytest.mark.slow
def test_a_new_kind_of_micro_batch_takes_the_graphs_memory_without_ending_replays(
    quick, tmp_path, monkeypatch
):
    settings = quick(None, max_steps=8, critic_steps=1, batch_size=5, device_batch_size=2)
    recorded, refusals = [], []
    plain, call = (
        train("dmd2", **settings | {"output": tmp_path / "plain"}),
        MicroBatchGraphs.__call__,
    )

    def cramped(self, batch):
        if self._recordings and (batch.turn, batch.clean.shape) not in [
            x[:2] for x in self._recipes
        ]:
            refusals.append(batch.turn)
            assert len(refusals) < 20
            raise torch.OutOfMemoryError
        return call(self, batch)

    def record(self, run):
        recorded.append(metrics := {})
        return SimpleNamespace(replay=lambda: metrics.update(run())), metrics

    monkeypatch.setattr(MicroBatchGraphs, "__call__", cramped)
    monkeypatch.setattr(MicroBatchGraphs, "_record", record)
    monkeypatch.setattr("lcm_toolkit.training.stepper.GRAPHED_DEVICES", ("cpu",))
    monkeypatch.setattr("lcm_toolkit.training.stepper.MAX_GRAPHS", 8)
    replayed = train("dmd2", **settings | {"output": tmp_path / "replayed"})
    assert_same_weights(plain, replayed)
    assert len(refusals) == 4  # one for each sampling step
    assert len(recorded) > len(refusals)
