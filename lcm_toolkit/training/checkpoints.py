"""Checkpoints appear whole or not at all, and an old one goes only after its successor is whole."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import (
    PARTIAL_PREFIX,
    as_record,
    atomic,
    read_versioned_json,
    remove,
    write_versioned_json,
)
from lcm_toolkit.training.run_folder import RunFolder

FORMAT_VERSION = 1
QUALITY, DIVERSITY = "patch_distance", "diversity"
# A student has collapsed when its seeds differ by less than this fraction of the teacher's.
COLLAPSED_BELOW = 0.5


def has_collapsed(row: dict[str, Any]) -> bool:
    return row.get(DIVERSITY, 1) < COLLAPSED_BELOW


def standing(row: dict[str, Any]) -> float:
    """Lower is better, for a row of the log. One with no validation, or a collapse, is last."""
    return math.inf if has_collapsed(row) else row.get(QUALITY, math.inf)


@dataclass
class State:
    """All that a resumed run needs besides tensors. Randomness follows from `step`."""

    step: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    samples: int = 0
    validation_samples: int = 0
    loss_scaler: dict[str, Any] = field(default_factory=dict)


class Checkpoints:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.folder = run, run.path / "checkpoints"

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:07d}"

    def steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdigit())

    def best(self) -> int | None:
        """The kept step with the lowest validation distance, of those that have not collapsed."""
        kept = self.steps()
        scored = [x for x in self.run.metrics() if x["step"] in kept and standing(x) < math.inf]
        return min(scored, key=standing)["step"] if scored else None

    def is_collapsed(self, step: int) -> bool:
        return any(has_collapsed(row) for row in self.run.metrics() if row["step"] == step)

    def chosen(self) -> int:
        """The step to export: the last, unless it has collapsed and an earlier one has not."""
        last = self.steps()[-1]
        return (self.is_collapsed(last) and self.best()) or last

    def state(self, step: int) -> State:
        file = self._path(step) / "state.json"
        return as_record(State, read_versioned_json(file, FORMAT_VERSION), file)

    def tensors(self, step: int, part: str) -> dict[str, Tensor]:
        try:
            return load_file(self._path(step) / f"{part}.safetensors")
        except (OSError, SafetensorError) as error:
            raise ToolkitError(
                f"The checkpoint {self._path(step)} is damaged ({first_line(error)}); move it "
                "away to use the one before."
            ) from error

    def prune(self, keep: int) -> None:
        best = self.best()
        for step in self.steps()[:-keep]:
            if step != best:  # renamed first, so that a half-deleted one is never read
                remove(self._path(step).rename(self.folder / f"{PARTIAL_PREFIX}{step}"))

    def save(self, state: State, parts: dict[str, dict[str, Tensor]]) -> None:
        if not all(weight.isfinite().all() for weight in parts["student"].values()):
            raise ToolkitError(
                f"The student's weights became non-finite by step {state.step} and were not "
                "saved; start again with a lower --learning-rate."
            )
        with atomic(self._path(state.step)) as partial:
            write_versioned_json(partial / "state.json", FORMAT_VERSION, asdict(state))
            for part, tensors in parts.items():
                plain = {name: x.contiguous() for name, x in tensors.items()}
                save_file(plain, partial / f"{part}.safetensors")
