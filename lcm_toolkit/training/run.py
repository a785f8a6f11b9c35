"""A training run from start to end: preparation, the loop, and the export."""

import gc
import hashlib
import itertools
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from lcm_toolkit.console import say
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.encoding import Encoder
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.files import write_text
from lcm_toolkit.methods import training_settings
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.runtime.distributed import all_gather, broadcast
from lcm_toolkit.runtime.precision import device_name
from lcm_toolkit.runtime.size import size_of
from lcm_toolkit.settings import TrainSettings
from lcm_toolkit.training import preparation
from lcm_toolkit.training.budget import Budget, seconds_per_forward
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.export import finish_run, push_run, restore_student, upload_for
from lcm_toolkit.training.forecast import forecast
from lcm_toolkit.training.loop import Loop
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.record import LOCATIONS, RunRecord, model_inputs
from lcm_toolkit.training.run_folder import RunFolder, as_yaml
from lcm_toolkit.training.stepper import Stepper
from lcm_toolkit.training.validation import Allowance, Validator


def train(method: str, config: str | Path | None = None, **settings: Any) -> Path:
    """Distil a teacher, or resume doing so, and return the folder that holds the student.

    The keywords are the flags of `lcm-toolkit train METHOD`, with underscores.
    """
    return run_training(training_settings(method, config, **settings))


def run_training(requested: TrainSettings) -> Path:
    if requested.dry_run:
        print(forecast(Plan(requested)))
    elif requested.device_memory:
        raise ToolkitError("--device-memory is only for --dry-run.")
    else:
        Run(requested).execute()
    return requested.output


