"""Reading users' text files, and writing ours so that a crash never leaves half of one."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from lcm_toolkit.errors import ToolkitError

PARTIAL_PREFIX = ".partial-"
SYSTEM_FILES = {"lost+found", "Thumbs.db", "desktop.ini"}


class Readable(Protocol):
    """A file, on disk or inside an archive. Its `str` says where."""

    def read_bytes(self) -> bytes: ...


def read_text(path: Readable) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ToolkitError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except OSError as error:
        raise ToolkitError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise ToolkitError(f"{path} is not UTF-8 text; save it as UTF-8.")
    return text


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ToolkitError(f"{path} is not valid JSON: {error}.") from error


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Read one of our logs, which may not exist yet, less any last line that a kill cut short."""
    text = read_text(path) if path.is_file() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    return unversioned(read_json(path), version, path)


def unversioned(record: Any, version: int, path: Path) -> dict[str, Any]:
    """Check and drop the format version of a record that came from `path`."""
    if not isinstance(record, dict) or "format_version" not in record:
        raise ToolkitError(f"{path} was not written by lcm_toolkit.")
    if record.pop("format_version") > version:
        raise ToolkitError(f"{path} was written by a newer lcm_toolkit; upgrade to open it.")
    return record


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))


def write_versioned_json(path: Path, version: int, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **record}, indent=2) + "\n")


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, for a file or folder, that becomes `path` once it is whole.

    `durable` also waits for the disk, so that the result survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield partial
        if durable:
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
        partial.replace(path)
    except BaseException:
        remove(partial)
        raise


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def visible_entries(folder: Path) -> list[Path]:
    """What a user has put in a folder, which need not exist."""
    return [entry for entry in folder.glob("[!.]*") if entry.name not in SYSTEM_FILES]
