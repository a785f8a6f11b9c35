"""Tar and parquet shards, opened one at a time as a run needs them."""

import itertools
import posixpath
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from pyarrow import ArrowException, parquet

from lcm_toolkit.data.captions import is_system_file, pair_up
from lcm_toolkit.data.examples import CAPTION_COLUMNS, Dataset, Example, clean_caption
from lcm_toolkit.diffusion.randomness import permutation
from lcm_toolkit.errors import ToolkitError, first_line

SHARD_SUFFIXES = (".tar", ".parquet")
# A source that ends within this many images is listed whole, and so equals a folder of them.
LOOK_AHEAD = 1000


@dataclass(frozen=True, slots=True)
class TarMember:
    archive: Path
    name: str
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        with self.archive.open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.size)

    def __str__(self) -> str:
        return f"{self.archive}:{self.name}"


@dataclass(frozen=True, slots=True)
class TableCell:
    where: str
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.where


def read_shards(
    names: Sequence[str], fetch: Callable[[str], Path], reads_text: bool, seed: int
) -> Dataset:
    dataset = Dataset([])

    def stream() -> Iterator[Example]:
        for index in permutation(len(names), seed, epoch=0):
            read = _read_tar if names[index].lower().endswith(".tar") else _read_parquet
            yield from read(fetch(names[index]), reads_text, dataset.skipped)

    first_reading = stream()
    dataset.examples = sorted(itertools.islice(first_reading, LOOK_AHEAD), key=lambda x: x.name)
    if len(dataset.examples) == LOOK_AHEAD:
        later = (itertools.islice(stream(), LOOK_AHEAD, None) for _ in itertools.count())
        dataset.rest = itertools.chain([first_reading], later).__next__
    return dataset


def _read_tar(path: Path, reads_text: bool, skipped: dict[str, str]) -> Iterator[Example]:
    """Only the headers are read here, so a sample's files need not be adjacent."""
    try:
        with tarfile.open(path, "r:") as archive:
            members = {
                posixpath.normpath(member.name): member for member in archive if member.isfile()
            }
    except tarfile.TarError as error:
        raise ToolkitError(
            f"{path} is not a whole, uncompressed tar: {first_line(error)}."
        ) from error
    files = {
        name: TarMember(path, name, member.offset_data, member.size)
        for name, member in members.items()
        if not is_system_file(name)
    }
    found = pair_up(files, reads_text)
    skipped |= found.skipped
    yield from found.examples


def _read_parquet(path: Path, reads_text: bool, skipped: dict[str, str]) -> Iterator[Example]:
    try:
        table = parquet.ParquetFile(path)
        image_column, caption_column = _columns(table, path, reads_text)
        batches = table.iter_batches(64, columns=list(filter(None, [image_column, caption_column])))
        for number, row in enumerate(
            itertools.chain.from_iterable(b.to_pylist() for b in batches), start=1
        ):
            where, cell = f"{path}, row {number}", row[image_column]
            stored = cell if isinstance(cell, dict) else {"bytes": cell}
            caption = row[caption_column] if caption_column else ""
            caption = caption[0] if isinstance(caption, list) and caption else caption
            if not stored["bytes"] or not isinstance(caption, str):
                skipped[where] = "no caption" if stored["bytes"] else "no image"
                continue
            name = stored.get("path") or f"{path.name}/{number:012d}"
            yield Example(name, TableCell(where, stored["bytes"]), clean_caption(caption, where))
    except ArrowException as error:
        raise ToolkitError(f"{path} is not valid parquet: {first_line(error)}.") from error


def _columns(table: Any, path: Path, reads_text: bool) -> tuple[str, str | None]:
    kinds = {column.name: str(column.type) for column in table.schema_arrow}
    pixels = [name for name, kind in kinds.items() if "binary" in kind and "list" not in kind]
    by_lower = {name.lower(): name for name in kinds}
    caption = next((by_lower[name] for name in CAPTION_COLUMNS if name in by_lower), None)
    if not pixels or (reads_text and not caption):
        wanted = (
            f"a caption column ({', '.join(CAPTION_COLUMNS)})"
            if pixels
            else "image bytes; URLs are not fetched"
        )
        raise ToolkitError(f"{path} has the columns {', '.join(kinds)}, but needs {wanted}.")
    return min(pixels, key=lambda name: name.lower() != "image"), caption if reads_text else None
