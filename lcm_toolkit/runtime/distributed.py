"""The processes that share one run."""

from datetime import timedelta

from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import InitProcessGroupKwargs, gather_object

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.runtime.precision import default_device

SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
# One process may download a teacher or save a checkpoint while the others wait.
TIMEOUT = timedelta(hours=3)


def start_accelerator(trackers: list[str], log_folder: str) -> Accelerator:
    if missing := set(trackers) - set(map(str, get_available_trackers())):
        raise ToolkitError(f"--report-to {min(missing)} is not an installed accelerate tracker.")
    # Teacher and target need autocast too, so the denoisers apply it rather than accelerate.
    accelerator = Accelerator(
        cpu=default_device().type == "cpu",
        kwargs_handlers=[InitProcessGroupKwargs(timeout=TIMEOUT)],
        mixed_precision="no",
        gradient_accumulation_steps=1,
        log_with=trackers or None,
        project_dir=log_folder,
    )
    if accelerator.distributed_type not in SUPPORTED:
        raise ToolkitError(
            f"accelerate is set up for {accelerator.distributed_type.value}; "
            "launch with plain multi-GPU instead, adding --fsdp to shard the student."
        )
    return accelerator


def all_gather[T](value: T) -> list[T]:
    """Every process's value, by rank. All processes must call it."""
    return gather_object([value])


def broadcast[T](value: T) -> T:
    """The main process's value."""
    return all_gather(value)[0]
