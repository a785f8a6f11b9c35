"""A run's --output folder: who owns it, its log, and how files get into it."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lcm_toolkit.console import say
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.export.card import CARD_FILE
from lcm_toolkit.families import FAMILIES
from lcm_toolkit.files import (
    PARTIAL_PREFIX,
    as_record,
    files_under,
    read_json_lines,
    read_text,
    read_versioned_json,
    remove,
    sha256,
    staged,
    visible_entries,
    write_text,
    write_versioned_json,
    writing,
)
from lcm_toolkit.inference.manifest import MANIFEST_FILE
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.settings import TrainSettings
from lcm_toolkit.training.record import FORMAT_VERSION, RunRecord, migrated

KEPT_FOLDER = "kept"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file, self.metrics_file = path / "run.json", path / "metrics.jsonl"

    def exists(self) -> bool:
        return self.record_file.is_file() and '"given"' in read_text(self.record_file)

    def holds_student(self) -> bool:
        names = (MANIFEST_FILE, LORA_FILE, *(family.component for family in FAMILIES))
        return any((self.path / name).exists() for name in names)

    def record(self) -> RunRecord | None:
        """The run that lives here, if any. Someone's other work is an error."""
        if self.exists():
            stored = migrated(read_versioned_json(self.record_file, FORMAT_VERSION))
            return as_record(RunRecord, stored, self.record_file)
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

    def publishing(
        self, record: RunRecord, stale: Sequence[str] = (), dear: Sequence[str] = ()
    ) -> AbstractContextManager[Path]:
        """Give a scratch folder whose files then replace the run's own, and remove `stale` ones.

        A file that the run did not write, or a `dear` one, is moved to kept/ instead. The card is
        merged beforehand.
        """

        def make_way(scratch: Path) -> None:
            new = {name: sha256(scratch / name) for name in files_under(scratch)}
            for name in sorted({*new, *stale} - {CARD_FILE}):
                path = self.path / name
                replaceable = [new.get(name), *([] if name in dear else record.written)]
                if path.is_file() and sha256(path) not in replaceable:
                    self._keep(name)
                elif name not in new:
                    path.unlink(missing_ok=True)
            record.written = sorted({*record.written, *new.values()})
            self.save_record(record)

        return staged(self.path, make_way)

    def _keep(self, name: str) -> None:
        places = (self.path / KEPT_FOLDER / str(number) / name for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(place)
        say(f"{name} may hold work of yours, so it is now {place}.")

    def metrics(self) -> list[dict[str, Any]]:
        return read_json_lines(self.metrics_file)

    def log(self, rows: list[dict[str, Any]]) -> None:
        with writing(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as stream:
            stream.write(_as_lines(rows))

    def rewind_log(self, step: int) -> None:
        """Forget steps that are about to be taken again."""
        write_text(self.metrics_file, _as_lines([r for r in self.metrics() if r["step"] <= step]))


def _as_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_yaml(settings: TrainSettings) -> str:
    """Settings in the form that --config reads. Repeating a run never repeats its upload."""
    left_out = {"dry_run", "device_memory", "push_to_hub", "hub_public"}
    values = settings.model_dump(mode="json", exclude=left_out, exclude_none=True)
    return yaml.safe_dump(
        {"method": settings.method, **values},
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
    )
