"""All that can be settled about a run from configs alone, including whether it can work."""

import os
import pkgutil
from functools import cached_property
from importlib.util import find_spec

from lcm_toolkit.console import gibibytes, plural
from lcm_toolkit.data.cache import Cache, free_space
from lcm_toolkit.data.classes import labelled
from lcm_toolkit.data.examples import Dataset, Example
from lcm_toolkit.data.sources import default_prompts, read_dataset
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method
from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.methods.defaults import resolve, size_of
from lcm_toolkit.methods.flow_settings import FlowMapSettings
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.families import family_of
from lcm_toolkit.models.networks import build_networks
from lcm_toolkit.models.presets import source_of
from lcm_toolkit.runtime.precision import DTYPES, device_memory, forbid_spilling, training_precision
from lcm_toolkit.runtime.team import Team
from lcm_toolkit.runtime.twins import can_fuse
from lcm_toolkit.training.footprint import Footprint
from lcm_toolkit.training.record import RunRecord
from lcm_toolkit.training.run_folder import as_yaml


class Plan:
    def __init__(self, requested: MethodSettings, earlier: RunRecord | None = None) -> None:
        self._requested = requested
        kept = earlier.defaults() if earlier and earlier.method == requested.method else {}
        if "latent_shift" in kept.keys() - requested.model_fields_set:
            requested = requested.model_copy(update={"latent_shift": kept["latent_shift"]})
        if isinstance(requested, FlowMapSettings) and requested.model and requested.labels:
            requested = requested.model_copy(
                update={"classes": requested.classes or self._labelled[1] or None}
            )
        self.family = family = family_of(source_of(requested))
        self.team = team = Team(requested.report_to, str(requested.output / "logs"))

        launched = os.environ.get("ACCELERATE_MIXED_PRECISION")  # "no" is also its default
        asked = requested.mixed_precision or (launched if launched in ("fp16", "bf16") else None)
        small, fine = size_of(family) == "small", requested.takes_small_differences
        precision = training_precision(asked, team.device, small, fine)
        # A resumed run has its student in a checkpoint, and no need for the one it started from.
        self.start = (
            EarlierStudent(requested.init, family) if requested.init and not earlier else None
        )
        settings = resolve(requested, family, kept, self.start).model_copy(
            update={"mixed_precision": precision}
        )
        self.settings, self.dtype = settings, DTYPES[precision]
        family.source.variants.half = precision != "no" and settings.lora_rank > 0
        family.source.variants.chosen |= earlier.variants if earlier else {}

        self.method_class: type[Method] = pkgutil.resolve_name(settings.implementation)
        self.method_class.check(settings, family)
        self._check_processes()
        extras = self.method_class.extras(settings, family, self.dtype)
        widens = team.device.type == "cuda" and precision != "no" and not can_fuse(team.device)
        self.footprint = Footprint.of(settings, family, self.dtype, team.size, extras, widens)
        forbid_spilling(team.device)
        self.memory = device_memory(team.device) // (team.size if team.device.type == "cpu" else 1)
        self.layout = self.footprint.layout(settings, self.memory, team.size)
        self.cache = Cache(settings.cache_dir)

    @cached_property
    def _images(self) -> Dataset:
        return read_dataset(self._requested.data, False, self._requested.seed)

    @cached_property
    def _labelled(self) -> tuple[Dataset, list[str]]:
        return labelled(self._images, str(self._requested.data))

    def dataset(self) -> Dataset:
        """A teacher draws its own images where none are given."""
        family, data = self.family, self.settings.data
        if family.reads_text:
            return read_dataset(data or default_prompts(family.source), True, self.settings.seed)
        if not family.classes:
            return self._images
        if not data:
            return Dataset([Example(name, None, name) for name in family.classes])
        dataset, found = self._labelled
        if not found:
            raise ToolkitError(f"This model has classes, but {data} has no folder for each.")
        family.prompt_encoder(self.team.device, self.dtype)(found)  # refuses unknown classes
        return dataset

    def _check_processes(self) -> None:
        settings, processes = self.settings, self.team.size
        eight_bit = settings.optimizer == "adamw-8bit"
        if settings.batch_size < processes:
            raise ToolkitError(f"--batch-size must be at least the {processes} processes.")
        if (group := settings.samples_per_group) > 1 and (
            settings.batch_size % group or settings.batch_size < group * processes
        ):
            raise ToolkitError(
                f"--batch-size must be a multiple of the group size {group}, with a group or more "
                "for each process; change it, or the group size's own flag."
            )
        if (settings.device_batch_size or group) < settings.smallest_pass:
            raise ToolkitError(f"--device-batch-size must be at least the group size {group}.")
        if eight_bit and not find_spec("bitsandbytes"):
            raise ToolkitError("8-bit Adam needs bitsandbytes; install the 8bit extra.")
        if settings.fsdp and (processes == 1 or settings.lora_rank):
            raise ToolkitError("--fsdp shards a full student over several processes; leave it out.")
        if settings.fsdp and (eight_bit or settings.mixed_precision == "fp16"):
            raise ToolkitError("--fsdp works with plain AdamW, in bf16 or fp32.")

    def check_disk(self, samples_to_cache: int, checkpoints_present: int) -> None:
        footprint, settings = self.footprint, self.settings
        output = footprint.run_folder(settings) - checkpoints_present * footprint.checkpoint
        needs = {
            "--cache-dir": (self.cache.folder, samples_to_cache * footprint.cache_per_sample),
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
        family, preset = self.family, self.settings.preset
        described = f"{preset or family.name}, {size_of(family)}, {family.summary()}"
        return "model" if preset else "teacher", described

    def describe(self) -> str:
        settings, footprint, layout = self.settings, self.footprint, self.layout
        checkpointing = "with" if layout.gradient_checkpointing else "without"
        return (
            f"{as_yaml(settings)}"
            f"# {': '.join(self.summary())}\n"
            f"# estimated memory: {gibibytes(footprint.peak(layout))} of {gibibytes(self.memory)} "
            f"({gibibytes(footprint.weights)} weights and optimiser; "
            f"{plural(layout.device_batch_size, 'sample')} per pass, "
            f"{checkpointing} gradient checkpointing)\n"
            f"# estimated disk: {gibibytes(footprint.run_folder(settings))} in the output, and "
            f"{gibibytes(1000 * footprint.cache_per_sample)} of cache per 1,000 images"
        )

    def shrink_batch(self, steps: int) -> None:
        """Fit a default batch size to a time limit that would buy this many steps of it."""
        if "batch_size" in self._requested.model_fields_set:
            return
        size = self.settings.batch_size_for(steps, self.team.size)
        self.settings = self.settings.model_copy(update={"batch_size": size})
        self.layout = self.footprint.layout(self.settings, self.memory, self.team.size)

    def build_method(self) -> Method:
        """Load the U-Net: the first step that needs weights."""
        networks = build_networks(
            self.family, self.team.device, self.dtype, self.settings, self.start
        )
        return self.method_class(self.settings, networks)
