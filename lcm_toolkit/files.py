"""Reading users' text files, and writing ours so that a crash never leaves half of one."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from lcm_toolkit.errors import ToolkitError, WriteError, first_line

PARTIAL_PREFIX = ".partial-"
SYSTEM_FILES = {"lost+found", "Thumbs.db", "desktop.ini"}


class Readable(Protocol):
    """A file, on disk or inside an archive. Its `str` says where."""

    def read_bytes(self) -> bytes: ...


def read_bytes(path: Readable) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ToolkitError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Readable, errors: str = "strict") -> str:
    try:
        text = read_bytes(path).decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise ToolkitError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    if "\0" in text:
        raise ToolkitError(f"{path} holds NUL bytes, so is not UTF-8 text; save it as UTF-8.")
    return text


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ToolkitError(f"{where} is nested too deeply to read.") from error
    except ValueError as error:
        raise ToolkitError(f"{where} is not valid JSON: {first_line(error)}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Read a run's log, which may not exist yet, less any last line that a crash cut short."""
    lines = (path.read_bytes() if path.is_file() else b"").split(b"\n")
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
        except ValueError, RecursionError:
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
        elif line.strip() and number < len(lines):
            raise ToolkitError(f"Line {number} of {path} is damaged; mend or delete that line.")
    return rows


def digest(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(bytes.fromhex(sha256(file)) for file in files)).hexdigest()


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    return unversioned(read_json(path), version, path)


def unversioned(record: Any, version: int, path: Path) -> dict[str, Any]:
    """Check and drop the format version of a record that came from `path`."""
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise ToolkitError(f"{path} was not written by lcm_toolkit.")
    if record.pop("format_version") > version:
        raise ToolkitError(f"{path} was written by a newer lcm_toolkit; upgrade to open it.")
    return record


def as_record[T](kind: Callable[..., T], values: dict[str, Any], path: Path) -> T:
    try:
        return kind(**values)
    except TypeError as error:
        raise ToolkitError(f"{path} is damaged: {first_line(error)}.") from error


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))


def write_versioned_json(path: Path, version: int, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **record}, indent=2) + "\n")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write anything under `path` into a sentence."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        # safetensors and tokenizers raise errors of their own, with the system's in the text.
        is_foreign = not isinstance(cause, ToolkitError) and "(os error " in str(cause)
        if not (isinstance(cause, OSError) or is_foreign):
            raise
        assert cause
        reason = getattr(cause, "strerror", None) or first_line(cause)
        raise WriteError(
            f"Cannot write {path} ({reason}). Nothing that was there is lost; make room or allow "
            "it, and repeat the command."
        ) from cause


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, for a file or folder, that becomes `path` once it is whole.

    `durable` also waits for the disk, so that the result survives a power cut.
    """
    with _scratch(path, path.parent) as partial:
        yield partial
        if durable:
            _settle(partial)
        partial.replace(path)


@contextmanager
def staged(folder: Path, before_moving: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` once all of them are whole."""
    with _scratch(folder, folder) as scratch:
        scratch.mkdir()
        yield scratch
        _settle(scratch)
        if before_moving:
            before_moving(scratch)
        for name in files_under(scratch):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)


@contextmanager
def _scratch(target: Path, parent: Path) -> Iterator[Path]:
    partial = parent / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{target.suffix}"
    with writing(target):
        parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
        finally:
            remove(partial)


def _settle(partial: Path) -> None:
    """Wait for the disk, and give each file the mode of a new one: safetensors sets 0600."""
    (probe := partial.with_name(f"{partial.name}-mode")).touch()
    mode = probe.stat().st_mode
    probe.unlink()
    for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
        if file.stat().st_mode != mode:
            file.chmod(mode)
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def files_under(folder: Path) -> list[str]:
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def visible_entries(folder: Path) -> list[Path]:
    """What a user has put in a folder, which need not exist."""
    return [entry for entry in folder.glob("[!.]*") if entry.name not in SYSTEM_FILES]
