"""A training run from start to end: preparation, the loop, and the handover."""

import gc
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from lcm_toolkit.console import say
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.encoding import Encoder
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.export.hub import push, reserve_repository
from lcm_toolkit.files import write_text
from lcm_toolkit.methods.base import Method
from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.methods.defaults import size_of
from lcm_toolkit.methods.settings import training_settings
from lcm_toolkit.models.networks import Networks
from lcm_toolkit.runtime.precision import device_name
from lcm_toolkit.training import preparation
from lcm_toolkit.training.budget import Budget, passes_per_sample, seconds_per_pass
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.handover import finish_run
from lcm_toolkit.training.loop import Loop
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.run_folder import RunFolder, RunRecord, as_yaml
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
        self.plan = plan = Plan(requested, self._earlier_run())
        self.family, self.team = plan.family, plan.team
        plan.footprint.check_fits(self.settings, plan.memory)

        self.dataset = plan.dataset()
        # A missing VAE must show now, not later.
        self.family.source.fingerprint(*self.family.image_components)
        name, public = self.settings.push_to_hub, self.settings.hub_public
        self.repo_id = reserve_repository(name, public) if name and self.team.leads else None
        self.record = RunRecord(
            self.settings.method,
            self.settings.model_dump(mode="json"),
            given=sorted(requested.model_fields_set),
            teacher_digest=self.family.digest(),
            data_digest=self.dataset.digest(),
        )

    @property
    def settings(self) -> MethodSettings:
        return self.plan.settings

    def execute(self) -> None:
        output, leads = self.settings.output, self.team.leads
        with self.folder.locked() if leads else nullcontext():
            if self._is_finished():
                say(f"{output} already holds this run, finished.")
            else:
                comparison = self._train()
                _release_memory()
                if leads:
                    finish_run(self.settings, self.family, self.checkpoints, comparison)
                    self.record.finished = True
                    self.folder.save_record(self.record)
                say(f"The student is in {output}.")
            if self.repo_id:
                say(f"Uploaded to {push(output, self.repo_id)}.")

    def _earlier_run(self) -> RunRecord | None:
        """A run that failed before its first checkpoint left nothing to protect."""
        record = self.folder.record()
        return record if record and (record.finished or self.checkpoints.steps()) else None

    def _is_finished(self) -> bool:
        self.team.gather(None)  # no process reads the folder before the leader holds its lock
        earlier = self._earlier_run()
        if earlier is None:
            return False
        earlier.check_continued_by(self.record)
        if earlier.finished and earlier.has_budget_of(self.record):
            return True
        if not self.checkpoints.steps():
            raise ToolkitError(
                f"The finished run in {self.folder.path} has no checkpoint to go on from; choose "
                "another --output."
            )
        return False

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
        batches = self._batches(encoder, state, budget, total_steps)
        validator = self._validator(method.networks, encoder, batches, state, total_steps)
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
            write_text(self.settings.output / "config.yaml", as_yaml(self.settings))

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
        settings, team, is_fresh = self.settings, self.team, state.step == 0
        wanted = preparation.samples_wanted(
            settings, self.dataset, total_steps * settings.batch_size * settings.batches_per_step
        )
        if settings.max_minutes and not is_fresh:
            wanted = state.samples  # what the first sitting had time for
        self.plan.check_disk(wanted if is_fresh else 0, len(self.checkpoints.steps()))

        def out_of_time() -> bool:
            return is_fresh and budget.spent > budget.seconds * preparation.TIME_SHARE

        encoded = preparation.prepare(settings, self.dataset, encoder, team, wanted, out_of_time)
        state.samples = len(encoded.samples)
        if encoded.skipped and team.leads:
            lines = (f"{name}: {reason}\n" for name, reason in sorted(encoded.skipped.items()))
            write_text(settings.output / "skipped.txt", "".join(lines))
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
        self, networks: Networks, encoder: Encoder, batches: Batches, state: State, total_steps: int
    ) -> Validator | None:
        settings = self.settings
        allowance = Allowance(settings, self._passes_each(total_steps), state.validation_samples)
        state.validation_samples = allowance.count
        if settings.validate_every == 0:
            return None
        is_needed = settings.validate_every or settings.can_collapse
        if not (is_needed or allowance.rounds or size_of(self.family) == "small"):
            say("This run is too short to repay validation; --validate-every forces it.")
            return None
        return Validator(settings, networks, self.dataset, encoder, batches, allowance)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