class Run:
    def __init__(self, requested: TrainSettings) -> None:
        self.folder = RunFolder(requested.output)
        self.checkpoints = Checkpoints(self.folder)
        earlier = self._earlier_run()
        steps, command = self.checkpoints.steps(), requested
        if earlier:
            command = earlier.restate(
                requested, self.checkpoints.state(steps[-1]).samples if steps else 0
            )
        is_continued = earlier and earlier.method == requested.method
        plan = Plan(command, earlier.defaults() if earlier and is_continued else None)
        plan.family.source.variants.chosen |= earlier.variants if earlier else {}
        if misfit := plan.estimate.misfit(plan.settings, plan.memory):
            raise ToolkitError(misfit)
        self.dataset = plan.dataset(earlier.inputs["data"][0] if earlier else None)
        self.plan = plan = plan if earlier else _fitted_to_time(plan, command)
        self.settings, self.method, self.family = plan.settings, plan.method, plan.family
        self.accelerator = plan.accelerator

        inputs = model_inputs(self.settings, self.family) | self.method.inputs()
        inputs["data"] = [self.dataset.digest()]
        # A resumed run has no need for the student that it started from, so that may be gone.
        if (init := requested.init) and (plan.start or Path(init).exists()):
            inputs["init"] = [(plan.start or EarlierStudent(init, self.family)).digest()]
        self.record = RunRecord(
            self.settings.method,
            self.settings.model_dump(mode="json"),
            sorted(requested.model_fields_set),
            inputs,
            self.family.source.marks(),
            self.family.source.variants.chosen,
        )
        if self.settings.push_to_hub and self.accelerator.is_main_process and not earlier:
            upload_for(self.settings, self.record)

    def execute(self) -> None:
        settings, is_main = self.settings, self.accelerator.is_main_process
        with self.folder.locked() if is_main else nullcontext():
            if self._take_over():
                say(f"{settings.output} already holds this run, finished.")
                if is_main:
                    restore_student(self.method, self.checkpoints, self.record)
            else:
                comparison = self._train()
                _release_memory()
                if is_main:
                    finish_run(self.method, self.checkpoints, self.record, comparison)
                say(f"The student is in {settings.output}.")
            if settings.push_to_hub and is_main:
                push_run(settings, self.folder, self.record)

    def _earlier_run(self) -> RunRecord | None:
        """A run that failed before its first checkpoint left nothing to protect."""
        record = self.folder.record()
        has_work = record and (
            record.finished or self.checkpoints.steps() or self.folder.holds_student()
        )
        return record if has_work else None

    def _take_over(self) -> bool:
        """Go on from what the folder holds, if it is this run's. Say whether that is finished."""
        all_gather(None)  # no process reads the folder before the main process holds its lock
        record, stored, earlier = self.record, self.folder.record(), self._earlier_run()
        if stored:
            record.written, record.cards = stored.written, stored.cards
            record.uploaded = sorted({*stored.uploaded, *record.uploaded})
        if earlier is None:
            return False
        if earlier.examples:
            examples = preparation.in_order(self.dataset, earlier.settings["seed"])
            self._note_data([x.digest() for x in itertools.islice(examples, earlier.examples)])
        earlier.check_continued_by(record)
        record.inputs, record.given = earlier.inputs | record.inputs, earlier.given
        if earlier.has_budget_of(record):
            record.samples, record.finished = earlier.samples, earlier.finished
        if not (record.finished or self.checkpoints.steps()):
            raise ToolkitError(
                f"The student in {self.folder.path} has no checkpoint to go on from; choose "
                "another --output, and start from it with --init."
            )
        all_gather(None)  # every process has read the folder before the main process writes to it
        if record.finished:
            moved = {k: record.settings[k] for k in (*LOCATIONS, "output") if k in record.settings}
            record.settings = earlier.settings | moved
            if record.settings != earlier.settings and self.accelerator.is_main_process:
                self.folder.save_record(record)
        elif self.settings.push_to_hub and self.accelerator.is_main_process:
            upload_for(self.settings, record)
        return record.finished

    def _note_data(self, digests: list[bytes]) -> None:
        self.record.examples = len(digests)
        self.record.inputs["data"][1:] = [hashlib.sha256(b"".join(digests)).hexdigest()]

    def _train(self) -> Comparison | None:
        settings, accelerator, plan = self.settings, self.accelerator, self.plan
        steps = self.checkpoints.steps()
        state = self.checkpoints.state(steps[-1]) if steps else State()
        networks = plan.build_networks()
        self._start_folder(state)
        opening = f"Resuming at step {state.step}" if steps else "Starting"
        say(f"{opening} on {device_name(accelerator.device)}. The {' is '.join(plan.summary())}.")

        budget = Budget(settings, state.seconds)
        encoder, total_steps = plan.prepare(networks), settings.max_steps
        if settings.max_minutes:
            total_steps = broadcast(
                budget.total_steps(state.step, _seconds_per_step(plan, encoder))
            )
        has_new_limits = not self.record.samples
        batches = self._batches(encoder, state, budget, total_steps)
        forwards = total_steps * _forwards_per_step(plan)
        allowance = Allowance(self.method, forwards, state.validation_samples, has_new_limits)
        state.validation_samples = allowance.count
        validator = self._validator(encoder, batches, allowance)
        del encoder  # the VAE and text encoders leave with it
        _release_memory()

        stepper = Stepper(self.method, batches, plan.layout, accelerator)
        if steps:
            stepper.restore(self.checkpoints, state)
        numbers = {k: v for k, v in self.record.settings.items() if isinstance(v, int | float)}
        accelerator.init_trackers("lcm_toolkit", numbers)
        try:
            return Loop(stepper, validator, self.checkpoints, state, budget).run(total_steps)
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()
            accelerator.free_memory()

    def _start_folder(self, state: State) -> None:
        all_gather(None)  # every process has read the folder before the main process writes to it
        if self.accelerator.is_main_process:
            self.folder.save_record(self.record)
            self.folder.rewind_log(state.step)
            with self.folder.publishing(self.record) as folder:
                write_text(folder / "config.yaml", as_yaml(self.settings))

    def _batches(self, encoder: Encoder, state: State, budget: Budget, total_steps: int) -> Batches:
        settings, accelerator, record = self.settings, self.accelerator, self.record
        wanted = preparation.samples_wanted(
            settings, self.dataset, total_steps * settings.batch_size * self.method.batches_per_step
        )
        # What a time limit bought at first stands. New limits get data for their size.
        is_bought = settings.max_minutes and record.samples
        wanted = record.samples if is_bought else max(wanted, state.samples)
        at_least = max(1, record.samples, state.samples)
        self.plan.check_disk(wanted - state.samples, len(self.checkpoints.steps()))
        deadline = state.seconds + (budget.seconds - state.seconds) * preparation.TIME_FRACTION
        encoded = preparation.prepare(
            settings, self.dataset, encoder, wanted, at_least, lambda: budget.spent > deadline
        )
        state.samples = record.samples = len(encoded.samples)
        if accelerator.is_main_process:
            if len(encoded.digests) > record.examples:
                self._note_data(encoded.digests)
            with self.folder.publishing(record, stale=["skipped.txt"]) as folder:
                if skipped := sorted(encoded.skipped.items()):
                    write_text(
                        folder / "skipped.txt", "".join(f"{x}: {why}\n" for x, why in skipped)
                    )
        class_run = self.method.group_size if self.method.groups_by_class else 0
        return Batches(encoded.epoch(), encoder, settings.seed, settings.batch_size, class_run)

    def _validator(
        self, encoder: Encoder, batches: Batches, allowance: Allowance
    ) -> Validator | None:
        settings = self.settings
        if settings.validate_every == 0:
            return None
        is_needed = settings.validate_every or settings.init or self.method.can_collapse
        if not (is_needed or allowance.rounds or size_of(self.family.skeleton) == "small"):
            say("This run is too short to repay validation; --validate-every forces it.")
            return None
        return Validator(self.method, self.dataset, encoder, batches, allowance)


def _forwards_per_step(plan: Plan) -> float:
    """One process's work, in forward passes of one sample."""
    return plan.settings.batch_size / plan.processes * plan.method.forwards_per_sample


def _seconds_per_step(plan: Plan, encoder: Encoder) -> float:
    return seconds_per_forward(encoder, plan.layout.device_batch_size) * _forwards_per_step(plan)


def _fitted_to_time(plan: Plan, command: TrainSettings) -> Plan:
    """A new run's plan, at the batch size that its method wants if time is its only limit."""
    settings, usual = plan.settings, plan.settings.batch_size
    if settings.max_steps or "batch_size" in command.model_fields_set:
        return plan

    def affordable_samples() -> float:
        trial = Plan(command)
        seconds = _seconds_per_step(trial, trial.prepare(trial.build_networks()))
        return broadcast(60 * settings.max_minutes / seconds * usual * plan.method.batches_per_step)

    if (size := plan.method.batch_size_for(affordable_samples, plan.processes)) == usual:
        return plan
    say(f"So short a run learns more from batches of {size} than of {usual}.")
    return Plan(command.model_copy(update={"batch_size": size}))


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
