"""A training run from start to end: checks, preparation, the loop, and the handover."""

import gc
import os
import pkgutil
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lcm_toolkit.console import gibibytes, say
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.cache import Cache, free_space
from lcm_toolkit.data.encoding import Encoder
from lcm_toolkit.data.examples import Dataset
from lcm_toolkit.data.sources import default_prompts, read_dataset
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.export.hub import push, reserve_repository
from lcm_toolkit.files import write_text
from lcm_toolkit.methods.base import Method
from lcm_toolkit.methods.defaults import resolve, size_of
from lcm_toolkit.methods.settings import MethodSettings, training_settings
from lcm_toolkit.models.families import Family, family_of
from lcm_toolkit.models.networks import build_networks, student_schedule
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.runtime.attention import set_attention
from lcm_toolkit.runtime.cpu_kernels import use_cpu_kernels
from lcm_toolkit.runtime.precision import DTYPES, device_memory, device_name, training_precision
from lcm_toolkit.runtime.team import Team
from lcm_toolkit.training import preparation
from lcm_toolkit.training.budget import Budget, seconds_per_sample
from lcm_toolkit.training.checkpoints import Checkpoints, State
from lcm_toolkit.training.footprint import Footprint
from lcm_toolkit.training.handover import finish_run
from lcm_toolkit.training.loop import Loop
from lcm_toolkit.training.run_folder import RunFolder, RunRecord, as_yaml
from lcm_toolkit.training.stepper import Stepper
from lcm_toolkit.training.validation import Allowance, Validator


def train(method: str, config: str | Path | None = None, **settings: Any) -> Path:
    """Distil a teacher, or resume doing so, and return the folder that holds the student.

    The keywords are the flags of `lcm-toolkit train METHOD`, with underscores.
    """
    return run_training(training_settings(method, config, **settings))


def run_training(requested: MethodSettings) -> Path:
    run = Run(requested)
    if requested.dry_run:
        print(run.describe())
    else:
        run.execute()
    return requested.output


