"""The processes that share one run."""

from datetime import timedelta

from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import InitProcessGroupKwargs, gather_object

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.runtime.precision import default_device

SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
# One process may download a teacher or save a checkpoint while the others wait.
PATIENCE = timedelta(hours=3)


class Team:
    def __init__(self, trackers: list[str] | None = None, log_folder: str | None = None) -> None:
        installed = {str(tracker) for tracker in get_available_trackers()}
        if missing := set(trackers or []) - installed:
            raise ToolkitError(
                f"--report-to {min(missing)} is not an installed accelerate tracker."
            )
        # Teacher and target need autocast too, so the denoisers apply it rather than accelerate.
        self.accelerator = Accelerator(
            cpu=default_device().type == "cpu",
            kwargs_handlers=[InitProcessGroupKwargs(timeout=PATIENCE)],
            mixed_precision="no",
            gradient_accumulation_steps=1,
            log_with=trackers or None,
            project_dir=log_folder,
        )
        if self.accelerator.distributed_type not in SUPPORTED:
            raise ToolkitError(
                f"accelerate is set up for {self.accelerator.distributed_type.value}; "
                "launch with plain multi-GPU instead, adding --fsdp to shard the student."
            )
        self.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.leads = self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, by rank. All processes must call it."""
        return gather_object([value])

    def leader_says[T](self, value: T) -> T:
        return self.gather(value)[0]
