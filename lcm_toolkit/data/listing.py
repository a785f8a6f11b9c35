"""The files of a folder or an archive by relative name, and why any others are left out."""

import io
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import SYSTEM_FILES, Readable

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp"),
    *(".avif", ".bmp", ".tif", ".tiff", ".gif"),
)
PACKED_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SHARD_SUFFIXES = (".tar", ".parquet", ".arrow")
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# What systems and tools leave behind. It is nobody's data, and so is not reported.
LITTER = ("._", ".DS_Store", "__MACOSX", ".git", ".cache", *SYSTEM_FILES)
UNSEEN = re.compile(f"/(?:{'|'.join(map(re.escape, ('.', *LITTER)))})")
MAX_MEMBER_BYTES = 2**31


@dataclass(slots=True, eq=False)
class DiskFile:
    """A fraction of a Path's cost, which counts in a folder of a million files."""

    folder: str
    name: str

    def read_bytes(self) -> bytes:
        with open(self, "rb") as stream:  # noqa: PTH123
            return stream.read()

    def __fspath__(self) -> str:
        return os.path.join(self.folder, self.name)  # noqa: PTH118

    __str__ = __fspath__


@dataclass(slots=True, eq=False)
class Member:
    """A file inside an archive."""

    archive: Readable
    name: str
    read: Callable[[], bytes]

    def read_bytes(self) -> bytes:
        return self.read()

    def __str__(self) -> str:
        return f"{self.archive}:{self.name}"


@dataclass
class Listing:
    # By relative name, with forward slashes.
    files: dict[str, Any] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    # The names that `leave_out` took away.
    left_out: set[str] = field(default_factory=set)
    # Only the user's own folder has one, so nothing else can point at files outside itself.
    folder: Path | None = None

    def add(self, name: str, file: Readable) -> None:
        if not UNSEEN.search(f"/{name}"):
            self.files[name] = file
        elif not any(part.startswith(LITTER) for part in name.split("/")):
            self.skipped[str(file)] = "hidden"

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        for name in list(names):
            self.skipped[str(self.files.pop(name))] = reason
            self.left_out.add(name)

    def unpack(self, name: str) -> None:
        """Replace an archive by a folder of its name."""
        inner = list_archive(self.files.pop(name), name)
        stem = name[: -len(next(filter(name.lower().endswith, PACKED_SUFFIXES)))]
        self.files |= {f"{stem}/{member}": file for member, file in inner.files.items()}
        self.skipped |= inner.skipped


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES) and not name.lower().endswith(METADATA_FILES)


def is_packed(name: str) -> bool:
    return name.lower().endswith(PACKED_SUFFIXES)


def list_folder(folder: Path) -> Listing:
    """A linked folder counts once."""
    listing, seen, root = Listing(folder=folder), set(), str(folder)

    def unreadable(error: OSError) -> None:
        listing.skipped[error.filename] = str(error.strerror)

    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        place = Path(parent)
        if place != folder and place.name.startswith("."):
            listing.skipped[parent] = "hidden"
        elif place != folder and "run.json" in names and "config.yaml" in names:
            listing.skipped[parent] = "the output of a run"
        elif place.resolve() not in seen:
            seen.add(place.resolve())
            folders[:] = sorted(name for name in folders if not name.startswith(LITTER))
            inside = "".join(f"{part}/" for part in place.relative_to(folder).parts)
            for name in map(inside.__add__, names):
                listing.add(name, DiskFile(root, name))
            continue
        folders.clear()
    return listing


def list_archive(file: Any, name: str) -> Listing:
    """Only its index is read, so a sample's files need not be adjacent. `file` is path-like."""
    listing, path, is_zip = Listing(), Path(file), name.lower().endswith(".zip")
    try:
        for stored, size, read in _zip_members(path) if is_zip else _tar_members(path):
            inner = posixpath.normpath(stored.replace("\\", "/"))
            if read is None:
                listing.skipped[f"{file}:{inner}"] = "a link"
            elif size > MAX_MEMBER_BYTES:
                listing.skipped[f"{file}:{inner}"] = f"over the limit of {MAX_MEMBER_BYTES:,} bytes"
            else:
                listing.add(inner, Member(file, inner, read))
    except OSError as error:
        raise ToolkitError(f"Cannot open {file}: {error.strerror or first_line(error)}.") from error
    except Exception as error:  # each compression has an error of its own
        kind = "zip" if is_zip else "tar"
        raise ToolkitError(f"{file} is not a whole {kind}: {first_line(error)}.") from error
    return listing


type Members = Iterator[tuple[str, int, Callable[[], bytes] | None]]


def _zip_members(path: Path) -> Members:
    archive = zipfile.ZipFile(path)

    def read(member: zipfile.ZipInfo) -> bytes:
        try:
            return archive.read(member)
        except Exception as error:  # damaged, encrypted, or of an unknown compression
            raise OSError(None, first_line(error)) from error

    for member in archive.infolist():
        if not member.is_dir():
            yield member.filename, member.file_size, partial(read, member)


def _tar_members(path: Path) -> Members:
    with tarfile.open(path) as archive:
        stream: Any = archive.fileobj
        is_plain = isinstance(stream, io.BufferedReader)
        opener: Any = partial(path.open, "rb") if is_plain else _Unpacked(stream).open
    with opener() as plain, tarfile.open(fileobj=plain, mode="r:") as archive:
        members = [member for member in archive if not member.isdir()]
    for x in members:
        yield x.name, x.size, partial(_span, opener, x.offset_data, x.size) if x.isfile() else None


def _span(opener: Callable[[], AbstractContextManager[IO[bytes]]], start: int, size: int) -> bytes:
    with opener() as stream:
        stream.seek(start)
        return stream.read(size)


class _Unpacked:
    """A compressed stream, in a temporary file that can be read in any order."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        stream.seek(0)
        shutil.copyfileobj(stream, self._file)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._lock:
            self._file.seek(0)
            yield self._file
