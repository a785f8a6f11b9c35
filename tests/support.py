"""Helpers that several test files share."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline, LCMScheduler
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from lcm_toolkit.cli import main, run
from lcm_toolkit.methods import METHODS, training_settings
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.methods.micro_batch import MicroBatch
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.stepper import Stepper

ROOT = Path(__file__).parent.parent
REAL_ARCHITECTURES = ROOT.parent / "shared" / "architectures"
PROMPTS = ["a red fox", "a blue whale", "café at night", "two owls", "a cake", "a tall tree"]
HALF_WAY = Progress(1, 2)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def build(method, **settings):
    """The method as a run would set it up, and its encoder."""
    plan = Plan(training_settings(method, **settings))
    return plan.method, plan.prepare(plan.build_networks())


def start_for(method):
    """What tests of every method start from: SDXL where it takes a teacher."""
    return "sdxl" if "teacher" in getattr(METHODS[method], "starts", ["teacher"]) else "classes"


def micro_batch(method, clean, condition, random, progress=HALF_WAY, turn=None):
    annealed = {
        k: torch.tensor(x, dtype=torch.float64) for k, x in method.annealed(progress).items()
    }
    return MicroBatch(clean, condition, random, turn or method.turns(progress)[0], annealed)


def last_checkpoint(run, part="student"):
    return load_file(max(run.glob("checkpoints/step-*")) / f"{part}.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(last_checkpoint(first), last_checkpoint(second), rtol=0, atol=0)


def assert_same_to_rounding(first, second, part="student"):
    """On average, because Adam turns a gradient that is mere rounding into a whole step."""
    ours, theirs = last_checkpoint(first, part), last_checkpoint(second, part)
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).abs().mean() < 1e-5


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def flags(settings):
    given = {name: value for name, value in settings.items() if value is not None}
    return [x for name, value in given.items() for x in ("--" + name.replace("_", "-"), str(value))]


def environment(**changes):
    return os.environ | {"OMP_NUM_THREADS": "1"} | changes


def python(*arguments, cwd=None, **variables):
    """Run Python in a new process, and return its output."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def generate_with_stock_diffusers(jobs, folder, **variables):
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    script, results = ROOT / "tests" / "stock_only.py", folder / "results.safetensors"
    variables.setdefault("HF_MODULES_CACHE", str(folder / "modules"))
    python(script, folder / "jobs.json", results, cwd=folder, **variables)
    return load_file(results)


def generated(pipeline, *arguments, seed=0, **options):
    return pipeline(*arguments, generator=seeded(seed), output_type="pt", **options).images


@contextmanager
def waits_for_device():
    """Collect the operations that would make the host wait for a GPU."""
    waiting, seen = {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal"}, set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.update(waiting & {function.overloadpacket.__name__})
            return function(*args, **(kwargs or {}))

    with Recorder():
        yield seen


def assert_same_image(found, expected):
    """To an eighth of a level: how weights lie in memory changes a kernel's rounding."""
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4)


def nudge(folder):
    """Change a model's weights in place, as a fine-tune would."""
    file = folder if folder.is_file() else next(folder.glob("*.safetensors"))
    weights = {
        k: x * 0.9 if x.is_floating_point() else x.clone() for k, x in load_file(file).items()
    }
    save_file(weights, file)


def export(student, output, kind="lora", *more):
    run(list(map(str, ["export", student, "--format", kind, "--output", output, *more])))
    return output


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert stop.value.code.startswith("error: ") and stop.value.code.endswith(".")
    assert "\n" not in stop.value.code
    return stop.value.code


def stock_lora(teacher, student, pipeline_class=DiffusionPipeline, **parts):
    pipe = pipeline_class.from_pretrained(teacher, **parts)
    pipe.scheduler = LCMScheduler.from_config(pipe.scheduler.config)
    pipe.load_lora_weights(student, adapter_name="lcm")
    return pipe


def at_step(monkeypatch, number, action):
    step = Stepper.step

    def watched(self, progress):
        if progress.step == number:
            action()
        return step(self, progress)

    monkeypatch.setattr(Stepper, "step", watched)


def in_two_processes(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
    return python(
        *launch,
        "--master_port",
        port,
        script,
        *arguments,
        ACCELERATE_USE_CPU="true",
        GLOO_SOCKET_IFNAME="lo",
    )
