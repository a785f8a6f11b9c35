"""A training run from start to end: preparation, the loop, and the handover."""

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
from lcm_toolkit.methods.base import Method
from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.methods.defaults import size_of
from lcm_toolkit.methods.settings import training_settings
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.networks import Networks
from lcm_toolkit.runtime.precision import device_name
from lcm_toolkit.training import preparation
from lcm_toolkit.training.budget import Budget, passes_per_sample, seconds_per_pass
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.handover import finish_run, push_run, restore_student, upload_for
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


def run_training(requested: MethodSettings) -> Path:
    if requested.dry_run:
        print(Plan(requested).describe())
    else:
        Run(requested).execute()
    return requested.output


class Run:
    def __init__(self, requested: MethodSettings) -> None:
        self.folder = RunFolder(requested.output)
        self.checkpoints = Checkpoints(self.folder)
        earlier = self._earlier_run()
        steps, command = self.checkpoints.steps(), requested
        if earlier:
            command = earlier.restate(
                requested, self.checkpoints.state(steps[-1]).samples if steps else 0
            )
        self.plan = plan = Plan(command, earlier)
        self.family, self.team = plan.family, plan.team
        plan.footprint.check_fits(self.settings, plan.memory)

        self.dataset = plan.dataset()
        inputs = model_inputs(self.settings, self.family) | plan.method_class.inputs(self.settings)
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
        if self.settings.push_to_hub and self.team.leads and not earlier:
            upload_for(self.settings, self.record)

    @property
    def settings(self) -> MethodSettings:
        return self.plan.settings

    def execute(self) -> None:
        settings, leads = self.settings, self.team.leads
        with self.folder.locked() if leads else nullcontext():
            if self._take_over():
                say(f"{settings.output} already holds this run, finished.")
                if leads:
                    restore_student(settings, self.family, self.checkpoints, self.record)
            else:
                comparison = self._train()
                _release_memory()
                if leads:
                    finish_run(
                        self.settings, self.family, self.checkpoints, self.record, comparison
                    )
                say(f"The student is in {settings.output}.")
            if settings.push_to_hub and leads:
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
        self.team.gather(None)  # no process reads the folder before the leader holds its lock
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
        self.team.gather(None)  # every process has read the folder before the leader writes to it
        if record.finished:
            moved = {k: record.settings[k] for k in (*LOCATIONS, "output") if k in record.settings}
            record.settings = earlier.settings | moved
            if record.settings != earlier.settings and self.team.leads:
                self.folder.save_record(record)
        elif self.settings.push_to_hub and self.team.leads:
            upload_for(self.settings, record)
        return record.finished

    def _note_data(self, digests: list[bytes]) -> None:
        self.record.examples = len(digests)
        self.record.inputs["data"][1:] = [hashlib.sha256(b"".join(digests)).hexdigest()]

    def _train(self) -> Comparison | None:
        settings, team, plan, steps = self.settings, self.team, self.plan, self.checkpoints.steps()
        state = self.checkpoints.state(steps[-1]) if steps else State()
        method = plan.build_method()
        self._start_folder(state)
        opening = f"Resuming at step {state.step}" if steps else "Starting"
        say(f"{opening} on {device_name(team.device)}. The {' is '.join(plan.summary())}.")

        budget = Budget(settings, state.seconds)
        bucket_step = self.family.bucket_step if settings.aspect_buckets else 0
        encoder = Encoder(
            method.networks.teacher,
            plan.cache,
            settings.resolution,
            bucket_step,
            settings.extra_text_model,
        )
        method.prepare(encoder.unconditional)
        total_steps = self._expected_steps(encoder, state, budget)
        if not (settings.max_steps or steps):
            total_steps = self._fit_batch(method, state, total_steps)
        has_new_limits = not self.record.samples
        batches = self._batches(encoder, state, budget, total_steps)
        passes = self._passes_each(total_steps)
        allowance = Allowance(self.settings, passes, state.validation_samples, has_new_limits)
        state.validation_samples = allowance.count
        validator = self._validator(method.networks, encoder, batches, allowance)
        del encoder  # the VAE and text encoders leave with it
        _release_memory()

        stepper = Stepper(method, batches, plan.layout, team)
        if steps:
            stepper.restore(self.checkpoints, state)
        numbers = {k: v for k, v in self.record.settings.items() if isinstance(v, int | float)}
        team.accelerator.init_trackers("lcm_toolkit", numbers)
        try:
            return Loop(stepper, validator, self.checkpoints, state, budget).run(total_steps)
        finally:
            for tracker in team.accelerator.trackers:
                tracker.finish()
            team.accelerator.free_memory()

    def _start_folder(self, state: State) -> None:
        self.team.gather(None)  # every process has read the folder before the leader writes to it
        if self.team.leads:
            self.folder.save_record(self.record)
            self.folder.rewind_log(state.step)
            with self.folder.publishing(self.record) as folder:
                write_text(folder / "config.yaml", as_yaml(self.settings))

    def _fit_batch(self, method: Method, state: State, total_steps: int) -> int:
        """Return the steps that the time then buys. A resumed run finds the size in its record."""
        usual = self.settings.batch_size
        self.plan.shrink_batch(total_steps)
        if (size := self.settings.batch_size) == usual:
            return total_steps
        method.settings = self.settings
        self.record.settings["batch_size"] = size
        self._start_folder(state)
        say(f"So short a run learns more from batches of {size} than of {usual}.")
        return total_steps * usual // size

    def _passes_each(self, steps: int) -> float:
        """One process's work, in U-Net passes over one sample."""
        samples = steps * self.settings.batch_size / self.team.size
        return samples * passes_per_sample(self.settings, self.family)

    def _expected_steps(self, encoder: Encoder, state: State, budget: Budget) -> int:
        settings, size = self.settings, self.plan.layout.device_batch_size
        if settings.max_steps and not settings.max_minutes:
            return settings.max_steps
        blank = torch.zeros(
            size, *self.family.latent_shape(settings.resolution), device=encoder.device
        )
        pace = seconds_per_pass(encoder.teacher, blank, encoder.condition([""] * size))
        seconds_per_step = pace * self._passes_each(1)
        return self.team.leader_says(budget.total_steps(state.step, seconds_per_step))

    def _batches(self, encoder: Encoder, state: State, budget: Budget, total_steps: int) -> Batches:
        settings, team, record = self.settings, self.team, self.record
        wanted = preparation.samples_wanted(
            settings, self.dataset, total_steps * settings.batch_size * settings.batches_per_step
        )
        # What a time limit bought at its first sitting stands. New limits get data for their size.
        is_bought = settings.max_minutes and record.samples
        wanted = record.samples if is_bought else max(wanted, state.samples)
        at_least = max(1, record.samples, state.samples)
        self.plan.check_disk(wanted - state.samples, len(self.checkpoints.steps()))
        deadline = state.seconds + (budget.seconds - state.seconds) * preparation.TIME_SHARE
        encoded = preparation.prepare(
            settings, self.dataset, encoder, team, wanted, at_least, lambda: budget.spent > deadline
        )
        state.samples = record.samples = len(encoded.samples)
        if team.leads:
            if len(encoded.digests) > record.examples:
                self._note_data(encoded.digests)
            with self.folder.publishing(record, stale=["skipped.txt"]) as folder:
                if skipped := sorted(encoded.skipped.items()):
                    write_text(
                        folder / "skipped.txt", "".join(f"{x}: {why}\n" for x, why in skipped)
                    )
        class_run = settings.samples_per_group if settings.groups_by_class else 0
        return Batches(
            encoded.epoch(),
            encoder.cache,
            settings.seed,
            settings.batch_size,
            team.device,
            class_run,
        )

    def _validator(
        self, networks: Networks, encoder: Encoder, batches: Batches, allowance: Allowance
    ) -> Validator | None:
        settings = self.settings
        if settings.validate_every == 0:
            return None
        is_needed = settings.validate_every or settings.can_collapse
        if not (is_needed or allowance.rounds or size_of(self.family) == "small"):
            say("This run is too short to repay validation; --validate-every forces it.")
            return None
        return Validator(settings, networks, self.dataset, encoder, batches, allowance, self.team)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
