"""Kill one run again and again, and compare its end with an unbroken run's.

python -m benchmarks.kills [KILLS]
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.random_models import saved_model
from lcm_toolkit import cli

STEPS_PER_KILL = 4


def kill_repeatedly(command: list[str], output: Path, kills: int) -> int:
    """Return how many of the kills left a half-written checkpoint behind."""
    chance, checkpoints, torn = random.Random(0), output / "checkpoints", 0

    def wait_for(pattern: str, known: set[Path]) -> None:
        while not set(checkpoints.glob(pattern)) - known:
            assert process.poll() is None, "the run ended before it could be killed"
            time.sleep(0.0005)

    for kill in range(kills):
        with subprocess.Popen([*command, str(output)], stderr=subprocess.DEVNULL) as process:
            wait_for("step-*", set(checkpoints.glob("step-*")))
            time.sleep(chance.uniform(0, 0.1))
            if kill % 2 == 0:
                wait_for(".partial-*/state.json", set())
            process.kill()
        torn += any(checkpoints.glob(".partial-*"))
    return torn


def survives(teacher: Path, scratch: Path, kills: int) -> tuple[bool, int]:
    """Whether every tensor of the last checkpoint is bit-identical, and the torn writes."""
    flags = {
        "max-steps": STEPS_PER_KILL * (kills + 2),
        "checkpoint-every": 1,
        "keep-checkpoints": 1,
    }
    flags |= {"batch-size": 4, "max-samples": 8, "draw-steps": 2, "validate-every": 0}
    arguments = ["train", "lcm", "--teacher", str(teacher)]
    arguments += [*(f"--{name}={value}" for name, value in flags.items()), "--output"]
    command = [sys.executable, "-m", "lcm_toolkit", *arguments]
    torn, ends = kill_repeatedly(command, scratch / "killed", kills), []
    for run in (scratch / "killed", scratch / "unbroken"):
        cli.run([*arguments, str(run)])
        ends.append(
            {file.name: file.read_bytes() for file in run.glob("checkpoints/*/*.safetensors")}
        )
    return len(ends[0]) == 3 and ends[0] == ends[1], torn


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    with tempfile.TemporaryDirectory() as folder:
        identical, torn_writes = survives(saved_model("tiny-sd"), Path(folder), count)
    print(f"{count} kills, {torn_writes} inside a checkpoint write; bit-identical: {identical}")
    sys.exit(not identical)
