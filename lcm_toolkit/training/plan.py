"""All that can be settled about a run from configs alone, including whether it can work."""

import os
import pkgutil
from importlib.util import find_spec

from lcm_toolkit.console import gibibytes, plural
from lcm_toolkit.data.cache import Cache, free_space
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method
from lcm_toolkit.methods.defaults import resolve, size_of
from lcm_toolkit.methods.settings import MethodSettings
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.families import family_of
from lcm_toolkit.models.networks import build_networks
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.runtime.precision import DTYPES, device_memory, training_precision
from lcm_toolkit.runtime.team import Team
from lcm_toolkit.training.footprint import Footprint
from lcm_toolkit.training.run_folder import RunRecord, as_yaml


class Plan:
    def __init__(self, requested: MethodSettings, earlier: RunRecord | None = None) -> None:
        self.family = family = family_of(Teacher(requested))
        self.team = team = Team(requested.report_to, str(requested.output / "logs"))

        launched = os.environ.get("ACCELERATE_MIXED_PRECISION")  # "no" is also its default
        asked = requested.mixed_precision or (launched if launched in ("fp16", "bf16") else None)
        precision = training_precision(asked, team.device)
        kept = earlier.defaults() if earlier and earlier.method == requested.method else {}
        # A resumed run has its student in a checkpoint, and no need for the one it started from.
        self.start = (
            EarlierStudent(requested.init, family) if requested.init and not earlier else None
        )
        settings = resolve(requested, family, kept, self.start).model_copy(
            update={"mixed_precision": precision}
        )
        self.settings, self.dtype = settings, DTYPES[precision]

        self.method_class: type[Method] = pkgutil.resolve_name(settings.implementation)
        self.method_class.check(settings, family)
        self._check_processes()
        self.footprint = Footprint.of(settings, family, self.dtype, team.size)
        self.memory = device_memory(team.device) // (team.size if team.device.type == "cpu" else 1)
        self.layout = self.footprint.layout(settings, self.memory, team.size)
        self.cache = Cache(settings.cache_dir)

    def _check_processes(self) -> None:
        settings, processes = self.settings, self.team.size
        eight_bit = settings.optimizer == "adamw-8bit"
        if settings.batch_size < processes:
            raise ToolkitError(f"--batch-size must be at least the {processes} processes.")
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

    def teacher_summary(self) -> str:
        schedule = self.family.schedule
        zero_snr = ", zero terminal SNR" if schedule.config["rescale_betas_zero_snr"] else ""
        return f"{self.family.name}, {size_of(self.family)}, {schedule.prediction_type}{zero_snr}"

    def describe(self) -> str:
        settings, footprint, layout = self.settings, self.footprint, self.layout
        checkpointing = "with" if layout.gradient_checkpointing else "without"
        return (
            f"{as_yaml(settings)}"
            f"# teacher: {self.teacher_summary()}\n"
            f"# estimated memory: {gibibytes(footprint.peak(layout))} of {gibibytes(self.memory)} "
            f"({gibibytes(footprint.weights)} weights and optimiser; "
            f"{plural(layout.device_batch_size, 'sample')} per pass, "
            f"{checkpointing} gradient checkpointing)\n"
            f"# estimated disk: {gibibytes(footprint.run_folder(settings))} in the output, and "
            f"{gibibytes(1000 * footprint.cache_per_sample)} of cache per 1,000 images"
        )

    def build_method(self) -> Method:
        """Load the U-Net: the first step that needs weights."""
        networks = build_networks(
            self.family, self.team.device, self.dtype, self.settings, self.start
        )
        return self.method_class(self.settings, networks)
