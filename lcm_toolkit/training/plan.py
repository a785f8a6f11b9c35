"""All that can be settled about a run from configs alone, including whether it can work."""

import os
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch

from lcm_toolkit.console import gibibytes
from lcm_toolkit.data.cache import Cache, free_space
from lcm_toolkit.data.classes import labelled
from lcm_toolkit.data.encoding import Encoder
from lcm_toolkit.data.examples import Dataset, Example, clean_caption
from lcm_toolkit.data.sources import built_in_prompts, read_dataset
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import family_of
from lcm_toolkit.inference.manifest import file_manifest, folder_manifest
from lcm_toolkit.methods import METHODS
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.networks import Networks, build_networks
from lcm_toolkit.runtime.distributed import start_accelerator
from lcm_toolkit.runtime.precision import DTYPES, device_memory, forbid_spilling, training_precision
from lcm_toolkit.runtime.size import size_of
from lcm_toolkit.settings import TrainSettings
from lcm_toolkit.training.memory import MemoryEstimate


def _kept_guidance(start: EarlierStudent, usual: list[float]) -> list[float]:
    """The student's own, if it says. That is its whole range where a range is usual."""
    sampling = (
        folder_manifest(start.pipeline.folder)
        if start.pipeline
        else file_manifest(start.lora.path, start.lora.file.header)
    ).get("sampling", {})
    if "guidance_range" not in sampling:
        return usual
    return sorted({*sampling["guidance_range"]}) if len(usual) > 1 else [sampling["guidance_scale"]]