class Run:
    """Constructing one reads configs only, and refuses whatever cannot work."""

    def __init__(self, requested: MethodSettings) -> None:
        self.folder = RunFolder(requested.output)
        self.checkpoints = Checkpoints(self.folder)
        self.given = sorted(requested.model_fields_set)
        earlier = None if requested.dry_run else self._earlier_run()
        self.family: Family = family_of(Teacher(requested))
        self.team = Team(requested.report_to, str(requested.output / "logs"))

        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # "no" is also its default
        precision = requested.mixed_precision or (
            launched if launched in ("fp16", "bf16") else None
        )
        precision = training_precision(precision, self.team.device)
        self.dtype = DTYPES[precision]
        same_method = earlier and earlier.method == requested.method
        settings = resolve(
            requested, self.family, earlier.defaults() if earlier and same_method else {}
        )
        self.settings = settings.model_copy(update={"mixed_precision": precision})
        self.method_class: type[Method] = pkgutil.resolve_name(settings.implementation)
        self.method_class.check(settings, student_schedule(self.family, settings.lora_rank > 0))
        _check_setup(self.settings, self.team)

        self.footprint = Footprint.of(settings, self.family, self.dtype, self.team.size)
        sharers = self.team.size if self.team.device.type == "cpu" else 1
        self.memory = device_memory(self.team.device) // sharers
        self.layout = self.footprint.layout(settings, self.memory, self.team.size)
        self.cache = Cache(settings.cache_dir)

    def describe(self) -> str:
        settings, footprint, layout = self.settings, self.footprint, self.layout
        checkpointing = "with" if layout.gradient_checkpointing else "without"
        return (
            f"{as_yaml(settings)}"
            f"# teacher: {self._teacher_summary()}\n"
            f"# estimated memory: {gibibytes(footprint.peak(layout))} of {gibibytes(self.memory)} "
            f"({gibibytes(footprint.weights)} weights and optimiser; {layout.device_batch_size} "
            f"samples per pass, {checkpointing} gradient checkpointing)\n"
            f"# estimated disk: {gibibytes(footprint.run_folder(settings))} in the output, and "
            f"{gibibytes(1000 * footprint.cache_per_sample)} of cache per 1,000 images"
        )

    def _teacher_summary(self) -> str:
        schedule = self.family.schedule
        zero_snr = ", zero terminal SNR" if schedule.config["rescale_betas_zero_snr"] else ""
        return f"{size_of(self.family)} {self.family.name}, {schedule.prediction_type}{zero_snr}"

    def execute(self) -> None:
        settings, source = self.settings, self.family.source
        self.footprint.check_fits(settings, self.memory)
        reads_text = self.family.reads_text
        data = settings.data or (default_prompts(source) if reads_text else None)
        dataset = read_dataset(data, reads_text, settings.seed)
        source.fingerprint(*self.family.image_components)  # a missing VAE must show now, not later
        if settings.push_to_hub and self.team.leads:
            repo_id = reserve_repository(settings.push_to_hub, settings.hub_public)
            self.settings = settings = settings.model_copy(update={"push_to_hub": repo_id})
        record = RunRecord(
            settings.method,
            settings.model_dump(mode="json"),
            self.given,
            teacher_digest=self.family.digest(),
            data_digest=dataset.digest(),
        )
        with self.folder.locked() if self.team.leads else nullcontext():
            if self._is_finished(record):
                say(f"{settings.output} already holds this run, finished.")
            else:
                comparison = self._train(dataset, record)
                _release_memory()
                if self.team.leads:
                    finish_run(settings, self.family, self.checkpoints, comparison)
                    record.finished = True
                    self.folder.save_record(record)
                say(f"The student is in {settings.output}.")
            if settings.push_to_hub and self.team.leads:
                say(f"Uploaded to {push(settings.output, settings.push_to_hub)}.")

    def _earlier_run(self) -> RunRecord | None:
        """A run that failed before its first checkpoint left nothing to protect."""
        record = self.folder.record()
        return record if record and (record.finished or self.checkpoints.steps()) else None

    def _is_finished(self, record: RunRecord) -> bool:
        self.team.gather(None)  # no process reads the folder before the leader holds its lock
        earlier = self._earlier_run()
        if earlier is None:
            return False
        earlier.check_continued_by(record)
        if earlier.finished and earlier.has_budget_of(record):
            return True
        if not self.checkpoints.steps():
            raise ToolkitError(
                f"The finished run in {self.folder.path} has no checkpoint to go on from; choose "
                "another --output."
            )
        return False

    def build_method(self) -> Method:
        settings, device = self.settings, self.team.device
        networks = build_networks(
            self.family,
            device,
            self.dtype,
            lora_rank=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            ema_decay=settings.ema_decay,
            learns_guidance=len(set(settings.guidance)) > 1,
            sharded=settings.fsdp,
            seed=settings.seed,
        )
        for denoiser in (networks.teacher, networks.student, networks.target):
            set_attention(denoiser.unet, settings.attention, device, self.dtype)
            if device.type == "cpu" and self.dtype == torch.float32 and not settings.fsdp:
                use_cpu_kernels(denoiser.unet)
        return self.method_class(settings, networks)

    def _train(self, dataset: Dataset, record: RunRecord) -> Comparison | None:
        settings, team, steps = self.settings, self.team, self.checkpoints.steps()
        state = self.checkpoints.state(steps[-1]) if steps else State()
        method = self.build_method()
        team.gather(None)  # every process has read the folder before the leader writes to it
        if team.leads:
            self.folder.save_record(record)
            self.folder.rewind_log(state.step)
            write_text(settings.output / "config.yaml", as_yaml(settings))
        say(
            f"{'Resuming at step ' + str(state.step) if steps else 'Starting'}: {settings.method} "
            f"of a {self._teacher_summary()} teacher, on {device_name(team.device)}, "
            f"{self.layout.device_batch_size} samples per pass."
        )
        budget = Budget(settings, state.seconds)
        batches, validator, total_steps = self._prepare(method, dataset, state, budget)
        _release_memory()  # the VAE and text encoders leave here

        stepper = Stepper(method, batches, self.layout, team)
        if steps:
            stepper.restore(self.checkpoints, state)
        plain = {k: v for k, v in record.settings.items() if isinstance(v, int | float)}
        team.accelerator.init_trackers("lcm_toolkit", plain)
        try:
            return Loop(stepper, validator, self.checkpoints, state, budget).run(total_steps)
        finally:
            for tracker in team.accelerator.trackers:
                tracker.finish()
            team.accelerator.free_memory()

    def _prepare(
        self, method: Method, dataset: Dataset, state: State, budget: Budget
    ) -> tuple[Batches, Validator | None, int]:
        settings, team, teacher = self.settings, self.team, method.networks.teacher
        bucket_step = self.family.bucket_step if settings.aspect_buckets else 0
        encoder = Encoder(teacher, self.cache, settings.resolution, bucket_step)
        teacher.unconditional = encoder.unconditional(settings.negative_prompt)
        total_steps = settings.max_steps or 0
        if settings.max_minutes:
            size = self.layout.device_batch_size
            blank = torch.zeros(
                size, *self.family.latent_shape(settings.resolution), device=team.device
            )
            pace = seconds_per_sample(teacher, blank, encoder.condition([""] * size))
            pace *= settings.batch_size / team.size
            total_steps = team.leader_says(budget.total_steps(state.step, pace))
        used = total_steps * settings.batch_size

        timed_and_resumed = settings.max_minutes and state.samples
        wanted = (
            state.samples
            if timed_and_resumed
            else preparation.samples_wanted(settings, dataset, used)
        )
        self._check_disk(0 if state.step else wanted)
        deadline = budget.seconds * preparation.TIME_SHARE
        encoded = preparation.prepare(
            settings,
            dataset,
            encoder,
            team,
            wanted,
            lambda: not state.step and budget.spent > deadline,
        )
        state.samples = len(encoded.samples)
        if encoded.skipped and team.leads:
            lines = (f"{name}: {reason}\n" for name, reason in sorted(encoded.skipped.items()))
            write_text(settings.output / "skipped.txt", "".join(lines))

        allowance = Allowance(settings, used // team.size, state.validation_samples)
        state.validation_samples = allowance.count
        affordable = allowance.rounds > 0 or size_of(self.family) == "small"
        validates = affordable if settings.validate_every is None else settings.validate_every > 0
        if settings.validate_every is None and not affordable:
            say("This run is too short to repay validation; --validate-every forces it.")
        validator = (
            Validator(settings, method.networks, dataset, encoder, allowance) if validates else None
        )
        return (
            Batches(encoded.epoch(), self.cache, settings.seed, settings.batch_size, team.device),
            validator,
            total_steps,
        )

    def _check_disk(self, samples: int) -> None:
        kept = len(self.checkpoints.steps()) * self.footprint.checkpoint
        needs = {
            "--cache-dir": (self.cache.folder, samples * self.footprint.cache_per_sample),
            "--output": (self.folder.path, self.footprint.run_folder(self.settings) - kept),
        }
        for name, (path, size) in needs.items():
            if size > free_space(path):
                raise ToolkitError(
                    f"This run needs {gibibytes(size)} in {path}, which has "
                    f"{gibibytes(free_space(path))} free; make room or choose another {name}."
                )


def _check_setup(settings: MethodSettings, team: Team) -> None:
    eight_bit = settings.optimizer == "adamw-8bit"
    if settings.batch_size < team.size:
        raise ToolkitError(f"--batch-size must be at least the {team.size} processes.")
    if eight_bit and not find_spec("bitsandbytes"):
        raise ToolkitError("8-bit Adam needs bitsandbytes; install the 8bit extra.")
    if settings.fsdp and (team.size == 1 or settings.lora_rank):
        raise ToolkitError("--fsdp shards a full student over several processes; leave it out.")
    if settings.fsdp and (eight_bit or settings.mixed_precision == "fp16"):
        raise ToolkitError("--fsdp works with plain AdamW, in bf16 or fp32.")


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
