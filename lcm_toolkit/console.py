"""Messages and progress bars. They go to stderr, and only from the main process."""

import os
import sys
from typing import Any

from tqdm import tqdm


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_main_process():
        tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int, **options: Any) -> tqdm:
    """A bar that redraws rarely when it goes to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        disable=not _is_main_process(),
        mininterval=interval,
        maxinterval=max(interval, 10),
        dynamic_ncols=True,
        **options,
    )


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