class Plan:
    """`inherited` are the defaults that a resumed run started with."""

    def __init__(self, requested: TrainSettings, inherited: dict[str, Any] | None = None) -> None:
        self._requested, method_class = requested, METHODS[requested.method]
        values = (inherited or {}) | requested.model_dump(exclude_unset=True)
        if values.get("model") and values.get("labels", True) and not values.get("classes"):
            values["classes"] = self._labelled[1] or None
        requested = requested.parse(values)
        self.family = family = family_of(method_class.source(requested))
        self.accelerator = start_accelerator(requested.report_to, str(requested.output / "logs"))
        self.device, self.processes = self.accelerator.device, self.accelerator.num_processes

        launched = os.environ.get("ACCELERATE_MIXED_PRECISION")  # "no" is also its default
        asked = requested.mixed_precision or (launched if launched in ("fp16", "bf16") else None)
        small, fine = size_of(family.skeleton) == "small", method_class.takes_small_differences
        if family.reads_text and family.gpu_dtype == torch.bfloat16:  # fp16 would overflow
            fine &= self.device.type == "cpu" and not requested.device_memory
        if card := requested.device_memory:  # some recent GPU, which need not be here
            precision = asked or ("fp16" if fine else "bf16")
        else:
            precision = training_precision(asked, self.device, small, fine)
        # A resumed run has its student in a checkpoint, and no need for the one it started from.
        self.start = (
            EarlierStudent(requested.init, family) if requested.init and not inherited else None
        )
        requested = requested.model_copy(update={"mixed_precision": precision})
        settings = method_class.resolve(requested, family, self.start)
        if self.start and "guidance" not in requested.model_fields_set:
            guidance = _kept_guidance(self.start, settings.guidance)
            settings = settings.model_copy(update={"guidance": guidance})
        self.settings = settings
        self.method, self.dtype = method_class(settings, family), DTYPES[precision]
        family.source.variants.half = precision != "no" and settings.lora_rank > 0

        device = None if card else self.device
        self.estimate = MemoryEstimate.of(self.method, device, self.dtype, self.processes)
        forbid_spilling(self.device)
        sharing = self.processes if self.device.type == "cpu" else 1
        self.memory = int(card * 2**30) if card else device_memory(self.device) // sharing
        may_quantise = self.method.can_quantise and settings.quantize is None
        if may_quantise and self.estimate.misfit(settings, self.memory):
            self.settings = settings = settings.model_copy(update={"quantize": "int8"})
            self.method = method_class(settings, family)
            self.estimate = MemoryEstimate.of(self.method, device, self.dtype, self.processes)
        self._check_processes()
        self.layout = self.estimate.layout(self.method, self.memory, self.processes)
        self.cache = Cache(settings.cache_dir)

    @cached_property
    def _images(self) -> Dataset:
        return read_dataset(self._requested.data, False, self._requested.seed)

    @cached_property
    def _labelled(self) -> tuple[Dataset, list[str]]:
        return labelled(self._images, str(self._requested.data))

    def dataset(self, recorded_digest: str | None = None) -> Dataset:
        """A teacher generates its own images where none are given."""
        family, data = self.family, self.settings.data
        if family.reads_text:
            dataset = (
                read_dataset(data, True, self.settings.seed)
                if data
                else built_in_prompts(family.source, recorded_digest)
            )
            dataset.prefix = clean_caption(self.settings.prompt_prefix, "--prompt-prefix")
            return dataset
        if self.settings.prompt_prefix:
            raise ToolkitError("This model reads no text; leave out --prompt-prefix.")
        if not family.classes:
            return self._images
        if not data:
            return Dataset([Example(name, None, name) for name in family.classes])
        dataset, found = self._labelled
        if not found:
            raise ToolkitError(f"This model has classes, but {data} has no folder for each.")
        family.prompt_encoder(self.device, self.dtype)(found, False)  # refuses unknown classes
        return dataset

    def _check_processes(self) -> None:
        settings, processes, group = self.settings, self.processes, self.method.group_size
        eight_bit = settings.optimizer == "adamw-8bit"
        if settings.batch_size < processes:
            raise ToolkitError(f"--batch-size must be at least the {processes} processes.")
        if settings.batch_size % group or settings.batch_size < group * processes:
            raise ToolkitError(
                f"--batch-size must be a multiple of the group size {group}, with a group or more "
                "for each process; change it, or the group size's own flag."
            )
        if (settings.device_batch_size or group) < self.method.smallest_micro_batch:
            raise ToolkitError(f"--device-batch-size must be at least the group size {group}.")
        if eight_bit and not find_spec("bitsandbytes"):
            raise ToolkitError("8-bit Adam needs bitsandbytes; install the 8bit extra.")
        if self.method.spec.quantize and not (settings.dry_run or find_spec("torchao")):
            raise ToolkitError("This run holds its teacher in 8 bits; install the quantize extra.")
        if settings.fsdp and (processes == 1 or settings.lora_rank):
            raise ToolkitError("--fsdp shards a full student over several processes; leave it out.")
        if settings.fsdp and (eight_bit or settings.mixed_precision == "fp16"):
            raise ToolkitError("--fsdp works with plain AdamW, in bf16 or fp32.")

    def check_disk(self, samples_to_cache: int, checkpoints_present: int) -> None:
        estimate, settings = self.estimate, self.settings
        output = estimate.run_folder(settings) - checkpoints_present * estimate.checkpoint
        needs = {
            "--cache-dir": (self.cache.folder, samples_to_cache * estimate.cache_per_sample),
            "--output": (settings.output, output),
        }
        for name, (path, size) in needs.items():
            if size > free_space(path):
                raise ToolkitError(
                    f"This run needs {gibibytes(size)} in {path}, which has "
                    f"{gibibytes(free_space(path))} free; make room or choose another {name}."
                )

    def summary(self) -> tuple[str, str]:
        """What the run starts from, and a description of it."""
        family = self.family
        kind, name = (
            ("teacher", family.name) if self.settings.teacher else ("model", family.source.name)
        )
        return kind, f"{name}, {size_of(family.skeleton)}, {family.summary()}"

    def build_networks(self) -> Networks:
        """The first step that needs weights."""
        return build_networks(self.family, self.method.spec, self.device, self.dtype, self.start)

    def prepare(self, networks: Networks) -> Encoder:
        """Give the method its networks, and return their encoder."""
        method, settings = self.method, self.settings
        bucket_step = self.family.bucket_step if settings.aspect_buckets else 0
        encoder = Encoder(
            networks.teacher, self.cache, settings.resolution, bucket_step, method.extra_text_model
        )
        method.prepare(networks, encoder.negative)
        return encoder
