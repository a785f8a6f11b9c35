"""The one training loop. It takes steps in bursts, and does all else between them."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.console import progress, say
from lcm_toolkit.errors import Interrupted, ToolkitError
from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.evaluation.sheets import save_sheet
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.runtime.distributed import all_gather, broadcast
from lcm_toolkit.training.budget import Budget
from lcm_toolkit.training.checkpoints import SAMPLES, START, Checkpoints, State, standing
from lcm_toolkit.training.stepper import Stepper
from lcm_toolkit.training.validation import Validator

BURST_SECONDS = 1.0
# More than fp16's loss scale needs to come down from its start.
MAX_BAD_STEPS = 20
MIN_CHECKPOINT_SECONDS = 60
CHECKPOINT_TIME_FRACTION = 0.03


@dataclass
class Orders:
    """What the main process decides after a burst, since only its clock counts."""

    total_steps: int
    burst: int = 1
    checkpoint: bool = False


class Loop:
    def __init__(
        self,
        stepper: Stepper,
        validator: Validator | None,
        checkpoints: Checkpoints,
        state: State,
        budget: Budget,
    ) -> None:
        self.stepper, self.validator, self.checkpoints = stepper, validator, checkpoints
        self.state, self.budget = state, budget
        self.settings, self.accelerator, self.folder = (
            stepper.settings,
            stepper.accelerator,
            checkpoints.run,
        )
        # The main process saves alone, unless the others hold slices of the student.
        self._holds_weights = self.accelerator.is_main_process or self.settings.fsdp
        self._bad_steps: list[str] = []
        self._next_checkpoint = time.monotonic() + MIN_CHECKPOINT_SECONDS
        self._seconds_per_step = 0.0
        self._best = min(
            (standing(row) for row in self.folder.metrics() if row["step"]), default=math.inf
        )

    def run(self, total_steps: int) -> Comparison | None:
        """Train to the end of the budget, and return the validation of the step to export."""
        state, orders = self.state, Orders(total_steps)
        self._validate_start()
        layout = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} [{remaining} left{postfix}]"
        bar = progress("Training", total_steps, initial=state.step, bar_format=layout)
        with bar, _deferred_signals() as signals:
            while state.step < orders.total_steps:
                previous = state.step
                row = self._burst(orders)
                orders = broadcast(self._plan(state.step - previous))
                bar.total = orders.total_steps
                pace, loss = row["samples_per_second"], row["loss"] or math.nan
                bar.set_postfix_str(f"{pace:.3g} samples/s, loss {loss:.4f}", refresh=False)
                bar.update(state.step - previous)
                self._stop_if_broken(last=state.step >= orders.total_steps)
                if received := [number for some in all_gather(signals) for number in some]:
                    self._checkpoint()
                    raise Interrupted(received[0], state.step)
                if orders.checkpoint or state.step >= orders.total_steps:
                    self._checkpoint()
                if self._validation_due(previous, orders.total_steps):
                    self._validate(final=False)
        if state.skipped_steps:
            say(f"{state.skipped_steps} steps were skipped for non-finite gradients.")
        comparison = self._validate(final=True)
        chosen = broadcast(self.checkpoints.chosen() if self.accelerator.is_main_process else 0)
        if chosen == state.step or not self.validator:
            return comparison
        self.stepper.restore(self.checkpoints, self.checkpoints.state(chosen))
        return self.validator.run(final=True)[1]

    def _burst(self, orders: Orders) -> dict[str, Any]:
        state, settings, started = self.state, self.settings, time.perf_counter()
        stops = [state.step + orders.burst, orders.total_steps]
        for every in filter(None, (settings.checkpoint_every, settings.validate_every)):
            stops.append((state.step // every + 1) * every)
        steps = range(state.step, min(stops))
        progresses = [Progress(step, orders.total_steps) for step in steps]
        queued = list(map(self.stepper.step, progresses))
        metrics = self._collect(queued)

        seconds = (time.perf_counter() - started) / len(steps)
        self._seconds_per_step = (seconds + (self._seconds_per_step or seconds)) / 2
        state.step, state.seconds = steps.stop, self.budget.spent
        rows = []
        for at, values in zip(progresses, metrics, strict=True):
            self._note_health(values)
            measured = {
                name: value if math.isfinite(value) else None
                for name, value in values.items()
                if not name.startswith("broken/")
            }
            pace = {
                "learning_rate": self.stepper.method.lr_multiplier("student", at)
                * settings.learning_rate,
                "samples_per_second": settings.batch_size / seconds,
            }
            rows.append({"step": at.step + 1, **measured, **pace})
        self._log(rows)
        return rows[-1]

    def _collect(self, metrics: list[dict[str, Tensor]]) -> list[dict[str, float]]:
        """Sum the processes' parts and bring them to the host: a burst's only wait."""
        parts = torch.stack([value for row in metrics for value in row.values()])
        sums = iter(self.accelerator.reduce(parts, "sum").tolist())
        return [{name: next(sums) for name in row} for row in metrics]

    def _note_health(self, values: dict[str, float]) -> None:
        if all(math.isfinite(x) for name, x in values.items() if name.endswith("grad_norm")):
            self._bad_steps.clear()
            return
        stages = (
            k.removeprefix("broken/") for k in values if k.startswith("broken/") and values[k]
        )
        self._bad_steps.append(next(stages, "student's gradient"))
        self.state.skipped_steps += 1

    def _stop_if_broken(self, last: bool) -> None:
        never_learned = last and self.state.skipped_steps == self.state.step
        if len(self._bad_steps) >= MAX_BAD_STEPS or never_learned:
            if self.state.skipped_steps < self.state.step:
                self._checkpoint()  # skipped steps left the weights as they were
            raise ToolkitError(
                f"The {self._bad_steps[-1]} gave non-finite values for {len(self._bad_steps)} "
                "steps in a row; try --mixed-precision bf16 or no, or a lower --learning-rate."
            )

    def _plan(self, steps_taken: int) -> Orders:
        settings, step = self.settings, self.state.step
        final_forwards = self.validator.final_forwards if self.validator else 0
        final_forwards *= self.accelerator.num_processes if settings.fsdp else 1
        reserved = final_forwards / (self.stepper.method.forwards_per_sample * settings.batch_size)
        every = settings.checkpoint_every
        return Orders(
            self.budget.total_steps(step, self._seconds_per_step, reserved),
            burst=max(1, min(2 * steps_taken, int(BURST_SECONDS / self._seconds_per_step))),
            checkpoint=step % every == 0 if every else time.monotonic() > self._next_checkpoint,
        )

    def _validation_due(self, previous: int, total_steps: int) -> bool:
        step, every = self.state.step, self.settings.validate_every
        if self.validator is None or step >= total_steps:
            return False
        if every:
            return step % every == 0
        rounds = self.validator.rounds
        return step * rounds // total_steps > previous * rounds // total_steps

    def _validate_start(self) -> None:
        """Keep and score the student that --init gave, since the run may end up worse than it."""
        state, checkpoints, validator = self.state, self.checkpoints, self.validator
        if state.step == START and self.accelerator.is_main_process:
            checkpoints.forget_start()  # that of an attempt which came to nothing
        if validator is None:
            return
        if state.step == START and self.settings.init:
            parts = self.stepper.tensors() if self._holds_weights else {}
            if self.accelerator.is_main_process:
                checkpoints.save(state, parts)
            self._log([{"step": START, **validator.run(final=False)[0]}])
            return
        count = broadcast(checkpoints.validations().get(START, {}).get(SAMPLES))
        if count not in (None, len(validator.prompts)):  # new limits have bought more samples
            self.stepper.restore(checkpoints, checkpoints.state(START))
            self._log([{"step": START, **validator.run(final=False)[0]}])
            self.stepper.restore(checkpoints, state)

    def _validate(self, final: bool) -> Comparison | None:
        if self.validator is None:
            return None
        step = self.state.step
        self.stepper.graphs.release()
        scores, comparison = self.validator.run(final)
        if self.accelerator.is_main_process:
            save_sheet(comparison, self.folder.path / "sheets" / f"step-{step:07d}.png")
        self._log([{"step": step, **scores}])
        if broadcast(standing(scores) < self._best) or final:
            self._best = min(standing(scores), self._best)
            self._checkpoint()
        return comparison

    def _checkpoint(self) -> None:
        started, state = time.monotonic(), self.state
        is_new = broadcast(state.step not in self.checkpoints.steps())
        parts = self.stepper.tensors() if is_new and self._holds_weights else {}
        if self.accelerator.is_main_process and is_new:
            state.loss_scaler = self.stepper.scaler.state_dict()
            self.checkpoints.save(state, parts)
            pause = (time.monotonic() - started) / CHECKPOINT_TIME_FRACTION
            self._next_checkpoint = time.monotonic() + max(MIN_CHECKPOINT_SECONDS, pause)
        if self.accelerator.is_main_process:
            self.checkpoints.prune(self.settings.keep_checkpoints)

    def _log(self, rows: list[dict[str, Any]]) -> None:
        if self.accelerator.is_main_process:
            self.folder.log(rows)
            for row in rows:
                values = {
                    k: v for k, v in row.items() if k != "step" and isinstance(v, int | float)
                }
                self.accelerator.log(values, step=row["step"])


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C instead of dying, so that the loop can save first."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
