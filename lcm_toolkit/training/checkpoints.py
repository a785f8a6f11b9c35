"""Checkpoints appear whole or not at all, and an old one goes only after its successor is whole."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.evaluation.intervals import Score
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
# Names in a validation's row of the log. The distances are `Score`s, by steps and reference.
QUALITY, DIVERSITY, DIVERSITY_MARGIN = "patch_distance", "diversity", "diversity_margin"
SAMPLES, DISTANCES = "validation_samples", "distances"
# The step of the student that --init gave. It is kept for export, and never resumed from.
START = 0
# A student has collapsed when its seeds differ by less than this fraction of the teacher's.
COLLAPSED_BELOW = 0.5


def has_collapsed(row: dict[str, Any]) -> bool:
    return row.get(DIVERSITY, 1) + row.get(DIVERSITY_MARGIN, 0) < COLLAPSED_BELOW


def beats(row: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether one validation is measurably better than another somewhere, and worse nowhere."""
    if SAMPLES not in row or row[SAMPLES] != other.get(SAMPLES) or has_collapsed(row):
        return False
    pairs = [(Score(*x), Score(*other[DISTANCES][name])) for name, x in row[DISTANCES].items()]
    is_better = any(own.is_below(rival) for own, rival in pairs)
    return has_collapsed(other) or (is_better and not any(b.is_below(a) for a, b in pairs))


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
        return sorted({int(number) for number in numbers if number.isdigit()} - {START})

    def exportable(self) -> list[int]:
        return [START] * self._path(START).exists() + self.steps()

    def validations(self) -> dict[int, dict[str, Any]]:
        """The latest one of each kept step."""
        kept = self.exportable()
        return {x["step"]: x for x in self.run.metrics() if QUALITY in x and x["step"] in kept}

    def best(self) -> int | None:
        """The lowest validation distance, of steps that neither collapsed nor lost to the start."""
        rows = self.validations()
        good = [x for x in rows.values() if not (has_collapsed(x) or self._lost(x, rows))]
        return min(good, key=standing)["step"] if good else None

    def _lost(self, row: dict[str, Any], rows: dict[int, dict[str, Any]]) -> bool:
        return beats(rows.get(START, {}), row)

    def better_than_last(self) -> int | None:
        rows, best = self.validations(), self.best()
        is_better = best is not None and beats(rows[best], rows.get(self.steps()[-1], {}))
        return best if is_better else None

    def is_collapsed(self, step: int) -> bool:
        return has_collapsed(self.validations().get(step, {}))

    def chosen(self) -> int:
        """The step to export: the last, or the best if the last collapsed or lost to the start."""
        rows, last, best = self.validations(), self.steps()[-1], self.best()
        has_failed = last in rows and (has_collapsed(rows[last]) or self._lost(rows[last], rows))
        return best if has_failed and best is not None else last

    def forget_start(self) -> None:
        remove(self._path(START))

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
