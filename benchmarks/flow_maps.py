"""Each flow-map method's step time over a plain `flow` step, on one network with random data.

    python -m benchmarks.flow_maps [--model PRESET] [--resolution PX] [--batch-size N]

The methods take steps in turn, so that all meet the same disturbances; each one's figure is its
median step. `cd` distils an untrained `flow`.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import DEVICE, print_table
from benchmarks.training import write_images
from lcm_toolkit import train
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.methods import training_settings
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.runtime.precision import synchronize
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.stepper import Stepper

WARM_STEPS = 3
CONTENDERS = {
    **{
        name: {}
        for name in ("flow", "cd", "ct", "ict", "scm", "shortcut", "imm", "meanflow", "esc")
    },
    "esc without the plug-in": {"plug_in_share": 0},
}


def stepper_for(method: str, **settings: object) -> Stepper:
    plan = Plan(training_settings(method, **settings))
    encoder = plan.prepare(plan.build_networks())
    samples = encoder.encode_images(plan.dataset().examples).samples
    batches = Batches(samples, encoder, 0, plan.settings.batch_size)
    return Stepper(plan.method, batches, plan.layout, plan.accelerator)


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="sit-b/2" if on_gpu else "unet-tiny")
    parser.add_argument("--resolution", type=int, default=32 if on_gpu else 16)
    parser.add_argument("--batch-size", type=int, default=64 if on_gpu else 32)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_images(scratch / "images", options.batch_size, options.resolution)
        common = {"data": scratch / "images", "cache_dir": scratch / "cache"}
        common |= {"batch_size": options.batch_size, "output": scratch / "flow"}
        preset = {"model": options.model, "resolution": options.resolution}
        teacher = {"teacher": train("flow", max_steps=1, validate_every=0, **common | preset)}
        steppers = {
            name: stepper_for(
                name.split()[0], **common | changes | (teacher if name == "cd" else preset)
            )
            for name, changes in CONTENDERS.items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in steppers}
        for step in range(WARM_STEPS + options.steps):
            for name, stepper in steppers.items():
                started = time.perf_counter()
                stepper.step(Progress(step, WARM_STEPS + options.steps))
                synchronize(DEVICE)
                seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(found[WARM_STEPS:]) for name, found in seconds.items()}
    rows = [[name, f"{1000 * x:.1f}", f"{x / medians['flow']:.3f}"] for name, x in medians.items()]
    title = f"{options.model}, {options.resolution} px, batch {options.batch_size}"
    print_table(title, [["", "ms per step", "Over flow"], *rows])


if __name__ == "__main__":
    main()
