"""A run's --output folder: who owns it, what it was started with, and its log."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import (
    PARTIAL_PREFIX,
    read_json_lines,
    read_text,
    read_versioned_json,
    remove,
    visible_entries,
    write_text,
    write_versioned_json,
)
from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.methods.settings import brought_up_to_date
from lcm_toolkit.settings import flag

FORMAT_VERSION = 1
# These change how or for how long a run goes, and so may differ when it resumes.
ADJUSTABLE = {
    *("output", "max_steps", "max_minutes", "cache_dir", "mixed_precision", "device_batch_size"),
    *("gradient_checkpointing", "attention", "checkpoint_every", "keep_checkpoints"),
    *("validate_every", "report_to", "push_to_hub", "hub_public", "dry_run", "fsdp"),
}


@dataclass
class RunRecord:
    """run.json. It holds local paths, so it never goes to the Hub."""

    method: str
    settings: dict[str, Any]
    # The settings that the user chose. The others keep their values if the defaults change.
    given: list[str]
    teacher_digest: str
    data_digest: str
    finished: bool = False

    def defaults(self) -> dict[str, Any]:
        chosen, values = ADJUSTABLE | set(self.given), brought_up_to_date(self.settings)
        return {name: value for name, value in values.items() if name not in chosen}

    def has_budget_of(self, other: RunRecord) -> bool:
        return all(self.settings[k] == other.settings[k] for k in ("max_steps", "max_minutes"))

    def check_continued_by(self, new: RunRecord) -> None:
        changed = [
            f"{flag(name)} was {self.settings[name]}"
            for name in sorted(
                self.settings.keys() - ADJUSTABLE - {"teacher", "teacher_config", "data"}
            )
            if self.settings[name] != new.settings.get(name)
        ]
        if self.teacher_digest != new.teacher_digest:
            changed.append("--teacher was another model")
        if self.data_digest != new.data_digest and self.settings["data"] != new.settings["data"]:
            changed.append(f"--data was {self.settings['data']}")
        if self.method != new.method:
            changed = [f"the method was {self.method}"]
        if changed:
            raise ToolkitError(
                f"{new.settings['output']} holds a different run ({'; '.join(changed)}); restore "
                "that to resume it, or choose another --output."
            )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file, self.metrics_file = path / "run.json", path / "metrics.jsonl"

    def exists(self) -> bool:
        return self.record_file.is_file() and '"teacher_digest"' in read_text(self.record_file)

    def record(self) -> RunRecord | None:
        """The run that lives here, if any. Someone's other work is an error."""
        if self.exists():
            return RunRecord(**read_versioned_json(self.record_file, FORMAT_VERSION))
        if self.path.is_file() or visible_entries(self.path):
            raise ToolkitError(
                f"{self.path} holds other work and is not a training run; choose a new or empty "
                "folder."
            )
        return None

    def save_record(self, record: RunRecord) -> None:
        write_versioned_json(self.record_file, FORMAT_VERSION, asdict(record))

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise ToolkitError(f"Another run is using {self.path} right now.") from error
        with lock:
            for leftover in list(self.path.rglob(f"{PARTIAL_PREFIX}*")):
                remove(leftover)
            yield

    def metrics(self) -> list[dict[str, Any]]:
        return read_json_lines(self.metrics_file)

    def log(self, rows: list[dict[str, Any]]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as stream:
            stream.write(_as_lines(rows))

    def rewind_log(self, step: int) -> None:
        """Forget steps that are about to be taken again."""
        write_text(self.metrics_file, _as_lines([r for r in self.metrics() if r["step"] <= step]))


def _as_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_yaml(settings: MethodSettings) -> str:
    """Settings in the form that --config reads. Repeating a run never repeats its upload."""
    left_out = {"dry_run", "push_to_hub", "hub_public"}
    values = settings.model_dump(mode="json", exclude=left_out, exclude_none=True)
    return yaml.safe_dump(
        {"method": settings.method, **values},
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
    )
